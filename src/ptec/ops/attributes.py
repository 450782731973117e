"""What each operation takes besides its operands. Sizes and other scalars may be expressions."""

import math
from typing import NamedTuple

from ptec.dtypes import DType
from ptec.ir import TensorType
from ptec.shapes import Condition, Dim, Scalar, Shape

Sizes = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]  # For each axis, the amounts before and after.


class Shaped(NamedTuple):
    shape: Shape


class Permute(NamedTuple):
    order: Sizes


class WriteSlice(NamedTuple):
    axis: int
    start: Dim
    step: int


class Slice(NamedTuple):
    axis: int
    start: Dim
    length: Dim
    step: int

    @property
    def written(self) -> WriteSlice:
        """The attributes of a write to the same window."""
        return WriteSlice(self.axis, self.start, self.step)


class Along(NamedTuple):
    axis: int


class Pad(NamedTuple):
    pads: tuple[tuple[Dim, Dim], ...]
    value: Scalar


class Empty(NamedTuple):
    type: TensorType


class Number(NamedTuple):
    value: Scalar
    dtype: DType


class Arange(NamedTuple):
    start: Dim
    length: Dim


class Cast(NamedTuple):
    dtype: DType
    implicit: bool  # It only rounds a result that was computed in a wider type, and so may be skipped.


class Clamp(NamedTuple):
    lo: float | None
    hi: float | None

    @property
    def bounds(self) -> tuple[float, float]:
        return -math.inf if self.lo is None else self.lo, math.inf if self.hi is None else self.hi


class Gelu(NamedTuple):
    approximate: str


class LeakyRelu(NamedTuple):
    slope: float


class Elu(NamedTuple):
    alpha: float


class Reduce(NamedTuple):
    axes: Sizes


class LayerNorm(NamedTuple):
    eps: float


class Matmul(NamedTuple):
    transpose_b: bool


class Attention(NamedTuple):
    scale: float
    masks: tuple[str, ...]  # The fields of `Masks` that the operands after q, k and v are.
    causal: Dim | None  # Query i sees the keys up to i + causal.
    safe: bool  # A row whose visible scores are all -inf gives zeros.


class Conv(NamedTuple):
    stride: Sizes
    pads: Pairs
    dilation: Sizes
    groups: int
    channels_last: bool
    extra: Sizes = ()  # What a transposed convolution adds at the end of each axis.


class Pool(NamedTuple):
    window: Sizes
    stride: Sizes
    pads: Pairs
    dilation: Sizes
    channels_last: bool

    def as_depthwise(self, channels: int) -> Conv:
        """Of a convolution over the same windows."""
        return Conv(self.stride, self.pads, self.dilation, channels, self.channels_last)


class Resize(NamedTuple):
    size: Sizes
    align_corners: bool
    channels_last: bool


Image = Conv | Pool | Resize


class Bind(NamedTuple):
    value: Dim


class Guard(NamedTuple):
    condition: Condition
    message: str


class If(NamedTuple):
    condition: Condition


class Loop(NamedTuple):
    turns: Dim


class Unavailable(NamedTuple):
    type: TensorType
    operator: str
    reason: str
