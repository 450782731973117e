"""Flips, rolls, diagonals, triangles, repeats, and views of raw storage."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch

from ptec import ops, shapes
from ptec.dtypes import INTEGERS, DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.axes import along, flat, positions, with_axis
from ptec.frontend.rules.indexing import result_size
from ptec.frontend.symbolic import holds_from_two
from ptec.ir import TensorType, Value
from ptec.ops import Builder, inverse, with_dim
from ptec.ops.unavailable import UNAVAILABLE
from ptec.shapes import Dim


@rule("flip", "prims::rev", exact=True)
def flip(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.rank and 0 not in x.shape else ():
        if x.shape[axis] != 1:
            x = b.take(x, axis, b.sub(x.shape[axis] - 1, b.arange(x.shape[axis])))
    return x


@rule("roll", exact=True)
def roll(b: Importer, x: Value, distances: Sequence[Dim], axes: Sequence[int]) -> Value:
    if 0 in x.shape or not x.rank:
        return x
    if not axes:
        return b.reshape(roll(b, flat(b, x), distances, [0]), x.shape)
    for distance, axis in zip(distances, axes, strict=True):
        size = x.shape[axis]
        moved = distance % shapes.maximum(size, 1)
        parts = [b.slice(x, axis, size - moved, moved), b.slice(x, axis, 0, size - moved)]
        x = b.respell(b.concat(parts, axis), x.shape)
    return x


def _planes_last(x: Value, first: int, second: int) -> list[int]:
    pair = [first % x.rank, second % x.rank]
    return [axis for axis in range(x.rank) if axis not in pair] + pair


def _diagonal_places(b: Importer, rows: Dim, columns: Dim, offset: int) -> Value:
    """In a matrix that is laid out as one row."""
    down, right = max(-offset, 0), max(offset, 0)
    length = shapes.maximum(shapes.minimum(rows - down, columns - right), 0)
    return b.add(b.mul(b.arange(length), columns + 1), down * columns + right)


@rule("diagonal", "diagonal_copy", exact=True)
def diagonal(b: Importer, x: Value, offset: int = 0, first: int = -2, second: int = -1) -> Value:
    planes = b.permute(x, _planes_last(x, first, second))
    *batch, rows, columns = planes.shape
    return b.take(b.reshape(planes, (*batch, rows * columns)), -1, _diagonal_places(b, rows, columns, offset))


@rule("diagonal_scatter", exact=True)
def diagonal_scatter(b: Importer, x: Value, update: Value, offset: int, first: int, second: int) -> Value:
    order = _planes_last(x, first, second)
    planes = b.permute(x, order)
    *batch, rows, columns = planes.shape
    places = _diagonal_places(b, rows, columns, offset)
    written = b.put(b.reshape(planes, (*batch, rows * columns)), -1, places, b.cast(update, x.dtype))
    return b.permute(b.reshape(written, planes.shape), inverse(order))


@rule("fill_diagonal_", exact=True)
def fill_diagonal(b: Importer, x: Value, value: Any, wrap: bool) -> Value:
    rows, *others = (positions(b, x, axis) for axis in range(x.rank))
    if wrap and x.rank == 2:
        rows = b.elementwise("remainder", rows, x.shape[1] + 1)
    is_diagonal = reduce(partial(b.elementwise, ops.AND), (b.elementwise("eq", rows, other) for other in others))
    return b.where(is_diagonal, value, x)


def triangle(b: Builder, x: Value, offset: Dim, upper: bool) -> Value:
    kept = b.elementwise("ge" if upper else "le", positions(b, x, -1), b.add(positions(b, x, -2), offset))
    return b.where(kept, x, 0)


rule("triu", exact=True)(partial(triangle, upper=True))
rule("tril", exact=True)(partial(triangle, upper=False))


@rule("repeat_interleave.self_int", exact=True)
def repeat_each(b: Importer, x: Value, count: Dim, axis: int | None, **_: Any) -> Value:
    x, axis = with_axis(b, x, axis)
    single = b.unsqueeze(x, axis + 1)
    copies = b.expand(single, with_dim(single.shape, axis + 1, count))
    return b.reshape(copies, with_dim(x.shape, axis, x.shape[axis] * count))


@rule("repeat_interleave.Tensor", exact=True)
def repeated_positions(b: Importer, counts: Value, axis: int = 0, **_: Any) -> Value:
    total = result_size(b, b.reduce(ops.SUM, b.cast(counts, DType.int64), [0]), axis, "output_size")
    return b.call("repeat_interleave.Tensor_out", counts, total, type=TensorType(counts.dtype, (total,)))


@rule("repeat_interleave.self_Tensor", exact=True)
def repeat_by_counts(b: Importer, x: Value, counts: Value, axis: int | None, **_: Any) -> Value:
    x, axis = with_axis(b, x, axis)
    return b.take(x, axis, repeated_positions(b, b.expand(counts, [x.shape[axis]]), axis))


def _unavailable(b: Importer, operator: str, reason: str) -> Value:
    """Refuses for good: the kernel and the decomposition that would be tried next are wrong too."""
    return b.build(UNAVAILABLE, type=b.result_types[0], operator=operator, reason=reason)


def _storage_order(b: Importer, x: Value) -> tuple[list[int], Dim] | None:
    """The order in which eager stores the axes of the call's first operand, and where. None if it leaves gaps."""
    operand = b.recorded.node.args[0] if b.recorded.node else None
    if not isinstance(operand, torch.fx.Node) or not isinstance(fake := operand.meta.get("val"), torch.Tensor):
        return None
    strides = [b.recorded.symbols.convert(stride) for stride in fake.stride()]
    order = [axis for axis in range(x.rank) if x.shape[axis] == 1]
    while len(order) < x.rank:
        inner = shapes.product(x.shape[axis] for axis in order)
        fitting = [a for a in range(x.rank) if a not in order and holds_from_two(shapes.equal(strides[a], inner))]
        if not fitting:
            return None
        order.insert(0, fitting[0])
    return order, b.recorded.symbols.convert(fake.storage_offset())


