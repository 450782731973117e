"""The size of XNNPACK's workspace for one subgraph, by replaying its planner.

This is the planner of ExecuTorch 1.4, which never uses the space below the lowest live block, so that a chain of layers
climbs like a staircase. Later ones may need less.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ptec.flatbuffer import Budget

_ROUNDING = 64
_OVERREAD = 16
_COLUMNS = 16  # A matrix is packed in panels of 8 to 32 columns, by the processor.


class Step(NamedTuple):
    inputs: Sequence[Hashable]
    output: Hashable
    in_place: bool = False  # It can write over an operand of its own size.
    scratch: int = 0


class _Block(NamedTuple):
    size: int
    first: int  # Steps, both of them included.
    last: int


def packed_matrices(count: int, depth: int, columns: int) -> int:
    """The scratch space of a product whose right operand is not constant."""
    return count * (depth + 1) * (columns + -columns % _COLUMNS) * 4


def _rounded(size: int) -> int:
    return size + _OVERREAD + -(size + _OVERREAD) % _ROUNDING


def _blocks(steps: Sequence[Step], sizes: Mapping[Hashable, int]) -> list[_Block]:
    readers = Counter(x for step in steps for x in set(step.inputs))
    last_read = {x: time for time, step in enumerate(steps) for x in step.inputs}
    homes: dict[Hashable, int] = {}
    blocks: list[_Block] = []
    for time, (inputs, output, in_place, _) in enumerate(steps):
        if output not in sizes:
            continue
        size, last = sizes[output], max(time, last_read.get(output, time))
        spent = [x for x in inputs if x in homes and readers[x] == 1 and sizes[x] == size] if in_place else []
        if spent and readers[output] == 1:
            home = homes[output] = homes[spent[0]]
            blocks[home] = blocks[home]._replace(last=last)
        else:
            homes[output] = len(blocks)
            blocks.append(_Block(_rounded(size), time, last))
    return blocks + [_Block(_rounded(step.scratch), time, time) for time, step in enumerate(steps) if step.scratch]


def _offset(taken: set[tuple[int, int]], size: int) -> int:
    """The start of the smallest gap between two blocks that fits, or else the top."""
    top, gaps = 0, []
    for start, end in sorted(taken):
        if top and start - top >= size:
            gaps.append((start - top, top))
        top = max(top, end)
    return min(gaps)[1] if gaps else top


def workspace_bytes(steps: Sequence[Step], sizes: Mapping[Hashable, int], budget: Budget | None = None) -> int:
    """`sizes` has the tensors that are neither inputs, outputs nor constants."""
    taken: list[list[tuple[int, int]]] = [[] for _ in steps]
    height = 0
    for size, first, last in sorted(_blocks(steps, sizes), key=lambda block: -block.size):
        during = taken[first : last + 1]
        if budget:
            budget.spend(len(during) + sum(map(len, during)) // _ROUNDING)
        start = _offset(set().union(*during), size)
        for blocks in during:
            blocks.append((start, start + size))
        height = max(height, start + size)
    return height
