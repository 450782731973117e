"""A packing problem in its smallest terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ptec.memory.bounds import Buffer, align, events


@dataclass(frozen=True)
class Problem:
    """Buffers in order of their starts, with time cut into sections.

    A section is a largest set of buffers that are live together, so two buffers conflict exactly when they share one.
    Buffer `b` is live in sections `first[b]` to `last[b] - 1`.
    """

    first: list[int]
    last: list[int]
    size: list[int]  # rounded up to the alignment, so that any sum of sizes is an aligned offset
    bare_size: list[int]  # as given: the topmost buffer's padding need not fit
    duration: list[int]
    origin: list[int]  # each buffer's index in the caller's list
    sections: int
    alignment: int

    def height(self, offsets: Sequence[int]) -> int:
        return max((offset + size for offset, size in zip(offsets, self.bare_size, strict=True)), default=0)

    def per_section(self, amounts: Sequence[int]) -> list[int]:
        """Sums an amount over the buffers that are live in each section."""
        steps = [0] * (self.sections + 1)
        for first, last, amount in zip(self.first, self.last, amounts, strict=True):
            steps[first] += amount
            steps[last] -= amount
        return list(accumulate(steps[:-1]))


def simplify(buffers: Sequence[Buffer], alignment: int) -> Problem:
    """Drops the buffers that take no space and the moments that add no conflict."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    sections = 0
    growing = False
    for _, starts, index in events(buffers):
        if starts:
            first[index] = sections
        else:
            if growing:
                sections += 1
            last[index] = sections
        growing = starts
    origin = list(first)
    return Problem(
        first=list(first.values()),
        last=[last[index] for index in origin],
        size=[align(buffers[index][2], alignment) for index in origin],
        bare_size=[buffers[index][2] for index in origin],
        duration=[buffers[index][1] - buffers[index][0] for index in origin],
        origin=origin,
        sections=sections,
        alignment=alignment,
    )
