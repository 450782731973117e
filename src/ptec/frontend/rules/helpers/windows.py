"""What the rules for images and signals share: layouts, and windows that slide along one axis."""

from collections.abc import Callable, Sequence
from functools import reduce

from ptec import ops, shapes
from ptec.ir import Value
from ptec.ops import Builder
from ptec.ops.layers import to_channels_first, to_channels_last
from ptec.shapes import Dim, Scalar


def per_axis(values: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(values) * count if len(values) == 1 else tuple(values)


def channels_last(b: Builder, x: Value) -> Value:
    """The layout in which pixels are copied whole. Beside a delegated layer, the transposes cancel."""
    return b.permute(x, to_channels_last(x.rank))


def channels_first(b: Builder, x: Value) -> Value:
    return b.permute(x, to_channels_first(x.rank))


def batched(b: Builder, x: Value, rank: int, layer: Callable[[Value], Value]) -> Value:
    """Applies a layer to an input that may lack its batch axis."""
    result = layer(b.with_rank(x, rank))
    return result if x.rank == rank else b.squeeze(result, 0)


def on_planes(b: Builder, volume: Value, layer: Callable[[Value], Value]) -> Value:
    """Applies a 2-D layer at each depth of [batch, depth, height, width, channels]."""
    planes = b.reshape(volume, (volume.shape[0] * volume.shape[1], *volume.shape[2:]))
    result = channels_last(b, layer(channels_first(b, planes)))
    return b.reshape(result, (*volume.shape[:2], *result.shape[1:]))


def guard_fits(b: Builder, counts: Sequence[Dim]) -> None:
    for count in counts:
        b.guard(shapes.less(0, count), "the input is smaller than the layer's window")


def along(b: Builder, table: Value, axis: int, x: Value) -> Value:
    """`table`, shaped so that its last axis broadcasts along `axis` of `x`."""
    return b.reshape(table, (*table.shape, *[1] * (x.rank - 1 - axis % x.rank)))


def pad_axis(b: Builder, x: Value, axis: int, before: Dim, after: Dim, fill: Scalar = 0) -> Value:
    return b.pad(x, [(before, after), *[(0, 0)] * (x.rank - 1 - axis % x.rank)], fill)


def with_length(b: Builder, x: Value, axis: int, length: Dim) -> Value:
    """`x` cut short, or followed by zeros."""
    kept = shapes.minimum(x.shape[axis], length)
    padded = pad_axis(b, b.slice(x, axis, 0, kept), axis, 0, shapes.maximum(length - x.shape[axis], 0))
    return b.respell(padded, ops.with_dim(x.shape, axis % x.rank, length))


def window_table(b: Builder, count: Dim, stride: Dim, size: Dim, dilation: Dim = 1) -> Value:
    """[count, size]: the position of each element of each window."""
    return b.add(b.unsqueeze(b.mul(b.arange(count), stride), 1), b.mul(b.arange(size), dilation))


def weighted_sum(b: Builder, x: Value, axis: int, table: Value, weights: Value) -> Value:
    """Each element along `axis` is the sum of those that a row of `table` picks, times that row of `weights`."""
    taps = table.shape[1]
    if isinstance(taps, int) and taps <= b.target.profile.most_unrolled_taps:
        picked = [(b.select(table, 1, tap), b.select(weights, 1, tap)) for tap in range(taps)]
        return reduce(b.add, [b.mul(b.take(x, axis, index), along(b, weight, axis, x)) for index, weight in picked])
    return b.reduce(ops.SUM, b.mul(b.take(x, axis, table), along(b, weights, axis, x)), [axis + 1], keep=False)


def weighted_mean(
    b: Builder, x: Value, axis: int, count: Dim, taps: Dim, columns: Callable[[Value], tuple[Value, Value]]
) -> Value:
    """`count` means of `taps` elements each. `columns` gives the table and the weights for a vector of taps."""
    if isinstance(count, int) or isinstance(taps, int):
        table, weights = columns(b.arange(taps))
        counts = b.reduce(ops.SUM, weights, [1], keep=False)
        return b.div(weighted_sum(b, x, axis, table, weights), along(b, counts, axis, x))

    # Many means have few taps each, but a whole table would be planned for the most of both.
    def add_tap(tap: Dim, total: Value, weight: Value) -> list[Value]:
        table, weights = columns(b.arange(1, tap))
        return [b.add(total, weighted_sum(b, x, axis, table, weights)), b.add(weight, b.squeeze(weights, 1))]

    zeros = [b.full(shape, 0, x.dtype) for shape in (ops.with_dim(x.shape, axis, count), [count])]
    total, weight = b.loop(taps, zeros, add_tap)
    return b.div(total, along(b, weight, axis, x))


def overlap_add(b: Builder, x: Value, axis: int, stride: int, dilation: int = 1) -> Value:
    """Adds up windows that start `stride` apart. `axis` counts them, and the next, which is static, runs along each."""
    outer, (count, size), inner = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    before, width = shapes.product(outer), shapes.product(inner)
    span = (size - 1) * dilation + 1
    spread = b.pad(b.reshape(x, (before, count, size, 1, width)), [(0, dilation - 1), (0, 0)])
    # Cut into pieces of one stride, the windows overlap only by whole pieces.
    pieces = shapes.ceil_div(span, stride)
    rows = with_length(b, b.reshape(spread, (before, count, size * dilation, width)), 2, pieces * stride)
    shifted = [pad_axis(b, piece, 1, at, pieces - 1 - at) for at, piece in enumerate(b.split(rows, 2, pieces))]
    total = b.reshape(reduce(b.add, shifted), (*outer, (count + pieces - 1) * stride, *inner))
    return b.slice(total, axis, 0, (count - 1) * stride + span)


def cubic(b: Builder, offset: Value, a: float = -0.75) -> Value:
    """Keys' interpolation kernel. Each of its two pieces is 0 where the other begins, so no choice is needed."""
    distance = b.elementwise("abs", offset)
    near, far = b.clamp(distance, None, 1), b.clamp(distance, 1, 2)
    inner = b.add(b.mul(b.sub(b.mul(near, a + 2), a + 3), b.mul(near, near)), 1)
    rest = b.sub(far, 2)
    return b.add(inner, b.mul(b.mul(b.sub(far, 1), a), b.mul(rest, rest)))