def _strided_places(b: Importer, count: Dim, sizes: Sequence[Dim], strides: Sequence[Dim], start: Dim) -> Value:
    last = start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    is_inside = shapes.all_of(shapes.less_equal(0, start), shapes.less(last, count))
    b.guard(shapes.any_of(is_inside, shapes.equal(shapes.product(sizes), 0)), "as_strided reaches outside its tensor")
    places = b.scalar(start, DType.int64)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        places = b.add(places, along(b, b.mul(b.arange(size), stride), axis, len(sizes)))
    return places


_GAPS = "it addresses the storage of a tensor that does not fill it; call contiguous() first"


@rule("as_strided", "as_strided_copy", exact=True)
def as_strided(b: Importer, x: Value, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None) -> Value:
    if not (stored := _storage_order(b, x)):
        return _unavailable(b, "aten.as_strided", _GAPS)
    places = _strided_places(b, x.numel, sizes, strides, 0 if offset is None else offset - stored[1])
    return b.take(flat(b, b.permute(x, stored[0])), 0, places)


@rule("as_strided_scatter", exact=True)
def as_strided_scatter(b: Importer, x: Value, update: Value, sizes: Any, strides: Any, offset: Dim | None) -> Value:
    if not (stored := _storage_order(b, x)):
        return _unavailable(b, "aten.as_strided_scatter", _GAPS)
    places = _strided_places(b, x.numel, sizes, strides, 0 if offset is None else offset - stored[1])
    storage = b.permute(x, stored[0])
    written = b.put(flat(b, storage), 0, flat(b, places), flat(b, b.cast(update, x.dtype)))
    return b.permute(b.reshape(written, storage.shape), inverse(stored[0]))


@rule("view.dtype", "view_copy.dtype", "prims::view_of_dtype", exact=True, costly=True)
def reinterpret(b: Importer, x: Value, dtype: DType) -> Value:
    """Between integers, whose bytes are little-endian."""
    if x.dtype is dtype or (
        x.dtype in {DType.bool, *INTEGERS} and dtype in INTEGERS and x.dtype.itemsize == dtype.itemsize
    ):
        return b.cast(x, dtype)
    if x.dtype not in INTEGERS or dtype not in INTEGERS:
        return _unavailable(b, "aten.view.dtype", f"the runtime cannot read the bits of {x.dtype} as {dtype}")
    narrow, wide = sorted((x.dtype.itemsize, dtype.itemsize))
    parts, shape = wide // narrow, b.result_types[0].shape
    x = b.cast(x, DType.int64)
    shifts = b.mul(b.arange(parts), 8 * narrow)
    if dtype.itemsize == narrow:
        return b.reshape(b.elementwise("bitwise_right_shift", b.unsqueeze(x, -1), shifts), shape)
    unsigned = b.elementwise(ops.AND, b.reshape(x, (*shape, parts)), (1 << 8 * narrow) - 1)
    return b.reduce(ops.SUM, b.elementwise("bitwise_left_shift", unsigned, shifts), [-1], keep=False)
