"""What any placement needs at least, and whether a placement is sound."""

from bisect import bisect_left
from collections.abc import Sequence

Buffer = tuple[int, int, int]
"""Start, end (exclusive) and size."""


def events(buffers: Sequence[Buffer]) -> list[tuple[int, bool, int]]:
    """(time, is a start, index) for each buffer that takes space, with ends before starts at the same time."""
    found = []
    for index, (start, end, size) in enumerate(buffers):
        if size and start < end:
            found += [(start, True, index), (end, False, index)]
    return sorted(found)


def align(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def lower_bound(buffers: Sequence[Buffer], alignment: int = 1) -> int:
    """The most bytes live at once, with each size rounded up to the alignment."""
    return _fullest(buffers, alignment)[0]


def peak(buffers: Sequence[Buffer], alignment: int = 1) -> list[int]:
    """The indices of the buffers that are live when most bytes first are."""
    _, time = _fullest(buffers, alignment)
    return [index for index, (start, end, size) in enumerate(buffers) if size and start <= time < end]


def check(buffers: Sequence[Buffer], offsets: Sequence[int]) -> None:
    """Raises AssertionError if two buffers that are live together share a byte."""
    if len(offsets) != len(buffers) or min(offsets, default=0) < 0:
        raise AssertionError("the memory plan must give each buffer one offset, of zero or more")
    live: list[tuple[int, int, int]] = []  # disjoint and sorted, so only neighbours can collide
    for time, starts, index in events(buffers):
        low, high = offsets[index], offsets[index] + buffers[index][2]
        at = bisect_left(live, (low, high, index))
        if not starts:
            del live[at]
            continue
        for other_low, other_high, other in live[max(at - 1, 0) : at + 1]:
            if other_low < high and low < other_high:
                raise AssertionError(
                    f"the memory plan overlaps buffer {other} at [{other_low}, {other_high}) "
                    f"and buffer {index} at [{low}, {high}), both live at time {time}"
                )
        live.insert(at, (low, high, index))


def _fullest(buffers: Sequence[Buffer], alignment: int) -> tuple[int, int]:
    live = most = when = 0
    for time, starts, index in events(buffers):
        size = align(buffers[index][2], alignment)
        live += size if starts else -size
        if live > most:
            most, when = live, time
    return most, when
