"""Compiles random graphs, and prints a short program for each one that departs from eager."""

import argparse
import gc
import sys
import textwrap
import warnings
from collections import defaultdict

import torch

import ptec
from tests.fuzz.growing import generate
from tests.fuzz.rewrites import Reach, all_rules
from tests.fuzz.shrinking import shrunk
from tests.fuzz.worker import Worker, log_file

_PROGRESS = 500
_SHOWN_SEEDS = 12


def _warm_up():
    """PyTorch imports much on its first export. Every worker inherits that from here."""
    ptec.compile(torch.nn.Linear(2, 2).eval(), (torch.ones(3, 2),), dynamic_shapes=[{0: torch.export.Dim("n", max=4)}])
    gc.freeze()


def _summarize(seeds, reached):
    for outcome, found in sorted(seeds.items(), key=lambda item: -len(item[1])):
        more = " ..." * (len(found) > _SHOWN_SEEDS)
        print(f"{len(found):6} {outcome}: {' '.join(map(str, found[:_SHOWN_SEEDS]))}{more}")
    rules = {reach: sorted(rule for rule in reached if reached[rule] is reach) for reach in Reach}
    print(f"{len(reached) - len(rules[Reach.UNFIRED])} of {len(reached)} rules fired.")
    for title, reach in (("Checked only on the runtime", Reach.FIRED), ("Never fired", Reach.UNFIRED)):
        print(textwrap.fill(f"{title}: {', '.join(rules[reach]) or 'none'}", 120))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("--whole", action="store_true", help="print failing programs without shrinking them")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    _warm_up()
    worker, seeds, failures = Worker(log_file()), defaultdict(list), 0
    reached = dict.fromkeys(all_rules(), Reach.UNFIRED)
    for done, seed in enumerate(range(options.first, options.first + options.count), 1):
        graph = generate(seed)
        verdict = worker.judge(graph)
        seeds[verdict.outcome].append(seed)
        reached |= {rule: max(reach, reached.get(rule, reach)) for rule, reach in verdict.reached.items()}
        if verdict.failed:
            failures += 1
            if not options.whole:
                graph, verdict = shrunk(graph, verdict, worker.judge)
            print(f"Seed {seed} is among those that {verdict.outcome}.\n{verdict.detail}\n{graph}\n", flush=True)
        if done % _PROGRESS == 0:
            print(f"Failures in {done} seeds: {failures}", flush=True)
    _summarize(seeds, reached)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
