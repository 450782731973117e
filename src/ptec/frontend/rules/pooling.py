"""Pooling in one to three dimensions: by fixed and by adaptive windows, with indices, and its inverse."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

from ptec import ops, shapes
from ptec.dtypes import FLOATS, DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers import windows
from ptec.ir import Op, TensorType, Value
from ptec.ops.layers import window_count
from ptec.shapes import Dim


class _Window(NamedTuple):
    size: int
    stride: int
    pads: tuple[int, int] = (0, 0)
    dilation: int = 1

    def number(self, length: Dim) -> Dim:
        return window_count(length, *self)

    def rounded_up(self, length: Dim) -> "_Window":
        """With padding for a last window that hangs over the end, unless that would start in the padding."""
        before, span = self.pads[0], (self.size - 1) * self.dilation + 1
        widest = self._replace(pads=(before, before + min(self.stride, span - before) - 1))
        needed = (widest.number(length) - 1) * self.stride + span - before - length
        return self._replace(pads=(before, max(before, needed))) if isinstance(needed, int) else widest

    def unpadded(self) -> "_Window":
        return self._replace(pads=(0, 0))


_SINGLE = _Window(1, 1)


def _windows(b: Importer, x: Value, count: int, *options: Sequence[int], ceil: bool) -> list[_Window]:
    if shapes.symbols_in(map(tuple, options)):
        raise UnsupportedError("its window is known only at run time; use adaptive pooling")
    size, stride, padding, dilation = options
    axes = zip(*(windows.per_axis(values, count) for values in (size, stride or size, padding, dilation)), strict=True)
    found = [_Window(size, stride, (pad, pad), dilation) for size, stride, pad, dilation in axes]
    lengths = x.shape[-count:]
    found = [w.rounded_up(length) if ceil else w for w, length in zip(found, lengths, strict=True)]
    windows.guard_fits(b, list(map(_Window.number, found, lengths)))
    return found


def _pool(b: Importer, op: Op, x: Value, axes: Sequence[_Window]) -> Value:
    """Windows are separable, so a volume is pooled within its planes and then across them."""

    def in_plane(x: Value, rows: _Window, columns: _Window) -> Value:
        if rows == columns == _SINGLE:
            return x
        attrs = dict(zip(("window", "stride", "pads", "dilation"), zip(rows, columns, strict=True), strict=True))
        return b.build(op, x, channels_last=False, **attrs)

    def layer(x: Value) -> Value:
        if len(axes) == 1:
            return b.squeeze(in_plane(b.unsqueeze(x, 2), _SINGLE, axes[0]), 2)
        if len(axes) == 2:
            return in_plane(x, *axes)
        planes = windows.on_planes(b, windows.channels_last(b, x), lambda x: in_plane(x, *axes[1:]))
        batch, depth, height, width, channels = planes.shape
        columns = windows.channels_first(b, b.reshape(planes, (batch, depth, height * width, channels)))
        pooled = in_plane(columns, axes[0], _SINGLE)
        return b.reshape(pooled, (*pooled.shape[:3], height, width))

    return windows.batched(b, x, len(axes) + 2, layer)


def _within(b: Importer, table: Value, first: Any, last: Any) -> Value:
    return b.elementwise("minimum", b.elementwise("maximum", table, first), last)


def _fixed_table(b: Importer, window: _Window, length: Dim) -> Value:
    """The positions in each window. One in the padding is replaced by the nearest of the others."""
    table = b.sub(
        windows.window_table(b, window.number(length), window.stride, window.size, window.dilation), window.pads[0]
    )
    first, spare = (b.elementwise("remainder", x, window.dilation) for x in (table, b.sub(length - 1, table)))
    return _within(b, _within(b, table, first, b.sub(length - 1, spare)), 0, length - 1)


def _largest(b: Importer, x: Value, tables: Sequence[Value]) -> Value:
    for axis, table in enumerate(tables, x.rank - len(tables)):
        x = b.reduce(ops.AMAX, b.take(x, axis, table), [axis + 1], keep=False)
    return x


def _where_largest(b: Importer, x: Value, tables: Sequence[Value]) -> Value:
    """Going from the last axis to the first finds the first of equal elements, as eager does."""
    plane = x.shape[-len(tables) :]
    places = b.expand(b.reshape(b.arange(shapes.product(plane)), plane), x.shape)
    for axis, table in reversed(list(enumerate(tables, x.rank - len(tables)))):
        best, choice = b.aten("max.dim", b.take(x, axis, table), axis + 1, True)
        places = b.squeeze(b.aten("gather", b.take(places, axis, table), axis + 1, choice), axis + 1)
        x = b.squeeze(best, axis + 1)
    return places


def max_pool(count: int, b: Importer, x: Value, *options: Any) -> Value:
    axes = _windows(b, x, count, *options[:4], ceil=options[4])
    if x.dtype not in FLOATS:
        return _largest(b, x, list(map(partial(_fixed_table, b), axes, x.shape[-count:])))
    if any(w.dilation > 1 for w in axes):  # Neither backend pads every dilated window as eager does.
        x, axes = b.pad(x, [w.pads for w in axes], -math.inf), [w.unpadded() for w in axes]
    return _pool(b, ops.MAX_POOL, x, axes)


def max_pool_with_indices(count: int, b: Importer, x: Value, *options: Any) -> tuple[Value, Value]:
    """The indices are found apart from the values, and so cost nothing where they are not used."""
    values, axes = max_pool(count, b, x, *options), _windows(b, x, count, *options[:4], ceil=options[4])
    if count == 2:
        size, stride, pads, dilation = zip(*axes, strict=True)
        arguments = [x, size, stride, [before for before, _ in pads], dilation, options[4]]
        with suppress(UnsupportedError):
            types = [values.type, TensorType(DType.int64, values.shape)]
            return values, b.kernel("aten::max_pool2d_with_indices.out", arguments, types)[1]
    return values, _where_largest(b, x, list(map(partial(_fixed_table, b), axes, x.shape[-count:])))


def _counted(b: Importer, window: _Window, length: Dim, count_padding: bool, dtype: DType) -> Value:
    """How many elements of each window lie within the input, or within that and its padding."""
    margin = window.pads[0] * count_padding
    starts = b.cast(b.sub(b.mul(b.arange(window.number(length)), window.stride), window.pads[0]), dtype)
    ends = b.elementwise("minimum", b.add(starts, window.size), length + margin)
    return b.sub(ends, b.clamp(starts, -margin, None))


def _average(b: Importer, x: Value, axes: Sequence[_Window]) -> Value:
    """Over whole windows. A volume is divided only once, since a mean of means is rounded twice."""
    if len(axes) < 3:
        return _pool(b, ops.AVG_POOL, x, axes)
    return b.div(_pool(b, ops.SUM_POOL, x, axes), math.prod(w.size for w in axes))


def avg_pool(count: int, b: Importer, x: Value, size: Any, stride: Any, padding: Any, *options: Any) -> Any:
    ceil, count_padding, divisor = *options[:2], options[2] if count > 1 else None
    axes = _windows(b, x, count, size, stride, padding, [1], ceil=ceil)
    if x.dtype not in FLOATS:
        return NotImplemented
    if count < 3 and not count_padding and not divisor and all(w.pads[0] == w.pads[1] for w in axes):
        return _pool(b, ops.AVG_POOL, x, axes)
    padded, whole = b.pad(x, [w.pads for w in axes]), [w.unpadded() for w in axes]
    if not divisor and all(w.pads[1] <= w.pads[0] * count_padding for w in axes):
        return _average(b, padded, whole)
    counts = (
        windows.along(b, _counted(b, window, x.shape[axis], count_padding, x.dtype), axis, x)
        for axis, window in enumerate(axes, -count)
    )
    return b.div(_pool(b, ops.SUM_POOL, padded, whole), divisor or reduce(b.mul, counts))


def _widest(length: Dim, count: Dim) -> Dim:
    """No adaptive window is longer."""
    if isinstance(length, int) and isinstance(count, int):
        return max(((at + 1) * length - 1) // count - at * length // count + 1 for at in range(count))
    widest: Dim = length // count + 2
    return widest


def _adaptive_table(b: Importer, length: Dim, count: Dim, dtype: DType, taps: Value) -> tuple[Value, Value]:
    """The positions in each window, where a short one repeats its last, and 1 for each that is not a repeat."""
    steps = b.unsqueeze(b.mul(b.arange(count), length), 1)
    first, last = (b.elementwise("floor_divide", x, count) for x in (steps, b.add(steps, length - 1)))
    table = b.add(first, taps)
    return b.elementwise("minimum", table, last), b.cast(b.elementwise("le", table, last), dtype)


def _even_windows(x: Value, sizes: Sequence[Dim]) -> list[_Window] | None:
    """Fixed windows that do the work of adaptive ones, if there are any."""
    ratios = [(length // size, length % size) for length, size in zip(x.shape[-len(sizes) :], sizes, strict=True)]
    if x.dtype in FLOATS and all(isinstance(ratio, int) and rest == 0 for ratio, rest in ratios):
        return [_Window(ratio, ratio) for ratio, _ in ratios]
    return None


def _adaptive_tables(b: Importer, x: Value, sizes: Sequence[Dim]) -> list[Value]:
    axes = zip(x.shape[-len(sizes) :], sizes, strict=True)
    return [_adaptive_table(b, length, size, x.dtype, b.arange(_widest(length, size)))[0] for length, size in axes]


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(b: Importer, x: Value, sizes: Sequence[Dim]) -> Value:
    if 0 in sizes:
        return b.full((*x.shape[: -len(sizes)], *sizes), 0, x.dtype)
    x = b.reduce(ops.MEAN, x, [axis for axis, size in enumerate(sizes, -len(sizes)) if size == 1])
    if set(sizes) == {1}:  # Eager then takes any number of leading axes.
        return x
    if axes := _even_windows(x, sizes):
        return _average(b, x, axes)

    def layer(x: Value) -> Value:
        x = windows.channels_last(b, x)
        for axis, size in enumerate(sizes, 1):
            if not shapes.same(size, x.shape[axis]):
                columns = partial(_adaptive_table, b, x.shape[axis], size, x.dtype)
                x = windows.weighted_mean(b, x, axis, size, _widest(x.shape[axis], size), columns)
        return windows.channels_first(b, x)

    return windows.batched(b, x, len(sizes) + 2, layer)


@rule("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(b: Importer, x: Value, sizes: Sequence[Dim]) -> tuple[Value, Value]:
    if 0 in sizes:
        nothing = b.full((*x.shape[: -len(sizes)], *sizes), 0, x.dtype)
        return nothing, nothing
    tables = _adaptive_tables(b, x, sizes)
    if axes := _even_windows(x, sizes):
        values = _pool(b, ops.MAX_POOL, x, axes)
    elif set(sizes) == {1}:
        values = b.reduce(ops.AMAX, x, range(-len(sizes), 0))
    else:
        values = _largest(b, x, tables)
    return values, _where_largest(b, x, tables)


@rule("max_unpool2d", "max_unpool3d", exact=True)
def max_unpool(b: Importer, x: Value, indices: Value, sizes: Sequence[Dim], *_: Any) -> Value:
    outer = x.shape[: -len(sizes)]
    x, indices = (b.reshape(part, (*outer, shapes.product(x.shape[len(outer) :]))) for part in (x, indices))
    zeros = b.full((*outer, shapes.product(sizes)), 0, x.dtype)
    return b.reshape(b.aten("scatter.src", zeros, len(outer), indices, x), (*outer, *sizes))


for _count in (1, 2, 3):
    rule(f"max_pool{_count}d")(partial(max_pool, _count))
    rule(f"max_pool{_count}d_with_indices")(partial(max_pool_with_indices, _count))
    rule(f"avg_pool{_count}d")(partial(avg_pool, _count))
