"""Reductions and the layers of neural networks, which backends lower as wholes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ptec.ir import NoAttributes, Node, Op, TensorType, Value
from ptec.ops.attributes import Along, Attention, Conv, Image, LayerNorm, Matmul, Pairs, Pool, Reduce, Resize
from ptec.ops.elementwise import broadcast_shape
from ptec.ops.movement import last_axis_first, same_type
from ptec.shapes import Dim, Shape

# Added to a score, this leaves it no weight. It is finite, so that a row of nothing else gives no NaN.
MASKED = -1e37


def _reduction(name: str) -> Op[Reduce]:
    """Reduces one or more axes, which stay with size 1. The element type stays too."""

    def infer(x: Value, *, axes: tuple[int, ...]) -> TensorType:
        return TensorType(x.dtype, tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape)))

    return Op(name, Reduce, infer, lambda x, *, axes: getattr(torch, name)(x, axes, keepdim=True).to(x.dtype))


SUM, MEAN, AMAX, AMIN, ANY = REDUCTIONS = tuple(map(_reduction, ("sum", "mean", "amax", "amin", "any")))
SOFTMAX = Op("softmax", Along, same_type, lambda x, *, axis: x.softmax(axis))
# Over the last axis, with a scale and a shift.
LAYER_NORM = Op(
    "layer_norm",
    LayerNorm,
    same_type,
    lambda x, scale=None, shift=None, *, eps: torch.layer_norm(x, x.shape[-1:], scale, shift, eps),
)


def _matmul_type(a: Value, b: Value, *, transpose_b: bool) -> TensorType:
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    return TensorType(a.dtype, (*batch, a.shape[-2], b.shape[-2 if transpose_b else -1]))


# Both operands have the same rank, of at least 3.
MATMUL = Op("matmul", Matmul, _matmul_type, lambda a, b, *, transpose_b: a @ (b.mT if transpose_b else b))
LINEAR = Op(
    "linear",
    NoAttributes,
    lambda x, weight, *_: TensorType(x.dtype, (*x.shape[:-1], weight.shape[0])),
    functional.linear,
)


class Masks(NamedTuple):
    """The optional operands of attention. Each has rank 4, and broadcasts."""

    keep: Value | None = None  # Where it is false, a score counts as 0. If it holds floats, it multiplies the scores.
    bias: Value | None = None  # Added to the scores after that.
    alive: Value | None = None  # Multiplies the result: 0 for a row that has no key.

    @classmethod
    def of(cls, attention: Node[Attention]) -> "Masks":
        return cls(**dict(zip(attention.attrs.masks, attention.inputs[3:], strict=True)))

    @property
    def given(self) -> dict[str, Value]:
        return {name: mask for name, mask in self._asdict().items() if mask}

    def map(self, change: Callable[[Value], Value]) -> "Masks":
        return Masks(**{name: change(mask) for name, mask in self.given.items()})


def _attend(
    *operands: torch.Tensor, scale: float, masks: tuple[str, ...], causal: int | None, safe: bool
) -> torch.Tensor:
    q, k, v = operands[:3]
    given = dict(zip(masks, operands[3:], strict=True))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if "keep" in given:
        scores = scores.where(given["keep"].bool(), 0)
    bias = given.get("bias", scores.new_zeros(()))
    if causal is not None:
        bias = torch.full_like(scores, MASKED).triu(causal + 1)
    if not safe:
        return (scores + bias).softmax(-1) @ v * given.get("alive", 1)
    weights: torch.Tensor = torch._safe_softmax(scores + bias.where(bias != MASKED, -torch.inf), -1)
    return weights @ v * given.get("alive", 1)


# softmax(q @ k.T * scale) @ v, on [batch, heads, rows, width]. Consecutive heads of q share one of k and v.
ATTENTION = Op(
    "attention", Attention, lambda q, k, v, *_, **__: TensorType(q.dtype, (*q.shape[:3], v.shape[3])), _attend
)


def to_channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def to_channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def spatial_shape(x: Value, channels_last: bool) -> Shape:
    return x.shape[1:-1] if channels_last else x.shape[2:]


def window_count(size: Dim, window: Dim, stride: int, pads: tuple[int, int], dilation: int) -> Dim:
    count: Dim = (size + sum(pads) - dilation * (window - 1) - 1) // stride + 1
    return count


def _image_type(x: Value, channels: Dim, sizes: list[Dim], channels_last: bool) -> TensorType:
    return TensorType(x.dtype, (x.shape[0], *sizes, channels) if channels_last else (x.shape[0], channels, *sizes))


def _conv_type(x: Value, weight: Value, *_: Value, **attrs: Any) -> TensorType:
    conv = Conv(**attrs)
    lengths = spatial_shape(x, conv.channels_last)
    sizes = list(map(window_count, lengths, weight.shape[2:], conv.stride, conv.pads, conv.dilation))
    return _image_type(x, weight.shape[0], sizes, conv.channels_last)


def _spread_size(size: Dim, window: Dim, stride: int, pads: tuple[int, int], dilation: int, extra: int) -> Dim:
    spread: Dim = (size - 1) * stride - sum(pads) + dilation * (window - 1) + extra + 1
    return spread


def _conv_transpose_type(x: Value, weight: Value, *_: Value, **attrs: Any) -> TensorType:
    conv = Conv(**attrs)
    lengths = spatial_shape(x, conv.channels_last)
    sizes = list(map(_spread_size, lengths, weight.shape[2:], conv.stride, conv.pads, conv.dilation, conv.extra))
    return _image_type(x, weight.shape[1] * conv.groups, sizes, conv.channels_last)


def _in_either_layout(function: Any) -> Any:
    def evaluate(x: torch.Tensor, *rest: torch.Tensor, channels_last: bool, **attrs: Any) -> torch.Tensor:
        if not channels_last:
            return function(x, *rest, **attrs)  # type: ignore[no-any-return]
        # PyTorch gets some convolutions of one channel wrong if their strides are channels-last.
        x = x.permute(to_channels_first(x.ndim)).clone(memory_format=torch.contiguous_format)
        result: torch.Tensor = function(x, *rest, **attrs)
        return result.permute(to_channels_last(x.ndim))

    return evaluate


def _conv(x: torch.Tensor, *parameters: torch.Tensor, pads: Pairs, extra: Any = (), **attrs: Any) -> Any:
    return getattr(functional, f"conv{len(pads)}d")(functional.pad(x, last_axis_first(pads)), *parameters, **attrs)


def _conv_transpose(x: torch.Tensor, *parameters: torch.Tensor, pads: Pairs, extra: Any, **attrs: Any) -> Any:
    convolve = getattr(functional, f"conv_transpose{len(pads)}d")
    return convolve(x, *parameters, padding=[before for before, _ in pads], output_padding=extra, **attrs)


# In one or two spatial axes. Weights keep PyTorch's layout, whatever the input's. Only `conv` may pad unevenly.
CONV = Op("conv", Conv, _conv_type, _in_either_layout(_conv))
CONV_TRANSPOSE = Op("conv_transpose", Conv, _conv_transpose_type, _in_either_layout(_conv_transpose))


def _pool_type(x: Value, *, window: Any, stride: Any, pads: Pairs, dilation: Any, channels_last: bool) -> TensorType:
    axes = zip(spatial_shape(x, channels_last), window, stride, pads, dilation, strict=True)
    return _image_type(x, x.shape[-1 if channels_last else 1], [window_count(*axis) for axis in axes], channels_last)


def _max_pool(x: torch.Tensor, *, window: Any, stride: Any, pads: Pairs, dilation: Any) -> Any:
    padded = functional.pad(x, last_axis_first(pads), value=-torch.inf)
    return functional.max_pool2d(padded, window, stride, 0, dilation)


def _sum_pool(x: torch.Tensor, *, window: Any, stride: Any, pads: Pairs, dilation: Any) -> Any:
    return functional.avg_pool2d(functional.pad(x, last_axis_first(pads)), window, stride, divisor_override=1)


def _avg_pool(x: torch.Tensor, **attrs: Any) -> Any:
    return _sum_pool(x, **attrs) / _sum_pool(torch.ones_like(x), **attrs)


def _resize_type(x: Value, *, size: tuple[int, int], align_corners: bool, channels_last: bool) -> TensorType:
    return _image_type(x, x.shape[-1 if channels_last else 1], list(size), channels_last)


# On floats, in two spatial axes. Padding takes no part in a maximum or an average.
MAX_POOL = Op("max_pool", Pool, _pool_type, _in_either_layout(_max_pool))
AVG_POOL = Op("avg_pool", Pool, _pool_type, _in_either_layout(_avg_pool))
SUM_POOL = Op("sum_pool", Pool, _pool_type, _in_either_layout(_sum_pool))  # Its channels are always first.
RESIZE_BILINEAR = Op(
    "resize_bilinear",
    Resize,
    _resize_type,
    _in_either_layout(lambda x, **attrs: functional.interpolate(x, mode="bilinear", **attrs)),
)

IMAGE_LAYERS: tuple[Op[Image], ...] = (CONV, CONV_TRANSPOSE, MAX_POOL, AVG_POOL, RESIZE_BILINEAR)
