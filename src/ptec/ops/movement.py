"""Operations that create tensors or move elements about, and compute nothing."""

from typing import Any

import torch

from ptec.dtypes import DType
from ptec.ir import Op, TensorType, Trait, Value
from ptec.ops.attributes import Along, Arange, Empty, Number, Pad, Permute, Shaped, Slice, WriteSlice
from ptec.ops.weight import to_torch
from ptec.shapes import Dim, Shape


def with_dim(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def same_type(x: Value, *_: Value, **__: Any) -> TensorType:
    return x.type


def _shaped(x: Value, *, shape: Shape) -> TensorType:
    return TensorType(x.dtype, shape)


def _window(x: torch.Tensor, axis: int, start: int, length: int, step: int) -> torch.Tensor:
    return x[(slice(None),) * axis + (slice(start, start + length * step, step),)]


def _write_slice(x: torch.Tensor, update: torch.Tensor, *, axis: int, start: int, step: int) -> torch.Tensor:
    result = x.clone()
    _window(result, axis, start, update.shape[axis], step).copy_(update)
    return result


def _pad_type(x: Value, *, pads: tuple[tuple[Dim, Dim], ...], value: float) -> TensorType:
    return TensorType(x.dtype, tuple(dim + before + after for dim, (before, after) in zip(x.shape, pads, strict=True)))


def last_axis_first(pads: tuple[tuple[Any, Any], ...]) -> tuple[Any, ...]:
    """Pads in the order that ATen lists them."""
    return tuple(amount for pair in reversed(pads) for amount in pair)


RESHAPE = Op("reshape", Shaped, _shaped, lambda x, *, shape: x.reshape(shape), Trait.MOVES)
# The operand has the result's rank.
EXPAND = Op("expand", Shaped, _shaped, lambda x, *, shape: x.expand(shape), Trait.MOVES)
PERMUTE = Op(
    "permute",
    Permute,
    lambda x, *, order: TensorType(x.dtype, tuple(x.shape[axis] for axis in order)),
    lambda x, *, order: x.permute(order),
    Trait.MOVES,
)
# The window lies inside the operand: nothing is clamped, and nothing counts from the end.
SLICE = Op(
    "slice",
    Slice,
    lambda x, *, axis, start, length, step: TensorType(x.dtype, with_dim(x.shape, axis, length)),
    _window,
    Trait.MOVES,
)
WRITE_SLICE = Op("write_slice", WriteSlice, same_type, _write_slice)
CONCAT = Op(
    "concat",
    Along,
    lambda *xs, axis: TensorType(xs[0].dtype, with_dim(xs[0].shape, axis, sum(x.shape[axis] for x in xs))),
    lambda *xs, axis: torch.cat(xs, axis),
)
PAD = Op("pad", Pad, _pad_type, lambda x, *, pads, value: torch.constant_pad_nd(x, last_axis_first(pads), value))
# Both take a vector of indices that are not negative. Where `put` repeats one, the last write wins.
TAKE = Op(
    "take",
    Along,
    lambda x, index, *, axis: TensorType(x.dtype, with_dim(x.shape, axis, index.shape[0])),
    lambda x, index, *, axis: x.index_select(axis, index),
)
PUT = Op("put", Along, same_type, lambda x, index, update, *, axis: x.index_copy(axis, index.long(), update))

# Its elements are undefined until they are written.
EMPTY = Op(
    "empty",
    Empty,
    lambda *, type: type,
    lambda *, type: torch.zeros(type[1], dtype=to_torch(type[0])),
    Trait.UNIQUE,
)
SCALAR = Op(
    "scalar",
    Number,
    lambda *, value, dtype: TensorType(dtype, ()),
    lambda *, value, dtype: torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None).to(
        to_torch(dtype)
    ),
)
ARANGE = Op(
    "arange",
    Arange,
    lambda *, start, length: TensorType(DType.int64, (length,)),
    lambda *, start, length: torch.arange(start, start + length),
)
