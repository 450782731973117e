"""A change of basis for a layer's input, after which neither the input nor the weights have outliers.

The file applies it to the input, and the weights hold its inverse. So it assumes nothing about the layers around.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ptec.quantization.products import product

_BLOCKS = (32, 16, 8)  # Larger ones cost more at run time, and gain about 1%.
_MOST_STRETCH = 3.0  # As a logarithm. A channel that is silent in the samples may not be so in use.
_SHARE_MOVED = 0.17  # 0.25 would make the two alike, which suits the input's rounding and not the weights'.


@cache
def hadamard(size: int) -> Tensor:
    """Orthogonal and symmetric, so it is its own inverse."""
    matrix = torch.ones(1, 1, dtype=torch.float32)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / math.sqrt(size)


class Mixing(NamedTuple):
    """Each channel is multiplied by its gain, as in SmoothQuant. Then each block of them is rotated, as in QuaRot."""

    gains: Tensor

    @property
    def block(self) -> int:
        """1 if the width does not divide into blocks."""
        return next((size for size in _BLOCKS if len(self.gains) % size == 0), 1)

    def _rotated(self, rows: Tensor) -> Tensor:
        return product(rows.reshape(-1, self.block), hadamard(self.block)).reshape(rows.shape)

    def of_inputs(self, rows: Tensor) -> Tensor:
        return self._rotated(rows * self.gains)

    def of_gram(self, gram: Tensor) -> Tensor:
        return self.of_inputs(self.of_inputs(gram).T)

    def of_weights(self, rows: Tensor) -> Tensor:
        return self._rotated(rows / self.gains)

    def undone(self, weights: Tensor) -> Tensor:
        return self._rotated(weights) * self.gains


def balancing(inputs: Tensor, weights: Tensor) -> Mixing:
    """From the mean square of each channel in the input and in the weights, which it brings towards each other."""
    floored = [squares.clamp(min=max(1e-6 * float(squares.mean()), 1e-30)).log() for squares in (inputs, weights)]
    stretch = _SHARE_MOVED * (floored[1] - floored[0])
    gains = (stretch - stretch.median()).clamp(-_MOST_STRETCH, _MOST_STRETCH).exp()
    # Without random signs, what a block's channels have in common would all land in its first one.
    signs = torch.randint(2, gains.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return Mixing(gains * signs)
