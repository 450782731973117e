"""Choosing one option for each matrix, for the least loss within a size."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

from ptec.recipes import Format

_Item = TypeVar("_Item", bound=Hashable)


class Option(NamedTuple):
    format: Format | None  # None is float32.
    size: int
    loss: float


def _gain(small: Option, large: Option) -> float:
    return (small.loss - large.loss) / (large.size - small.size)


def _hull(options: Sequence[Option]) -> list[Option]:
    """From the smallest on, each of these gains less for a byte than the one before."""
    hull: list[Option] = []
    for option in sorted(options, key=lambda option: (option.size, option.loss)):
        if hull and option.loss >= hull[-1].loss:
            continue
        while len(hull) > 1 and _gain(hull[-2], hull[-1]) < _gain(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull


def allocate(options: Mapping[_Item, Sequence[Option]], spare: int) -> dict[_Item, Option]:
    """`spare` is in bytes, beyond what the smallest options take."""
    hulls = {item: _hull(choices) for item, choices in options.items()}
    chosen = {item: hull[0] for item, hull in hulls.items()}
    on_hulls = [(_gain(*pair), item, pair[1]) for item, hull in hulls.items() for pair in pairwise(hull)]
    for _, item, option in sorted(on_hulls, key=lambda step: -step[0]):
        if 0 < (more := option.size - chosen[item].size) <= spare:
            chosen[item], spare = option, spare - more
    # What is left may still pay for an option that the hull went past.
    for item, choices in options.items():
        best = min((x for x in choices if x.size - chosen[item].size <= spare), key=lambda x: (x.loss, x.size))
        chosen[item], spare = best, spare - (best.size - chosen[item].size)
    return chosen
