"""Times `ptec.memory.pack` on hard instances, on their mirror images in time, and on 100,000 network-like buffers.

    python -m benchmarks.packing FOLDER

FOLDER holds CSV files with the columns `lower`, `upper` and `size`, such as `benchmarks/challenging` of
github.com/google/minimalloc.
"""

import argparse
import csv
import random
import sys
import time
from pathlib import Path

from ptec.errors import MemoryBudgetError
from ptec.memory import pack
from ptec.memory.bounds import Buffer, lower_bound


def read(path: Path) -> list[Buffer]:
    with path.open(newline="") as file:
        return [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]


def network(count: int) -> list[Buffer]:
    """Most buffers die at the next step or two; a few are skip connections."""
    rng = random.Random(0)
    lives = rng.choices([2, 3, 5, 12, 200], weights=[120, 40, 25, 14, 1], k=count)
    return [(step, step + life, 4096 * rng.choice([1, 4, 16, 24, 96, 384])) for step, life in enumerate(lives)]


def measure(name: str, buffers: list[Buffer], capacity: int | None) -> bool:
    """Prints one row of the table, and says whether the buffers fitted."""
    began = time.process_time()
    try:
        offsets = pack(buffers, capacity=capacity)
    except MemoryBudgetError:
        offsets = None
    seconds = time.process_time() - began
    arena = "missed"
    if offsets is not None:
        arena = f"{max((at + size for at, (_, _, size) in zip(offsets, buffers, strict=True)), default=0):,}"
    print(f"| {name} | {len(buffers):,} | {lower_bound(buffers):,} | {arena} | {seconds:.2f} |", flush=True)
    return offsets is not None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--capacity", type=int, default=1 << 20, help="bytes (default: %(default)s)")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.csv"))
    if not paths:
        parser.error(f"{options.folder} holds no .csv file")
    print("| instance | buffers | live bytes | arena | CPU seconds |\n|---|--:|--:|--:|--:|")
    fitted = []
    for path in paths:
        buffers = read(path)
        mirrored = [(-end, -start, size) for start, end, size in buffers]
        fitted.append(measure(path.stem, buffers, options.capacity))
        fitted.append(measure(f"{path.stem}, mirrored", mirrored, options.capacity))
    measure("network", network(100_000), None)
    print(f"\n{sum(fitted)} of {len(fitted)} fit in {options.capacity:,} bytes")
    return 0 if all(fitted) else 1


if __name__ == "__main__":
    sys.exit(main())
