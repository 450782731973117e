"""Reading and writing by index tensors and by masks."""

import math
from collections.abc import Sequence
from typing import Any, cast

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.importer.tracing import leaves
from ptec.frontend.rules.helpers.axes import flat, forbid
from ptec.ir import TensorType, Value
from ptec.ops import element_range
from ptec.shapes import Dim, Shape

Indices = Sequence[Value | None]
_MASKS = (DType.bool, DType.uint8)


def from_start(b: Importer, index: Value, size: Dim) -> Value:
    """Indices that count from the end if they are negative, as ones that do not."""
    if element_range(index)[0] >= 0:
        return index
    index = b.cast(index, DType.int64)
    return b.where(b.elementwise("lt", index, 0), b.add(index, size), index)


def _checked_size(b: Importer, axis: int) -> float:
    """The most that the model's checks allow a size of the call's result to be, if that depends on data."""
    size = leaves(b.recorded.result)[0].shape[axis]
    is_unknown = not isinstance(size, int) and size.node.expr.is_Symbol
    return b.recorded.symbols.checked_range(size.node.expr)[1] if is_unknown else math.inf


def result_size(b: Importer, count: Value, axis: int, argument: str) -> Dim:
    """The only element of `count`, which is the size of the call's result, bounded by the model's checks on that."""
    symbols, size = b.recorded.symbols, leaves(b.recorded.result)[0].shape[axis]
    if isinstance(size, int) or symbols.knows(size.node.expr):
        known: Dim = symbols.convert(size)
        b.guard(shapes.equal(b.item(count), known), f"a size that depends on data must equal {known}")
        return known
    most = min(element_range(count)[1], _checked_size(b, axis))
    if math.isinf(most):
        raise UnsupportedError(
            f"the size of its result depends on data and has no bound; pass {argument}, "
            f"or follow it with torch._check(result.shape[{axis}] <= N)"
        )
    return cast(Dim, b.item(count, 0, most))


@rule("embedding", exact=True)
def embedding(b: Importer, table: Value, index: Value, *_: Any) -> Value:
    return b.take(table, 0, index)


@rule("embedding_renorm_", "embedding_renorm")
def limit_row_norms(b: Importer, table: Value, index: Value, most: float, order: float) -> Value:
    index = flat(b, index)
    rows = b.take(table, 0, index)
    norms = b.aten("linalg_vector_norm", rows, order, [1], True)
    scales = b.where(b.elementwise("gt", norms, most), b.div(most, b.add(norms, 1e-7)), 1)
    return b.put(table, 0, index, b.mul(rows, scales))


@rule("index_select.default", exact=True)
def index_select(b: Importer, x: Value, axis: int, index: Value) -> Value:
    return b.take(x, axis, b.with_rank(index, 1)) if x.rank else x


@rule("gather.default", exact=True)
def gather(b: Importer, x: Value, axis: int, index: Value, **_: Any) -> Value:
    if 0 in index.shape:
        return b.full(index.shape, 0, x.dtype)
    x, axis = b.with_rank(x, max(x.rank, 1)), axis % max(x.rank, 1)
    if all(dim == 1 for tensor in (x, index) for at, dim in enumerate(tensor.shape) if at != axis):
        return b.take(flat(b, x), 0, index)
    result = TensorType(x.dtype, index.shape)
    return b.call("gather.out", x, axis, b.cast(index, DType.int64), False, type=result)


@rule("take_along_dim", exact=True)
def take_along(b: Importer, x: Value, index: Value, axis: int | None) -> Value:
    if axis is None:
        x, index, axis = flat(b, x), flat(b, index), 0
    axis %= x.rank
    common = b.broadcast([ops.with_dim(tensor.shape, axis, 1) for tensor in (x, index)])
    index = from_start(b, index, x.shape[axis])
    x, index = (b.expand(tensor, ops.with_dim(common, axis, tensor.shape[axis])) for tensor in (x, index))
    return gather(b, x, axis, index)


rule("take", exact=True)(lambda b, x, index: b.take(flat(b, x), 0, from_start(b, index, x.numel)))


@rule("one_hot", exact=True)
def one_hot(b: Importer, x: Value, classes: Dim) -> Value:
    if classes == -1:
        classes = result_size(b, b.add(b.reduce(ops.AMAX, x, range(x.rank)), 1), -1, "num_classes")
    hits = b.elementwise("eq", b.unsqueeze(x, -1), b.arange(classes))
    outside = b.elementwise(ops.OR, b.elementwise("lt", x, 0), b.elementwise("ge", x, classes))
    forbid(b, outside, "one_hot is given a class that is out of range")
    return hits


@rule("index_copy.default", exact=True)
def index_copy(b: Importer, x: Value, axis: int, index: Value, update: Value) -> Value:
    return b.reshape(b.put(b.with_rank(x, 1), axis, b.with_rank(index, 1), update), x.shape)


@rule("nonzero", exact=True)
def nonzero(b: Importer, x: Value) -> Value:
    mask = b.cast(x, DType.bool)
    if mask.is_constant:
        return b.constant(mask.weight.tensor().nonzero())
    if not x.rank:
        return b.empty((cast(Dim, b.item(b.cast(mask, DType.int64), 0, 1)), 0), DType.int64)
    count = b.new_symbol("u", 0, shapes.upper(x.numel))
    found = b.call("nonzero.out", mask, type=TensorType(DType.int64, (count, x.rank)))
    assert found.node
    found.node.binds = (count,)
    return found


@rule("nonzero_static", exact=True)
def nonzero_static(b: Importer, x: Value, *, size: Dim, fill_value: int) -> Value:
    return b.slice(b.concat([nonzero(b, x), b.full((size, x.rank), fill_value, DType.int64)], 0), 0, 0, size)


@rule("nonzero_numpy", "where.default", exact=True)
def nonzero_by_axis(b: Importer, x: Value) -> list[Value]:
    found = nonzero(b, b.with_rank(x, max(x.rank, 1)))
    return [b.select(found, 1, axis) for axis in range(max(x.rank, 1))]


def _without_masks(b: Importer, x: Value, indices: Indices) -> list[Value | None]:
    result: list[Value | None] = []
    for index in indices:
        if index and index.dtype in _MASKS:
            positions = nonzero(b, b.conform(index, x.shape[len(result) : len(result) + index.rank]))
            result += [b.select(positions, 1, axis) for axis in range(index.rank)]
        else:
            result.append(b.cast(index, DType.int64) if index else None)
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
    return x, from_start(b, index, x.shape[axis])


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
    if _checked_size(b, 0) == shapes.upper(x.numel) < shapes.upper(shapes.product(shape)):
        raise UnsupportedError("export bounds its result by the tensor's size before broadcasting; expand it first")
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
        return b.reshape(b.put(merged, axis, flat(b, positions), rows), x.shape)
    indices = _without_masks(b, x, indices)
    shape = _indexed_shape(b, x, indices)
    return b.call("index_put.out", x, indices, _fit(b, values, shape), accumulate, type=x.type)
