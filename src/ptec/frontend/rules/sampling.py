"""Sampling an image or a volume at given points, and the points that an affine map gives."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

from ptec import shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers import windows
from ptec.ir import Value
from ptec.shapes import Dim

# PyTorch's numbers for the ways to interpolate, and for what lies outside the image.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_EXACT_IN_FLOAT32 = 1 << 24


def _inside(b: Importer, place: Value, length: Dim, outside: int, align: bool) -> Value:
    """Where `place` is read. With zeros outside, that may be in a frame that is one element wide."""
    if outside == _REFLECTION:
        edge, period = (0, shapes.maximum(2 * length - 2, 1)) if align else (0.5, 2 * length)
        distance = b.elementwise("abs", b.add(place, edge))
        rest = b.sub(distance, b.mul(b.elementwise("floor", b.div(distance, period)), period))
        place = b.sub(b.elementwise("minimum", rest, b.sub(period, rest)), edge)
    frame = int(outside == _ZEROS)
    return b.elementwise("minimum", b.clamp(place, -frame, None), length - 1 + frame)


def _taps(b: Importer, point: Value, length: Dim, mode: int, outside: int, align: bool) -> list[tuple[Value, Value]]:
    """The positions that are read along one axis, each with its weight."""
    place = b.sub(b.mul(b.add(point, 1), (length - int(align)) / 2), 0 if align else 0.5)
    if mode != _CUBIC:
        place, outside = _inside(b, place, length, outside, align), min(outside, _BORDER)
    if mode == _NEAREST:
        return [(b.elementwise("round", place), b.scalar(1, place.dtype))]
    below = b.elementwise("floor", place)
    share = b.sub(place, below)
    if mode == _LINEAR:
        return [(below, b.sub(1, share)), (_inside(b, b.add(below, 1), length, outside, align), share)]
    offsets = range(-1, 3)
    return [(_inside(b, b.add(below, k), length, outside, align), windows.cubic(b, b.sub(share, k))) for k in offsets]


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")
def grid_sample(b: Importer, x: Value, grid: Value, mode: int, outside: int, align: bool) -> Value:
    """Each corner of each cell is a row in a table of pixels."""
    batch, channels, *lengths = x.shape
    if len(lengths) == 2 and shapes.upper(channels) <= b.target.profile.few_channels:
        with suppress(UnsupportedError):
            type = x.type._replace(shape=(batch, channels, *grid.shape[1:3]))
            return b.call("grid_sampler_2d.out", x, grid, mode, outside, align, type=type)
    frame = int(outside == _ZEROS)
    framed = b.pad(windows.channels_last(b, x), [(frame, frame)] * len(lengths) + [(0, 0)])
    count = shapes.product(framed.shape[:-1])
    pixels = b.reshape(framed, (count, channels))
    counter = DType.float32 if shapes.upper(count) <= _EXACT_IN_FLOAT32 else DType.float64
    points = b.permute(b.reshape(grid, (batch, shapes.product(grid.shape[1:-1]), len(lengths))), (2, 0, 1))
    axes = [
        _taps(b, b.select(points, 0, len(lengths) - 1 - axis), length, mode, outside, align)
        for axis, length in enumerate(lengths)
    ]

    def term(corner: Sequence[tuple[Value, Value]]) -> Value:
        row = b.unsqueeze(b.cast(b.arange(batch), counter), 1)
        for (place, _), length in zip(corner, framed.shape[1:-1], strict=True):
            row = b.add(b.add(b.mul(row, length), frame), b.cast(place, counter))
        # A point that is NaN must still name a row.
        index = b.aten("clamp", b.cast(row, DType.int64), 0, count - 1)
        share = reduce(b.mul, [weight for _, weight in corner])
        return b.mul(b.take(pixels, 0, index), b.unsqueeze(share, -1))

    total = reduce(b.add, map(term, itertools.product(*axes)))
    return windows.channels_first(b, b.reshape(total, (batch, *grid.shape[1:-1], channels)))


@rule("affine_grid_generator")
def affine_grid(b: Importer, theta: Value, sizes: Sequence[Dim], align: bool) -> Value:
    count = len(sizes) - 2
    columns = [b.reshape(column, (sizes[0], *[1] * count, count)) for column in b.split(theta, 2, count + 1)]
    grid = columns.pop()
    for axis, (length, column) in enumerate(zip(sizes[2:], reversed(columns), strict=True), 1):
        steps = b.sub(b.mul(b.cast(b.arange(length), theta.dtype), 2), length - 1)
        line = b.div(steps, shapes.maximum(length - int(align), 1))
        grid = b.add(grid, b.mul(windows.along(b, line, axis, grid), column))
    return grid
