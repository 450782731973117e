"""Reading and writing by index tensors and by masks."""

from collections.abc import Sequence
from typing import Any

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.frontend.importer import Importer
from ptec.frontend.registry import rule
from ptec.ir import TensorType, Value
from ptec.ops import element_range
from ptec.shapes import Dim, Shape

Indices = Sequence[Value | None]
_MASKS = (DType.bool, DType.uint8)


@rule("embedding", exact=True)
def embedding(b: Importer, table: Value, index: Value, *_: Any) -> Value:
    return b.take(table, 0, index)


@rule("index_select.default", exact=True)
def index_select(b: Importer, x: Value, axis: int, index: Value) -> Value:
    return b.take(x, axis, b.with_rank(index, 1)) if x.rank else x


@rule("index_copy.default", exact=True)
def index_copy(b: Importer, x: Value, axis: int, index: Value, update: Value) -> Value:
    return b.reshape(b.put(b.with_rank(x, 1), axis, b.with_rank(index, 1), update), x.shape)


@rule("nonzero", exact=True)
def nonzero(b: Importer, x: Value) -> Value:
    mask = b.cast(x, DType.bool)
    if mask.is_constant:
        return b.constant(mask.weight.tensor().nonzero())
    count = b.new_symbol("u", 0, shapes.upper(x.numel))
    found = b.call("nonzero.out", mask, type=TensorType(DType.int64, (count, x.rank)))
    assert found.node
    found.node.binds = (count,)
    return found


def _without_masks(b: Importer, x: Value, indices: Indices) -> list[Value | None]:
    result: list[Value | None] = []
    for index in indices:
        if index and index.dtype in _MASKS:
            positions = nonzero(b, b.conform(index, x.shape[len(result) : len(result) + index.rank]))
            result += [b.select(positions, 1, axis) for axis in range(index.rank)]
        else:
            result.append(index and b.cast(index, DType.int64))
    return result


def _only(indices: Indices) -> tuple[int, Value] | None:
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    return given[0] if len(given) == 1 else None


def _as_one_axis(b: Importer, x: Value, axis: int, index: Value) -> tuple[Value, Value]:
    """`x` and `index` such that the index picks along one axis, and is not negative."""
    if index.dtype in _MASKS:
        mask = b.reshape(b.conform(index, x.shape[axis : axis + index.rank]), [index.numel])
        merged = b.reshape(x, (*x.shape[:axis], index.numel, *x.shape[axis + index.rank :]))
        return merged, b.squeeze(nonzero(b, mask), 1)
    if element_range(index)[0] < 0:
        index = b.cast(index, DType.int64)
        index = b.where(b.elementwise("lt", index, 0), b.add(index, x.shape[axis]), index)
    return x, index


def _indexed_shape(b: Importer, x: Value, indices: Indices) -> Shape:
    """The shape of `x[indices]`."""
    axes = [axis for axis, index in enumerate(indices) if index]
    common = b.broadcast([index.shape for index in indices if index])
    rest: list[Dim] = [dim for axis, dim in enumerate(x.shape) if axis not in axes]
    at = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    return (*rest[:at], *common, *rest[at:])


@rule("index.Tensor", "_unsafe_index", exact=True)
def index(b: Importer, x: Value, indices: Indices) -> Value:
    if only := _only(indices):
        x, positions = _as_one_axis(b, x, *only)
        return b.take(x, only[0], positions)
    indices = _without_masks(b, x, indices)
    shape = _indexed_shape(b, x, indices)
    return b.call("index.Tensor_out", x, indices, type=TensorType(x.dtype, shape))


@rule("masked_select", exact=True)
def masked_select(b: Importer, x: Value, mask: Value) -> Value:
    shape = b.broadcast([x.shape, mask.shape])
    return index(b, b.expand(x, shape), [b.expand(mask, shape)])


def _fit(b: Importer, values: Value, shape: Shape) -> Value:
    """Broadcasts as assignment does, which also drops leading axes of size 1."""
    return b.expand(b.squeeze(values, *range(values.rank - len(shape))), shape)


@rule("index_put", "_unsafe_index_put", exact=True)
def index_put(b: Importer, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    values = b.cast(values, x.dtype)
    if (only := _only(indices)) and not accumulate:
        axis, chooser = only
        if chooser.dtype in _MASKS and values.numel == 1:
            mask = b.reshape(b.cast(chooser, DType.bool), chooser.shape + (1,) * (x.rank - axis - chooser.rank))
            return b.where(mask, b.reshape(values, ()), x)
        merged, positions = _as_one_axis(b, x, axis, chooser)
        values = _fit(b, values, (*merged.shape[:axis], *positions.shape, *merged.shape[axis + 1 :]))
        rows = b.reshape(values, ops.with_dim(merged.shape, axis, positions.numel))
        return b.reshape(b.put(merged, axis, b.reshape(positions, [positions.numel]), rows), x.shape)
    indices = _without_masks(b, x, indices)
    shape = _indexed_shape(b, x, indices)
    return b.call("index_put.out", x, indices, _fit(b, values, shape), accumulate, type=x.type)
