"""Writing by index while combining what meets in one place: scatter and index reductions, and bags."""

import math
from typing import Any

from ptec import ops, shapes
from ptec.dtypes import FLOATS, DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.axes import along, flat, forbid, shifted, with_axis
from ptec.frontend.rules.helpers.windows import pad_axis
from ptec.frontend.rules.indexing import from_start, gather, result_size
from ptec.frontend.rules.scans import doubling_distances, running_sum
from ptec.frontend.rules.sorting import unstable_sort
from ptec.ir import Value
from ptec.ops import Builder, with_dim
from ptec.ops.builder import Operand
from ptec.ops.unavailable import UNAVAILABLE
from ptec.shapes import Dim


def scatter_add(b: Builder, x: Value, axis: int, index: Value, source: Value) -> Value:
    """`index` is int64, and has the shape of `source`."""
    return b.call("scatter_add.out", x, axis, index, source, type=x.type)


def overwrite(b: Builder, x: Value, axis: int, index: Value, source: Value) -> Value:
    """As `scatter_add`, but the last element that goes to a place stays there."""
    return b.call("scatter.src_out", x, axis, index, source, type=x.type)


def tally(b: Builder, size: Dim, index: Value, weights: Value | None = None) -> Value:
    """How often each number below `size` is in a vector, or the sum of its weights."""
    weights = weights or b.full(index.shape, 1, DType.int64)
    return scatter_add(b, b.full([size], 0, weights.dtype), 0, b.cast(index, DType.int64), weights)


def _extreme_last(b: Importer, axis: int, index: Value, source: Value, largest: bool) -> tuple[Value, Value]:
    """Both reordered such that the element that wins comes last. NaN wins against all."""
    if largest or source.dtype not in FLOATS:
        order = unstable_sort(b, source, axis, descending=not largest)[1]
    else:
        order = unstable_sort(b, b.elementwise("neg", source), axis)[1]
    return gather(b, index, axis, order), gather(b, source, axis, order)


def _product_last(b: Importer, axis: int, index: Value, source: Value) -> tuple[Value, Value]:
    """Both sorted by index, with running products over each index, of which the last is whole."""
    index, order = unstable_sort(b, index, axis)
    products = gather(b, source, axis, order)
    for distance in doubling_distances(index.shape[axis]):
        is_same = b.elementwise("eq", index, shifted(b, index, axis, distance, -1))
        products = b.where(is_same, b.mul(products, shifted(b, products, axis, distance, 1)), products)
    return index, products


def _reduce_into(b: Importer, x: Value, axis: int, index: Value, source: Value, how: str, include_self: bool) -> Value:
    if x.dtype is DType.bool:
        x, source = b.cast(x, DType.int64), b.cast(source, DType.int64)
    if how in ("sum", "mean"):
        ones, zeros = (b.full(index.shape, value, x.dtype) for value in (1, 0))
        total = scatter_add(b, x if include_self else overwrite(b, x, axis, index, zeros), axis, index, source)
        if how == "sum":
            return total
        counts = scatter_add(b, b.full(x.shape, int(include_self), x.dtype), axis, index, ones)
        return b.elementwise("div" if x.dtype in FLOATS else "floor_divide", total, b.clamp(counts, 1, None))
    if how == "prod":
        base = b.full(x.shape, 1, x.dtype) if include_self else x
        result = overwrite(b, base, axis, *_product_last(b, axis, index, source))
    else:
        result = overwrite(b, x, axis, *_extreme_last(b, axis, index, source, how == "amax"))
    combine = {"prod": "mul", "amax": "maximum", "amin": "minimum"}
    return b.elementwise(combine[how], x, result) if include_self else result


@rule("scatter_reduce")
def scatter_reduce(
    b: Importer, x: Value, axis: int, index: Value, source: Operand, how: str | None, *, include_self: bool = True
) -> Value:
    if 0 in index.shape:
        return x
    target, axis = with_axis(b, x, axis)
    index = b.with_rank(b.cast(index, DType.int64), target.rank)
    values = b.scalar(source, x.dtype)
    for at in range(values.rank):  # The source may be larger than the index.
        b.guard(shapes.less_equal(index.shape[at], values.shape[at]), "the index of a scatter exceeds its source")
        values = b.slice(values, at, 0, index.shape[at])
    values = b.expand(values, index.shape)
    if how is None:
        return b.reshape(overwrite(b, target, axis, index, values), x.shape)
    return b.reshape(_reduce_into(b, target, axis, index, values, how, include_self), x.shape)


