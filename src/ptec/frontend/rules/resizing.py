"""Interpolation, one axis at a time. Positions and weights are constants unless a size is dynamic."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ptec import ops, shapes
from ptec.dtypes import FLOATS, DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers import windows
from ptec.ir import Value
from ptec.shapes import Dim

Kernel = Callable[[Importer, Value], Value]

# Eager takes its short cuts for nearest neighbours only in an image whose height and width add up to no more.
_SMALL_IMAGE = 128


class _Axis(NamedTuple):
    position: int  # Among channels-last axes.
    length: Dim
    size: Dim
    scale: float | None

    def step(self, align_corners: bool = False) -> Any:
        """The distance in the input between neighbours in the result."""
        if align_corners:
            return shapes.select(shapes.less(1, self.size), (self.length - 1) / shapes.maximum(self.size - 1, 1), 0.0)
        return 1 / self.scale if self.scale else self.length / self.size

    def grows_by(self, factor: int) -> Any:
        return shapes.equal(self.size, factor * self.length)


def _axes(b: Importer, x: Value, sizes: Sequence[Dim] | None, scales: Sequence[Any]) -> list[_Axis]:
    """`scales` is as the overload has it: one optional list, or one optional number for each axis."""
    if len(scales) == 1 and not isinstance(scales[0], int | float):
        scales = scales[0] or [None] * (x.rank - 2)
    sizes = sizes or [shapes.apply("trunc", n * float(scale)) for n, scale in zip(x.shape[2:], scales, strict=True)]
    axes = []
    for position, (length, size, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True), 1):
        b.guard(shapes.less(0, shapes.minimum(length, size)), "an empty image cannot be resized, nor be the result")
        factor = int(scale) if scale and scale == int(scale) else scale
        is_ratio = factor and length * factor == size
        axes.append(_Axis(position, length, size, None if is_ratio else scale))
    return axes


def _separably(b: Importer, x: Value, axes: list[_Axis], resize: Callable[[Value, _Axis], Value]) -> Value:
    """The last axis is copied in the smallest pieces, so it has its turn while the image is small."""
    shrinks = shapes.upper(axes[0].size) < shapes.upper(axes[0].length)
    x = windows.channels_last(b, x)
    for axis in axes if shrinks else reversed(axes):
        x = resize(x, axis)
    return windows.channels_first(b, x)


def _repeated(b: Importer, x: Value, axes: list[_Axis]) -> Value | None:
    """Enlarging by whole factors as concatenations, which XNNPACK can take."""
    factors = [axis.size // axis.length for axis in axes]
    for axis, factor in zip(axes, factors, strict=True):
        if (
            axis.scale
            or not isinstance(factor, int)
            or factor > b.target.profile.most_pixel_copies
            or axis.grows_by(factor) is not True
        ):
            return None
    x = windows.channels_last(b, x)
    shape = (x.shape[0], *(axis.size for axis in axes), x.shape[-1])
    for axis, factor in reversed(list(zip(axes, factors, strict=True))):
        x = b.concat([x] * factor, axis.position + 1)
    return windows.channels_first(b, b.reshape(x, shape))


def nearest(exact: bool, b: Importer, x: Value, sizes: Any, *scales: Any) -> Value:
    axes = _axes(b, x, sizes, scales)
    is_small = len(axes) == 2 and not exact and shapes.less_equal(sum(axis.size for axis in axes), _SMALL_IMAGE)

    def resize(x: Value, axis: _Axis) -> Value:
        step = axis.step()
        for factor in (1, 2) if axis.scale else ():
            step = shapes.select(shapes.all_of(is_small, axis.grows_by(factor)), 1 / factor, step)
        half = 0.5 if exact else 0.0
        places = b.mul(b.add(b.cast(b.arange(axis.size), DType.float32), half), step)
        return b.take(x, axis.position, b.elementwise("minimum", b.cast(places, DType.int64), axis.length - 1))

    return _repeated(b, x, axes) or _separably(b, x, axes, resize)


def _triangle(b: Importer, offset: Value) -> Value:
    return b.clamp(b.sub(1, b.elementwise("abs", offset)), 0, None)


def _lanczos(b: Importer, offset: Value) -> Value:
    angle = b.mul(b.clamp(b.elementwise("abs", offset), 1e-9, 3), math.pi)
    third = b.div(angle, 3)
    return b.mul(b.div(b.elementwise("sin", angle), angle), b.div(b.elementwise("sin", third), third))


def _table(b: Importer, axis: _Axis, places: Value) -> Value:
    return b.cast(b.elementwise("minimum", b.clamp(places, 0, None), axis.length - 1), DType.int64)


def _counting(b: Importer, x: Value, count: Dim, start: int = 0) -> Value:
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"eager interpolates {x.dtype} in a fixed-point arithmetic of its own; call .float()")
    return b.cast(b.arange(count, start), x.dtype)


def interpolate(kernel: Kernel, radius: int, b: Importer, x: Value, sizes: Any, align: bool, *scales: Any) -> Value:
    axes = _axes(b, x, sizes, scales)
    is_static = all(isinstance(axis.size, int) and (align or not axis.scale) for axis in axes)
    if kernel is _triangle and len(axes) == 2 and is_static and x.dtype is DType.float32:
        size = tuple(axis.size for axis in axes)
        return b.build(ops.RESIZE_BILINEAR, x, size=size, align_corners=align, channels_last=False)

    def resize(x: Value, axis: _Axis) -> Value:
        step = axis.step(align)
        if kernel is _triangle and axis.scale:  # Here eager ignores a scale that leaves the size as it is.
            step = shapes.select(axis.grows_by(1), 1.0, step)
        if step == 1 and axis.grows_by(1) is True:
            return x
        half = 0 if align else 0.5
        centres = b.sub(b.mul(b.add(b.unsqueeze(_counting(b, x, axis.size), 1), half), step), half)
        places = b.add(b.elementwise("floor", centres), _counting(b, x, 2 * radius, 1 - radius))
        return windows.weighted_sum(b, x, axis.position, _table(b, axis, places), kernel(b, b.sub(places, centres)))

    return _separably(b, x, axes, resize)


def antialias(kernel: Kernel, radius: int, b: Importer, x: Value, sizes: Any, align: bool, *scales: Any) -> Value:
    """The kernel widens by the factor that the image shrinks by, and what lies outside the image has no weight."""

    def resize(x: Value, axis: _Axis) -> Value:
        if axis.grows_by(1) is True:
            return x
        step = shapes.select(axis.grows_by(1), 1.0, axis.step(align))
        width = shapes.maximum(step, 1.0)
        centres = b.mul(b.add(b.unsqueeze(_counting(b, x, axis.size), 1), 0.5), step)
        first = b.clamp(b.elementwise("floor", b.add(centres, 0.5 - radius * width)), 0, None)

        def columns(taps: Value) -> tuple[Value, Value]:
            places = b.add(first, b.cast(taps, x.dtype))
            weights = kernel(b, b.div(b.sub(b.add(places, 0.5), centres), width))
            return _table(b, axis, places), b.mul(weights, b.clamp(b.sub(axis.length, places), 0, 1))

        taps = shapes.minimum(shapes.apply("ceil", 2 * radius * width), axis.length)
        return windows.weighted_mean(b, x, axis.position, axis.size, taps, columns)

    return _separably(b, x, _axes(b, x, sizes, scales), resize)


rule(*(f"upsample_nearest{count}d" for count in (1, 2, 3)), exact=True)(partial(nearest, False))
rule(*(f"_upsample_nearest_exact{count}d" for count in (1, 2, 3)), exact=True)(partial(nearest, True))
rule("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(partial(interpolate, _triangle, 1))
rule("upsample_bicubic2d")(partial(interpolate, windows.cubic, 2))
rule("_upsample_bilinear2d_aa")(partial(antialias, _triangle, 1))
rule("_upsample_bicubic2d_aa")(partial(antialias, partial(windows.cubic, a=-0.5), 2))
rule("_upsample_lanczos2d_aa")(partial(antialias, _lanczos, 3))
