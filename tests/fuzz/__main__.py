"""Runs so many random graphs in a row, in batches that are processes of their own, since the runtime can abort."""

import argparse
import itertools
import multiprocessing
import sys
import traceback
import warnings

from tests.fuzz.trial import trial

_BATCH = 50


def _batch(first, current, matched, failed):
    warnings.simplefilter("ignore")
    for current.value in range(first, first + _BATCH):
        try:
            matched.value += trial(current.value)
        except Exception:
            failed.value += 1
            traceback.print_exc(limit=-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    options = parser.parse_args()
    context = multiprocessing.get_context("fork")
    current, matched, failed = (context.Value("q", 0) for _ in range(3))
    for first in itertools.count(options.first, _BATCH):
        process = context.Process(target=_batch, args=(first, current, matched, failed))
        process.start()
        process.join()
        if process.exitcode:
            failed.value += 1
            print(f"Seed {current.value} killed the process.", flush=True)
        print(f"Through seed {current.value}: {matched.value} match eager, {failed.value} do not", flush=True)
        if matched.value + failed.value >= options.count:
            break
    return int(failed.value > 0)


if __name__ == "__main__":
    sys.exit(main())
