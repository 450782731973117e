"""torchvision's deformable convolution: each window is sampled into a row, and the rows meet the weights."""

from functools import reduce
from itertools import product
from typing import Any, NamedTuple

from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.custom import has_out_variant
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers import windows
from ptec.frontend.rules.helpers.axes import along
from ptec.frontend.rules.helpers.terms import Term
from ptec.ir import Value
from ptec.shapes import Dim

# Zeros before and after the image. A point outside is moved to the first of the two after it.
_FRAME = (1, 2)


class _Axis(NamedTuple):
    length: Dim
    steps: Dim
    window: Dim
    stride: int
    padding: int
    dilation: int


def _undeformed(b: Importer, axes: list[_Axis], which: int) -> Value:
    """Along one axis, where an ordinary convolution reads: [results, window, 1]."""
    axis, (down, across) = axes[which], axes
    reach = axis.dilation * (axis.window - 1) + 1
    b.guard_same(axis.steps, (axis.length + 2 * axis.padding - reach) // axis.stride + 1)
    starts = b.sub(b.mul(b.arange(axis.steps), axis.stride), axis.padding)
    within = b.mul(b.arange(axis.window), axis.dilation)
    places = b.add(along(b, starts, which, 4), along(b, within, which + 2, 4))
    places = b.expand(places, (down.steps, across.steps, down.window, across.window))
    return b.reshape(places, (down.steps * across.steps, down.window * across.window, 1))


def _neighbours(b: Importer, place: Term, length: Dim) -> tuple[Term, list[Term]]:
    """The pixel before each point, counted in the frame, and the weights of that one and the next."""
    place = ((place <= -1) | (place >= length)).choose(length, place)
    below = place.floor()
    share = place - below
    # A point that is NaN must still name a pixel.
    pixel = b.aten("clamp", below.to(DType.int64).value, -1, length)
    return Term(b, pixel) + _FRAME[0], [1 - share, share]


def _sampled(b: Importer, x: Value, places: list[Term], mask: Value | None) -> Value:
    """The channels of each group at its `places`, which are [batch, results, window, groups] as `mask` is."""
    batch, channels, height, width = x.shape
    groups = places[0].value.shape[-1]
    images = b.reshape(x, (batch * groups, channels // groups, height, width))
    framed = b.pad(windows.channels_last(b, images), [_FRAME, _FRAME, (0, 0)])
    image_count, framed_height, framed_width, depth = framed.shape
    table = b.reshape(framed, (image_count * framed_height * framed_width, depth))
    top, vertical = _neighbours(b, places[0], height)
    left, horizontal = _neighbours(b, places[1], width)
    if mask:
        vertical = [weight * Term(b, mask) for weight in vertical]
    image = Term(b, b.reshape(b.arange(image_count), (batch, 1, 1, groups)))
    first = (image * framed_height + top) * framed_width + left

    def corner(down: int, across: int) -> Value:
        rows = first + (down * framed_width + across)
        weights = vertical[down] * horizontal[across]
        return b.mul(b.take(table, 0, rows.value), b.unsqueeze(weights.value, -1))

    return reduce(b.add, (corner(*steps) for steps in product(range(2), repeat=2)))


def _weighted(b: Importer, samples: Value, weight: Value, groups: int) -> Value:
    """From [rows, window, channels] to [rows, filters]."""
    rows, window, _ = samples.shape
    filters, depth = weight.shape[:2]
    by_group = b.permute(b.reshape(samples, (rows, window, groups, depth)), (2, 0, 1, 3))
    matrices = b.reshape(windows.channels_last(b, weight), (groups, filters // groups, window * depth))
    products = b.matmul(b.reshape(by_group, (groups, rows, window * depth)), matrices, transpose_b=True)
    return b.reshape(b.transpose(products, 0, 1), (rows, filters))


@rule("torchvision::deform_conv2d.default")
def deform_conv2d(b: Importer, x: Value, weight: Value, offset: Value, mask: Value, bias: Value, *options: Any) -> Any:
    if has_out_variant(b.operator):
        return NotImplemented
    *geometry, groups, offset_groups, uses_mask = options
    batch, channels = x.shape[:2]
    # The strides, paddings and dilations come in pairs.
    axes = [_Axis(x.shape[at + 2], offset.shape[at + 2], weight.shape[at + 2], *geometry[at::2]) for at in range(2)]
    results, window = axes[0].steps * axes[1].steps, axes[0].window * axes[1].window
    shifts = b.permute(b.reshape(offset, (batch, offset_groups, window, 2, results)), (3, 0, 4, 2, 1))
    places = [Term(b, b.add(b.cast(_undeformed(b, axes, at), x.dtype), b.select(shifts, 0, at))) for at in range(2)]
    gains = b.transpose(b.reshape(mask, (batch, offset_groups, window, results)), 1, 3) if uses_mask else None
    samples = b.reshape(_sampled(b, x, places, gains), (batch * results, window, channels))
    filtered = b.add(_weighted(b, samples, weight, groups), bias)
    return windows.channels_first(b, b.reshape(filtered, (batch, *offset.shape[2:], weight.shape[0])))
