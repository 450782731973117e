"""Telling a mask's fill, such as -1e4, from the numbers around it: a wide gap in magnitude lies between them."""

from itertools import pairwise

import torch
from torch import Tensor

_OCTAVES = 140
_SMALLEST_POWER = -10  # Octave 0 has all that is smaller, and such numbers may be only what rounding left of a zero.
_LEAST_OCTAVE = 7 - _SMALLEST_POWER  # From 64 up.
_LEAST_GAP = 3  # Empty octaves.
_FEWEST_BELOW = 5  # Fewer may be so small by chance.


def by_octave(numbers: Tensor, amounts: Tensor) -> Tensor:
    """The sum of `amounts` over the finite `numbers` of each octave. It may have several rows."""
    octaves = (numbers.frexp().exponent - _SMALLEST_POWER).clamp(0, _OCTAVES - 1).where(numbers != 0, 0)
    return torch.zeros(*amounts.shape[:-1], _OCTAVES, dtype=torch.float64).index_add_(-1, octaves, amounts.double())


def first_octave(counts: Tensor) -> int | None:
    """Where the fills begin, given how many numbers each octave has."""
    for below, above in pairwise(counts.nonzero()[:, 0].tolist()):
        is_apart = above >= _LEAST_OCTAVE and above - below > _LEAST_GAP
        if is_apart and counts[1:above].sum() >= _FEWEST_BELOW:
            return int(above)
    return None
