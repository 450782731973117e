"""Compiles random Python programs, and prints each that neither matches eager nor is refused for a known reason."""

import argparse
import gc
import multiprocessing
import os
import sys
from collections import Counter

from tests.fuzz.python.programs import source
from tests.fuzz.python.trial import trial

_PATIENCE = 240  # Seconds.
_LIFETIME = 100  # Trials. PyTorch's caches grow with every export.
_PROGRESS = 250


def _start():
    gc.set_threshold(50_000)  # Tracing makes many small objects, and few are garbage before it ends.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def outcomes(seeds):
    """From a process of their own, since the runtime can abort or hang."""
    seeds = list(seeds)
    while seeds:
        with multiprocessing.get_context("fork").Pool(1, _start, maxtasksperchild=_LIFETIME) as pool:
            while seeds:
                seed = seeds.pop(0)
                try:
                    yield seed, *pool.apply_async(trial, (seed,)).get(_PATIENCE)
                except multiprocessing.TimeoutError:
                    yield seed, "FAIL by hanging or crashing", ""
                    break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("--source", action="store_true", help="print the programs too")
    options = parser.parse_args()
    trial(0)  # PyTorch imports much on its first export.
    gc.freeze()
    counts = Counter()
    for seed, outcome, detail in outcomes(range(options.first, options.first + options.count)):
        counts[outcome] += 1
        if detail or outcome.startswith("FAIL"):
            print(f"Seed {seed}: {outcome}\n{detail}\n{source(seed) if options.source else ''}", flush=True)
        if counts.total() % _PROGRESS == 0:
            print(f"So far: {dict(counts)}", flush=True)
    for outcome, count in counts.most_common():
        print(f"{count:6} {outcome}")
    return int(any(outcome.startswith("FAIL") for outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
