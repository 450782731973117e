"""torchvision's `roi_align`, as loops over the boxes and over the samples of a bin. All bins are read at once."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, cast

from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.custom import has_out_variant
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers import windows
from ptec.frontend.rules.helpers.terms import Term
from ptec.ir import Value
from ptec.shapes import Dim, Scalar

_MOST_SAMPLES = 2**31 - 1  # Eager counts them in an int.


class _Bins(NamedTuple):
    """A box along one axis of the image."""

    starts: Term
    size: Term
    samples: Dim


class _Taps(NamedTuple):
    """Along one axis, the two pixels around a sample of each bin."""

    pixels: Term
    weights: Term
    is_inside: Term


def _bins(b: Importer, start: Term, end: Term, count: Dim, sampling_ratio: int, aligned: bool) -> _Bins:
    extent = end - start if aligned else (end - start).clamp(1, None)
    size = extent / count
    starts = start + Term(b, b.arange(count)).to(size.value.dtype) * size
    if sampling_ratio > 0:
        return _Bins(starts, size, sampling_ratio)
    samples = (size > 0).choose(-(-size).floor(), 0).to(DType.int64)
    return _Bins(starts, size, cast(Dim, b.item(samples.value, 0, _MOST_SAMPLES)))


def _taps(b: Importer, bins: _Bins, sample: Dim, length: Dim, shape: Sequence[Dim]) -> _Taps:
    """The results broadcast as `shape` does, which has an axis for the two pixels and then one for the bins."""
    dtype = bins.size.value.dtype
    middle = Term(b, b.scalar(sample, dtype)) + 0.5
    place = bins.starts + middle * bins.size / bins.samples
    is_inside = (place >= -1) & (place <= length)
    place = is_inside.choose(place, 0).clamp(0, None).minimum(length - 1)
    below = place.floor()
    share = place - below

    def pair(first: Term, second: Term) -> Term:
        return Term(b, b.reshape(b.stack([first.value, second.value], 0), shape))

    pixels = pair(below, (below + 1).minimum(length - 1)).to(DType.int64)
    return _Taps(pixels, pair(1 - share, share), pair(is_inside, is_inside))


def _interpolated(b: Importer, table: Value, first_row: Term, width: Dim, down: _Taps, across: _Taps) -> Value:
    """One sample of each bin. Outside the image, eager gives the first pixel a weight of zero."""
    is_inside = down.is_inside & across.is_inside
    rows = first_row + is_inside.choose(down.pixels * width + across.pixels, 0)
    weights = is_inside.choose(down.weights * across.weights, 0)
    bin_count = rows.value.shape[2] * rows.value.shape[3]
    corners = b.take(table, 0, b.reshape(rows.value, (4, bin_count)))
    terms = b.mul(corners, b.reshape(weights.value, (4, bin_count, 1)))
    return reduce(b.add, b.split(terms, 0, 4))


@rule("torchvision::roi_align.default")
def roi_align(
    b: Importer, x: Value, boxes: Value, scale: Scalar, rows: Dim, columns: Dim, sampling_ratio: int, aligned: bool
) -> Any:
    if has_out_variant(b.operator):
        return NotImplemented
    batch, channels, height, width = x.shape
    count = boxes.shape[0]
    boxes = b.conform(boxes, (count, 5))
    table = b.reshape(windows.channels_last(b, x), (batch * height * width, channels))
    first_rows = b.mul(b.cast(b.select(boxes, 1, 0), DType.int64), height * width)
    edges = b.sub(b.mul(b.slice(boxes, 1, 1, 4), scale), 0.5 if aligned else 0)
    pooled_shape = (rows * columns, channels)

    def pool(box: Dim, results: Value) -> list[Value]:
        first_row = Term(b, b.slice(first_rows, 0, box, 1))
        left, top, right, bottom = (Term(b, edge) for edge in b.split(b.select(edges, 0, box), 0, 4))
        vertical = _bins(b, top, bottom, rows, sampling_ratio, aligned)
        horizontal = _bins(b, left, right, columns, sampling_ratio, aligned)

        def add_line(line: Dim, total: Value) -> Sequence[Value]:
            down = _taps(b, vertical, line, height, (2, 1, rows, 1))

            def add_sample(sample: Dim, total: Value) -> list[Value]:
                across = _taps(b, horizontal, sample, width, (1, 2, 1, columns))
                return [b.add(total, _interpolated(b, table, first_row, width, down, across))]

            return b.loop(horizontal.samples, [total], add_sample)

        [total] = b.loop(vertical.samples, [b.full((1, *pooled_shape), 0, x.dtype)], add_line)
        samples = Term(b, b.scalar(vertical.samples, x.dtype)) * horizontal.samples
        return [b.write_slice(results, b.div(total, samples.clamp(1, None).value), 0, box)]

    [pooled] = b.loop(count, [b.empty((count, *pooled_shape), x.dtype)], pool)
    return windows.channels_first(b, b.reshape(pooled, (count, rows, columns, channels)))