@rule("scatter")
def scatter(b: Importer, x: Value, axis: int, index: Value, source: Operand, reduce: str | None = None) -> Value:
    if reduce is None and not isinstance(source, Value) and x.rank == index.rank > 0 and x.dtype in FLOATS:
        return b.call("scatter.value_out", x, axis, b.cast(index, DType.int64), source, type=x.type)
    how = None if reduce is None else {"add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(b, x, axis, index, source, how)


rule("scatter_add")(lambda b, x, axis, index, source: scatter_reduce(b, x, axis, index, source, "sum"))


@rule("index_reduce")
def index_reduce(b: Importer, x: Value, axis: int, index: Value, source: Value, how: str, **options: bool) -> Value:
    source, at = with_axis(b, source, axis)
    return scatter_reduce(b, x, axis, b.expand(along(b, index, at, source.rank), source.shape), source, how, **options)


@rule("index_add")
def index_add(b: Importer, x: Value, axis: int, index: Value, source: Value, *, alpha: Any) -> Value:
    scaled = b.elementwise(ops.AND if x.dtype is DType.bool else ops.MUL, source, alpha)
    return index_reduce(b, x, axis, index, scaled, "sum")


@rule("index_fill", exact=True)
def index_fill(b: Importer, x: Value, axis: int, index: Value, value: Operand) -> Value:
    target, axis = with_axis(b, x, axis)
    places = from_start(b, flat(b, index), target.shape[axis])
    return b.reshape(b.put(target, axis, places, b.scalar(value, x.dtype)), x.shape)


@rule("put")
def put(b: Importer, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    places = from_start(b, flat(b, index), x.numel)
    return b.reshape(scatter_reduce(b, flat(b, x), 0, places, flat(b, source), "sum" if accumulate else None), x.shape)


@rule("bincount")
def bincount(b: Importer, x: Value, weights: Value | None, least: Dim) -> Value:
    largest = b.reduce(ops.AMAX, pad_axis(b, b.cast(x, DType.int64), 0, 0, 1, -1), [0])
    count = b.elementwise("maximum", b.add(largest, 1), least)
    most = max(ops.element_range(x)[1] + 1, shapes.upper(least))
    size = result_size(b, count if math.isinf(most) else b.clamp(count, None, most), 0, "a clamped input")
    return tally(b, size, x, b.cast(weights, b.dtype) if weights else None)


def _bag_of_each(b: Builder, starts: Value, count: Dim) -> Value:
    """For each of `count` elements, the last bag that starts at or before it."""
    return b.sub(b.slice(running_sum(b, tally(b, count + 1, starts), 0), 0, 0, count), 1)


@rule("embedding_bag", exact=True)
def embedding_bag(b: Importer, table: Value, index: Value, offsets: Value, *options: Any) -> list[Value]:
    _, mode, _, weights, has_end, *padding = options
    index, count = flat(b, index), offsets.shape[0] - int(has_end)
    rows = b.cast(b.take(table, 0, index), b.dtype)
    if weights:
        rows = b.mul(rows, b.reshape(b.cast(weights, b.dtype), (index.numel, 1)))
    # What belongs to no bag goes to a spare one at the end.
    bags = _bag_of_each(b, offsets, index.numel)
    if padding and padding[0] is not None:
        bags = b.where(b.elementwise("eq", index, padding[0] % table.shape[0]), count, bags)
    empty = b.full((count + 1, table.shape[1]), 0, b.dtype)
    reduced = index_reduce(b, empty, 0, bags, rows, ("sum", "mean", "amax")[mode], include_self=False)
    reason = "only its first result can be used; the others serve training"
    others = [
        b.build(UNAVAILABLE, type=type, operator="aten.embedding_bag", reason=reason) for type in b.result_types[1:]
    ]
    return [b.slice(reduced, 0, 0, count), *others]


@rule("_embedding_bag", "_embedding_bag_forward_only", exact=True)
def lowered_embedding_bag(b: Importer, *arguments: Any) -> list[Value]:
    """Here a negative padding index means none."""
    return embedding_bag(b, *arguments[:-1], arguments[-1] if arguments[-1] >= 0 else None)


@rule("segment_reduce")
def segment_reduce(b: Importer, x: Value, how: str, *, lengths: Any, offsets: Any, axis: int, **options: Any) -> Any:
    if axis % x.rank:
        return NotImplemented
    if lengths:
        forbid(b, b.elementwise("lt", lengths, 0), "a segment's length is negative")
        offsets = pad_axis(b, running_sum(b, b.cast(lengths, DType.int64), 0), 0, 1, 0)
    count, initial = offsets.shape[0] - 1, options["initial"]
    segments = _bag_of_each(b, offsets, x.shape[0])
    segments = b.where(b.elementwise("lt", segments, 0), count, segments)
    neutral = {"max": -math.inf, "min": math.inf, "prod": 1}.get(how, 0)
    start = b.full(with_dim(x.shape, 0, count + 1), neutral if initial is None else initial, x.dtype)
    result = index_reduce(b, start, 0, segments, x, {"max": "amax", "min": "amin", "mean": "sum"}.get(how, how))
    if how == "mean":
        sizes = along(b, b.cast(tally(b, count + 1, segments), x.dtype), 0, x.rank)
        result = b.div(result, sizes if initial is None else b.clamp(sizes, 1, None))
    return b.slice(result, 0, 0, count)
