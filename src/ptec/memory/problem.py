"""A packing problem in its smallest terms."""

from collections.abc import Sequence
from dataclasses import dataclass

from ptec.memory.bounds import Buffer, events


@dataclass(frozen=True)
class Problem:
    """Buffers in order of their starts, with time cut into sections.

    A section is a largest set of buffers that are live together, so two buffers conflict exactly when they share one.
    Buffer `b` is live in sections `first[b]` to `last[b] - 1`.
    """

    first: list[int]
    last: list[int]
    size: list[int]
    duration: list[int]
    origin: list[int]  # each buffer's index in the caller's list
    sections: int

    def height(self, offsets: Sequence[int]) -> int:
        return max((offset + size for offset, size in zip(offsets, self.size, strict=True)), default=0)


def reduce(buffers: Sequence[Buffer]) -> Problem:
    """Drops the buffers that take no space and the moments that add no conflict."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    sections = 0
    growing = False
    for _, starts, index in events(buffers):
        if starts:
            first[index] = sections
        else:
            sections += growing
            last[index] = sections
        growing = starts
    origin = list(first)
    return Problem(
        first=list(first.values()),
        last=[last[index] for index in origin],
        size=[buffers[index][2] for index in origin],
        duration=[buffers[index][1] - buffers[index][0] for index in origin],
        origin=origin,
        sections=sections,
    )
