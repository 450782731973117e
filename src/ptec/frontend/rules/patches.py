"""Cutting signals and images into patches, putting them together again, and shuffling pixels and channels."""

from collections.abc import Sequence
from typing import Any

from ptec import shapes
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers import windows
from ptec.ir import TensorType, Value
from ptec.ops import with_dim
from ptec.ops.layers import window_count
from ptec.shapes import Dim


@rule("unfold", "unfold_copy", exact=True)
def frames(b: Importer, x: Value, axis: int, size: Dim, step: Dim) -> Value:
    if not x.rank:
        return b.slice(b.with_rank(x, 1), 0, 0, size)
    axis %= x.rank
    count = (x.shape[axis] - size) // step + 1
    windows.guard_fits(b, [count])
    if size != step:
        type = TensorType(x.dtype, (*with_dim(x.shape, axis, count), size))
        return b.call("unfold_copy.out", x, axis, size, step, type=type)
    whole = b.slice(x, axis, 0, count * size)
    return b.move_axis(b.reshape(whole, (*x.shape[:axis], count, size, *x.shape[axis + 1 :])), axis + 1, -1)


@rule("unfold_backward")
def add_frames(b: Importer, x: Value, shape: Sequence[Dim], axis: int, size: Dim, step: int) -> Any:
    if not shape or not isinstance(size, int):
        return NotImplemented
    axis %= len(shape)
    return windows.with_length(b, windows.overlap_add(b, b.move_axis(x, -1, axis + 1), axis, step), axis, shape[axis])


def _geometry(b: Importer, lengths: Sequence[Dim], *options: Sequence[int]) -> list[tuple[Any, ...]]:
    """For rows and for columns: the number of patches, and their size, dilation, padding and stride."""
    axes = zip(lengths, *(windows.per_axis(values, 2) for values in options), strict=True)
    found = [(window_count(n, size, step, (pad, pad), gap), size, gap, pad, step) for n, size, gap, pad, step in axes]
    windows.guard_fits(b, [count for count, *_ in found])
    return found


@rule("im2col", exact=True)
def image_to_patches(b: Importer, x: Value, *options: Sequence[int]) -> Value:
    pixels = windows.channels_last(b, b.with_rank(x, 4))
    rows, columns = _geometry(b, x.shape[-2:], *options)
    for axis, (count, size, dilation, padding, stride) in ((2, columns), (1, rows)):
        padded = windows.pad_axis(b, pixels, axis, padding, padding)
        pixels = b.take(padded, axis, windows.window_table(b, count, stride, size, dilation))
    shape = (*x.shape[:-3], x.shape[-3] * rows[1] * columns[1], rows[0] * columns[0])
    return b.reshape(b.permute(pixels, (0, 5, 2, 4, 1, 3)), shape)


@rule("col2im")
def patches_to_image(b: Importer, x: Value, lengths: Sequence[Dim], *options: Sequence[int]) -> Value:
    rows, columns = _geometry(b, lengths, *options)
    channels = x.shape[-2] // (rows[1] * columns[1])
    shape = (shapes.product(x.shape[:-2]), channels, rows[1], columns[1], rows[0], columns[0])
    pixels = b.permute(b.reshape(x, shape), (0, 4, 2, 5, 3, 1))
    for axis, length, (_, _, dilation, padding, stride) in zip((1, 2), lengths, (rows, columns), strict=True):
        total = windows.with_length(b, windows.overlap_add(b, pixels, axis, stride, dilation), axis, padding + length)
        pixels = b.slice(total, axis, padding, length)
    return b.reshape(windows.channels_first(b, pixels), (*x.shape[:-2], channels, *lengths))


@rule("pixel_shuffle", exact=True)
def pixel_shuffle(b: Importer, x: Value, factor: int) -> Value:
    *outer, channels, height, width = x.shape
    channels //= factor * factor
    blocks = b.reshape(x, (shapes.product(outer), channels, factor, factor, height, width))
    return b.reshape(b.permute(blocks, (0, 1, 4, 2, 5, 3)), (*outer, channels, height * factor, width * factor))


@rule("pixel_unshuffle", exact=True)
def pixel_unshuffle(b: Importer, x: Value, factor: int) -> Value:
    *outer, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = b.reshape(x, (shapes.product(outer), channels, height, factor, width, factor))
    return b.reshape(b.permute(blocks, (0, 1, 3, 5, 2, 4)), (*outer, channels * factor * factor, height, width))


@rule("channel_shuffle", "native_channel_shuffle", exact=True)
def channel_shuffle(b: Importer, x: Value, groups: Dim) -> Value:
    grouped = b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return b.reshape(b.transpose(grouped, 1, 2), x.shape)
