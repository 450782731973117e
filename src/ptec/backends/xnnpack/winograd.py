"""Winograd's F(4, 3) along the last axis of a convolution: half the multiplications, for twice the weights.

Six small depthwise filters evaluate each run of six pixels at the points 0, 1, -1, 2, -2 and infinity. Six convolutions
along the other axis follow, and sums of their results give four pixels. Transforming both axes would save more
multiplications, but loses them again in moving data, and rounds worse.

It assumes that the sums are rounded anyway, since they come out a little less exact, and that the input is
finite, since terms from up to three pixels away must cancel. They leave a rounding error behind, so no pixel may dwarf
its neighbours, and nothing may magnify what is left where eager has exactly 0.
"""

import math

import torch

from ptec import ops
from ptec.dtypes import DType
from ptec.ir import Function, Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Conv
from ptec.ops.elementwise import BY_NAME
from ptec.ops.layers import to_channels_first, to_channels_last
from ptec.passes.needs import Need, Needs
from ptec.shapes import ceil_div
from ptec.target.profile import Profile

_TILE = 4
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_FILTER = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_IN_EVERY_PIXEL = 1  # The point whose result is added to all four pixels, and so takes the bias.
_MAGNIFIERS = (ops.LAYER_NORM, *(BY_NAME[name] for name in ("reciprocal", "sqrt", "rsqrt", "log", "pow")))
_LAYERS = (ops.CONV, ops.CONV_TRANSPOSE, ops.LINEAR)


def pays(node: Node[Conv], profile: Profile) -> bool:
    (x, weight, *_), attrs = node.inputs, node.attrs
    if (weight.shape[-1], attrs.stride[-1], attrs.dilation[-1], attrs.groups) != (3, 1, 1, 1):
        return False
    # A weight that is shared, or was stored narrower, would grow by more than twice.
    if not isinstance(x.shape[-1], int) or weight.only_user is not node or weight.weight.stored_as != {DType.float32}:
        return False
    outputs, inputs, *window = weight.type.bounds
    *rows, width = node.output.type.bounds[2:]
    depth = inputs * outputs * math.prod(window) // (inputs + outputs)
    return depth >= profile.least_winograd_depth and math.prod(rows) * (width // _TILE) >= profile.least_winograd_tiles


def _is_biased(node: Node) -> bool:
    """Whether it is a layer that makes something other than 0 of an input of zeros."""
    return node.op in _LAYERS and any(x.is_constant and x.weight.tensor().any() for x in node.inputs[2:])


def _magnifies(node: Node, x: Value) -> bool:
    return node.op in _MAGNIFIERS or (node.op is ops.DIV and node.inputs[1] is x)


def _zeros_matter(layer: Node, function: Function, needs: Needs) -> bool:
    """Whether a norm or a decision can tell a blank region of its result from one of rounding errors."""
    owners = {region.end: node for node in function.body.walk() for region in node.regions}
    pending, seen = [layer], {layer}
    while pending:
        node = pending.pop()
        if _is_biased(node):
            continue
        carried = [x for region in node.regions for x in region.parameters]
        for x in (*node.outputs, *carried):
            if Need.EXACT in needs[x] or any(_magnifies(user, x) for user in x.users):
                return True
            users = [owners.get(user, user) for user in x.users]
            pending += [user for user in users if user not in seen]
            seen.update(users)
    return False


def is_harmless(node: Node[Conv], function: Function, needs: Needs, profile: Profile) -> bool:
    x = needs.contents[node.inputs[0]]
    if not needs.contents.is_learned_layer(node) or x.steep or not (x.learned or profile.winograd_on_inputs):
        return False
    if not node.inputs[1].weight.tensor().isfinite().all():  # Its taps must cancel too.
        return False
    return _is_biased(node) or not _zeros_matter(node, function, needs)


def _evaluated(b: Builder, node: Node[Conv], factors: tuple[int, ...], tiles: int) -> Value:
    """The input at one point. The filter leaves out its zeros, as far as the padding allows."""
    x, attrs = node.inputs[0], node.attrs
    before, (channels, *_, width) = attrs.pads[-1][0], x.type.bounds[1:]
    used = [at for at, factor in enumerate(factors) if factor]
    first = min(used[0], before)
    step = math.gcd(*(at - first for at in used))
    taps = torch.tensor(factors[first : used[-1] + 1 : step], dtype=torch.float32)
    pads = before - first, max(0, (tiles - 1) * _TILE + used[-1] + 1 - before - width)
    ones = (1,) * (x.rank - 3)
    depthwise = Conv((*ones, _TILE), (*[(0, 0)] * len(ones), pads), (*ones, step), channels, False)
    return b.apply(ops.CONV, depthwise, x, b.constant(taps.repeat(channels, *[1] * (x.rank - 1))))


def _product(b: Builder, node: Node[Conv], point: int, tiles: int) -> Value:
    """With its channels last."""
    (_, weight, *bias), factors = node.inputs, torch.tensor(_FILTER[point], dtype=torch.float64)
    type = weight.type._replace(shape=(*weight.shape[:-1], 1))
    narrow = b.derive(type, lambda taps: (taps.double() @ factors).float().unsqueeze(-1), weight)
    attrs = node.attrs._replace(pads=(*node.attrs.pads[:-1], (0, 0)))
    x = _evaluated(b, node, _INPUT[point], tiles)
    result = b.apply(ops.CONV, attrs, x, narrow, *(bias if point == _IN_EVERY_PIXEL else ()))
    return b.permute(result, to_channels_last(result.rank))


def convolve(b: Builder, node: Node[Conv]) -> Value:
    batch, channels, *rows, width = node.output.shape
    tiles = ceil_div(width, _TILE)
    zero, one, minus_one, two, minus_two, infinity = (_product(b, node, point, tiles) for point in range(len(_INPUT)))
    even, odd = b.add(one, minus_one), b.sub(one, minus_one)
    far_even, far_odd = b.add(two, minus_two), b.sub(two, minus_two)
    pixels = [
        b.add(b.add(zero, even), far_even),
        b.add(b.mul(far_odd, 2), odd),
        b.add(b.mul(far_even, 4), even),
        b.add(b.add(b.mul(far_odd, 8), odd), infinity),
    ]
    joined = b.respell(b.concat(pixels, -1), (batch, *rows, tiles * _TILE, channels))
    return b.permute(b.slice(joined, -2, 0, width), to_channels_first(joined.rank))
