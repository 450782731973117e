"""Quantization. A quantized layer is an ordinary one, whose operands come from the operations here.

Nothing that turns integer codes into floats can be evaluated, so a stored weight is never folded back to float.
"""

from typing import NamedTuple

import torch

from ptec.dtypes import DType
from ptec.ir import Op, TensorType, Trait, Value
from ptec.ops.builder import Builder
from ptec.ops.movement import same_type
from ptec.ops.weight import to_torch
from ptec.shapes import Shape


class Grid(NamedTuple):
    """The numbers `(code - zero) * scale`, for every code that `dtype` holds."""

    scale: float
    zero: int
    dtype: DType

    @property
    def codes(self) -> tuple[int, int]:
        info = torch.iinfo(to_torch(self.dtype))
        return info.min, info.max

    def number(self, code: int) -> float:
        return (code - self.zero) * self.scale


class Scheme(NamedTuple):
    """How a scale and a zero point are chosen, so that the codes from `lo` to `hi` span the data and 0."""

    lo: int
    hi: int
    least_scale: float
    symmetric: bool


class OnGrid(NamedTuple):
    grid: Grid


class Encode(NamedTuple):
    lo: int
    hi: int
    dtype: DType


class Decode(NamedTuple):
    bits: int


class ChooseGrid(NamedTuple):
    axes: tuple[int, ...]
    scheme: Scheme


class Round(NamedTuple):
    scheme: Scheme
    whole: bool


def _floats(x: Value, *_: Value, **__: object) -> TensorType:
    return TensorType(DType.float32, x.shape)


def _quantize(x: torch.Tensor, *, grid: Grid) -> torch.Tensor:
    return ((x * (1.0 / grid.scale)).round() + grid.zero).clamp(*grid.codes).to(to_torch(grid.dtype))


def _chosen_types(x: Value, *, axes: tuple[int, ...], scheme: Scheme) -> list[TensorType]:
    return [TensorType(DType.float32, tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape)))] * 2


_CONVERTS = Trait.ELEMENTWISE | Trait.QUANTIZED
# Between float32 and one grid that is known at compile time.
QUANTIZE = Op("quantize", OnGrid, lambda x, *, grid: TensorType(grid.dtype, x.shape), _quantize, _CONVERTS)
DEQUANTIZE = Op("dequantize", OnGrid, _floats, traits=_CONVERTS)
# These two take scales, and perhaps zero points, of the first operand's rank: one for each of its equal blocks.
# Codes of 4 `bits` are from -8 to 7. They take a byte each here, and the backends pack them.
ENCODE = Op("encode", Encode, lambda x, *_, lo, hi, dtype: TensorType(dtype, x.shape), traits=Trait.QUANTIZED)
DECODE = Op("decode", Decode, _floats, traits=Trait.QUANTIZED)
# The scales and the zero points that suit the data along `axes`.
CHOOSE_GRID = Op("choose_grid", ChooseGrid, _chosen_types)
# Dynamic quantization: chooses a grid for each row along the last axis, or for the `whole` tensor, and rounds to it.
ROUND = Op("round_to_grid", Round, same_type, traits=Trait.QUANTIZED)


class Stored(NamedTuple):
    """A quantized weight: the constant operands of a `decode`."""

    codes: Value
    scales: Value
    zeros: Value | None
    bits: int

    @property
    def parts(self) -> tuple[Value, ...]:
        return (self.codes, self.scales, *([self.zeros] if self.zeros else []))

    @property
    def is_packed(self) -> bool:
        """Whether the file holds two codes in a byte."""
        return self.bits == 4 and self.codes.rank == 2 and self.codes.type.bounds[1] % 2 == 0

    def packed(self, b: Builder, low_first: bool) -> Value:
        """Each code plus 8 in half a byte."""

        def pack(codes: torch.Tensor) -> torch.Tensor:
            even, odd = codes[:, ::2], codes[:, 1::2]
            low, high = (even, odd) if low_first else (odd, even)
            return (high + 8).view(torch.uint8).mul_(16).add_(low.view(torch.uint8)).add_(8)

        rows, width = self.codes.type.bounds
        return b.derive(TensorType(DType.uint8, (rows, width // 2)), pack, self.codes)


def stored(x: Value) -> Stored | None:
    node = x.made_by(DECODE)
    if not node or not all(part.is_constant for part in node.inputs):
        return None
    codes, scales, *zeros = node.inputs
    return Stored(codes, scales, zeros[0] if zeros else None, node.attrs.bits)


def split_into_blocks(shape: Shape, counts: Shape) -> tuple[Shape, Shape]:
    """Shapes in which a tensor and its scales, `counts` of them along each axis, broadcast."""
    axes = [
        [(dim, count)] if count in (1, dim) else [(count, count), (dim // count, 1)]
        for dim, count in zip(shape, counts, strict=True)
    ]
    return tuple(dim for axis in axes for dim, _ in axis), tuple(count for axis in axes for _, count in axis)
