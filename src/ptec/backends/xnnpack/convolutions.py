"""Faster forms of convolutions with constant float weights.

Each multiplies some pixels outside a window by 0, or lets them cancel. So none is used where the graph can make an
infinity or a NaN in the input, or tests the result for one. Each also reorders a sum, so none is used where the
result's last bit decides something.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch.nn import functional

from ptec import ops
from ptec.backends.xnnpack import nodes, winograd
from ptec.ir import Function, Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Conv
from ptec.ops.layers import to_channels_first, to_channels_last
from ptec.ops.movement import last_axis_first
from ptec.passes.needs import Need, Needs
from ptec.passes.rewrite import rewrite_once
from ptec.shapes import ceil_div
from ptec.target import Target
from ptec.target.profile import Profile

_DEPTHWISE_TAPS = (3, 4, 9, 25)  # Of XNNPACK's kernels.
_ADDITION_TAPS = 4  # What joining two pieces costs.
_MOST_PIECES = 64


class _Comb(NamedTuple):
    """Every `step`th tap of a filter along one axis. Taps outside the filter are zeros."""

    first: int
    taps: int
    step: int

    @property
    def last(self) -> int:
        return self.first + (self.taps - 1) * self.step


def _combs(size: int, step: int, pads: tuple[int, int], dilation: int) -> Iterator[_Comb]:
    """One that would have to skip pixels at an edge, which no padding can say, gets a tap of zero there."""
    for first in range(step):
        last = first + (size - 1 - first) // step * step
        first -= step * (first * dilation > pads[0])
        last += step * ((size - 1 - last) * dilation > pads[1])
        yield _Comb(first, (last - first) // step + 1, step)


def _pieces(node: Node[Conv], profile: Profile) -> list[tuple[_Comb, ...]]:
    """The cheapest way to part a depthwise filter that is too large for the kernels. Nothing if it is not."""
    weight, attrs = node.inputs[1], node.attrs
    window, kernels = weight.type.bounds[2:], [n for n in _DEPTHWISE_TAPS if n <= profile.most_depthwise_taps]
    if attrs.groups == 1 or weight.shape[:2] != (attrs.groups, 1) or math.prod(window) <= kernels[-1]:
        return []

    def cost(pieces: list[tuple[_Comb, ...]]) -> float:
        counts = (math.prod(comb.taps for comb in piece) for piece in pieces)
        return sum(min((n for n in kernels if n >= count), default=math.inf) + _ADDITION_TAPS for count in counts)

    # Steps along the first axis come first, since those along the last need more pointers.
    ranges = [range(1, min(size, _MOST_PIECES) + 1) for size in window]
    steps = [own[::-1] for own in itertools.product(*ranges[::-1]) if math.prod(own) <= _MOST_PIECES]
    ways = [list(itertools.product(*map(_combs, window, own, attrs.pads, attrs.dilation))) for own in steps]
    best = min(ways, key=cost)
    return best if cost(best) < math.inf else []


def _piece(b: Builder, node: Node[Conv], combs: tuple[_Comb, ...], *bias: Value) -> Value:
    (x, weight, *_), attrs = node.inputs, node.attrs
    margins = tuple(
        (-comb.first, comb.last + 1 - size) for comb, size in zip(combs, weight.type.bounds[2:], strict=True)
    )

    def picked(taps: torch.Tensor) -> torch.Tensor:
        steps = [slice(None, None, step) for step in (1, 1, *(comb.step for comb in combs))]
        return functional.pad(taps, last_axis_first(margins))[tuple(steps)]

    axes = list(zip(attrs.pads, margins, attrs.dilation, combs, strict=True))
    pads = tuple((before + a * dilation, after + z * dilation) for (before, after), (a, z), dilation, _ in axes)
    dilations = tuple(dilation * comb.step if comb.taps > 1 else 1 for *_, dilation, comb in axes)
    type = weight.type._replace(shape=(*weight.shape[:2], *(comb.taps for comb in combs)))
    return b.apply(ops.CONV, attrs._replace(pads=pads, dilation=dilations), x, b.derive(type, picked, weight), *bias)


def depthwise_in_pieces(b: Builder, node: Node[Conv]) -> Value:
    """XNNPACK would take each channel for a group of its own, and compute 8 to 32 channels to keep one."""
    first, *others = _pieces(node, b.target.profile)
    return reduce(b.add, (_piece(b, node, combs) for combs in others), _piece(b, node, first, *node.inputs[2:]))


def _widened_taps(node: Node[Conv]) -> tuple[int, int]:
    """The zeros that go before and after a row of the filter, so that it covers whole wide pixels."""
    step, taps = node.attrs.stride[-1], node.inputs[1].type.bounds[-1]
    before = -node.attrs.pads[-1][0] % step
    return before, -(before + taps) % step


def _has_narrow_pixels(node: Node[Conv], profile: Profile) -> bool:
    (x, weight, *_), attrs = node.inputs, node.attrs
    if x.rank != 4 or not isinstance(x.shape[3], int) or (attrs.groups, attrs.dilation[1]) != (1, 1):
        return False
    taps, step = weight.type.bounds[3], attrs.stride[1]
    is_narrow = x.type.bounds[1] <= profile.few_channels and 1 < step <= taps and x.shape[3] % step == 0
    if not is_narrow or sum(_widened_taps(node)) > profile.most_zero_taps * taps:
        return False
    # The last window must not stop a whole wide pixel short of the edge.
    covered = node.output.type.bounds[3] - 1 + (taps + sum(_widened_taps(node))) // step
    return bool(covered >= ceil_div(attrs.pads[1][0], step) + x.shape[3] // step)


def on_wide_pixels(b: Builder, node: Node[Conv]) -> Value:
    """The pixels of one stride count as one with more channels: longer inner loops, and far fewer pointers."""
    (x, weight, *bias), attrs, zeros = node.inputs, node.attrs, _widened_taps(node)
    (outputs, inputs, height, taps), step = weight.type.bounds, attrs.stride[1]
    taps, width, before = (taps + sum(zeros)) // step, x.type.bounds[3] // step, ceil_div(attrs.pads[1][0], step)

    def widened(filter: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(functional.pad(filter, zeros), 3, (taps, step)).permute(0, 4, 1, 2, 3).flatten(1, 2)

    weight = b.derive(weight.type._replace(shape=(outputs, step * inputs, height, taps)), widened, weight)
    pads = attrs.pads[0], (before, node.output.type.bounds[3] - 1 + taps - before - width)
    x = b.respell(b.permute(x, to_channels_last(4)), (x.shape[0], x.shape[2], width, step * inputs))
    attrs = attrs._replace(stride=(attrs.stride[0], 1), pads=pads, channels_last=True)
    return b.permute(b.apply(ops.CONV, attrs, x, weight, *bias), to_channels_first(4))


def _form(node: Node[Conv], profile: Profile) -> Callable[[Builder, Node[Conv]], Value] | None:
    if not all(x.is_constant for x in node.inputs[1:]) or nodes.tensor_refusal(node) or nodes.image_refusal(node):
        return None
    if _pieces(node, profile):
        return depthwise_in_pieces
    if _has_narrow_pixels(node, profile):
        return on_wide_pixels
    return winograd.convolve if winograd.pays(node, profile) else None


def speed_up_convolutions(function: Function, target: Target) -> None:
    layers = filter(None, (node.matching(ops.CONV) for node in function.body.walk()))
    forms = {node: form for node in layers if (form := _form(node, target.profile))}

    if not forms:
        return
    needs = Needs(function)

    def is_harmless(node: Node[Conv]) -> bool:
        x = needs.contents[node.inputs[0]]
        if needs[node.output] & (Need.TESTED | Need.EXACT) or not x.is_finite or x.spotted:
            return False
        return forms[node] is not winograd.convolve or winograd.is_harmless(node, function, needs, target.profile)

    harmless = set(filter(is_harmless, forms))  # All are judged first, since `needs` knows only the graph as it is.

    def faster_form(b: Builder, node: Node[Conv], _: Needs) -> Value | None:
        return forms[node](b, node) if node in harmless else None

    rewrite_once(function, target, {ops.CONV: faster_form}, needs)
