"""Rewriting float32 operations into those that XNNPACK has."""

import math
from collections.abc import Callable
from functools import wraps

import torch

from ptec import ops
from ptec.backends.expansions import silu, spelled_out_layer_norm
from ptec.backends.xnnpack import nodes, schema
from ptec.backends.xnnpack.exactness import NARROW_ROW, has_epsilon, is_power_of_two
from ptec.ir import Node, Op, Value
from ptec.ir.graph import Attrs
from ptec.ops import Builder
from ptec.ops.attributes import Along, Conv, Gelu, Image, LayerNorm, Pool, Reduce
from ptec.ops.elementwise import BY_NAME
from ptec.ops.layers import to_channels_first, to_channels_last
from ptec.passes import Rules
from ptec.passes.selective import can_be_exact
from ptec.shapes import lower, product

RULES = Rules()


def _rule(*roots: Op[Attrs]) -> Callable[[Callable[[Builder, Node[Attrs]], Value | None]], None]:
    """Registers a rule for the nodes whose tensors XNNPACK takes."""

    def register(rule: Callable[[Builder, Node[Attrs]], Value | None]) -> None:
        RULES.on(*roots)(wraps(rule)(lambda b, node: None if nodes.tensor_refusal(node) else rule(b, node)))

    return register


@_rule(*ops.IMAGE_LAYERS)
def channels_last(b: Builder, node: Node[Image]) -> Value | None:
    """The transposes on either side cancel those of the neighbouring layers."""
    if node.attrs.channels_last or nodes.image_refusal(node):
        return None
    x, *parameters = node.inputs
    x, attrs = b.permute(x, to_channels_last(x.rank)), node.attrs._replace(channels_last=True)
    if (conv := node.matching(ops.CONV)) and _is_pointwise(conv):
        result = b.linear(x, b.reshape(parameters[0], parameters[0].shape[:2]), *parameters[1:])
    elif isinstance(attrs, Conv) and x.rank == 3:
        weight = b.unsqueeze(parameters[0], 2)
        result = b.squeeze(b.apply(node.op, _one_pixel_high(attrs), b.unsqueeze(x, 1), weight, *parameters[1:]), 1)
    else:
        result = b.apply(node.op, attrs, x, *parameters)
    return b.permute(result, to_channels_first(x.rank))


def _one_pixel_high(conv: Conv) -> Conv:
    extra = (0, *conv.extra) if conv.extra else ()
    return conv._replace(stride=(1, *conv.stride), pads=((0, 0), *conv.pads), dilation=(1, *conv.dilation), extra=extra)


def _is_pointwise(conv: Node[Conv]) -> bool:
    is_plain = conv.attrs.groups == 1 and not any(map(sum, conv.attrs.pads))
    return is_plain and {*conv.inputs[1].shape[2:], *conv.attrs.stride} == {1}


@_rule(ops.CONV)
def convolve_by_product(b: Builder, node: Node[Conv]) -> Value | None:
    """XNNPACK convolves with constant weights only, but multiplies by any matrix, far faster than the kernel runs."""
    (x, weight, *bias), groups = node.inputs, node.attrs.groups
    if node.attrs.channels_last or not nodes.image_refusal(node):
        return None
    window, counts = weight.shape[2:], node.output.shape[2:]
    patches = (x.shape[0], groups, product(weight.shape[1:]), product(counts))
    if x.type._replace(shape=patches).max_bytes > b.target.profile.most_patch_bytes:
        return None
    x = b.pad(x, node.attrs.pads)
    for axis in reversed(range(len(window))):
        offsets = b.unsqueeze(b.mul(b.arange(window[axis]), node.attrs.dilation[axis]), 1)
        x = b.take(x, 2 + axis, b.add(offsets, b.mul(b.arange(counts[axis]), node.attrs.stride[axis])))
    columns = b.reshape(x if len(window) == 1 else b.transpose(x, 3, 4), patches)
    rows = b.reshape(weight, (1, groups, weight.shape[0] // groups, patches[2]))
    result = b.reshape(b.matmul(rows, columns), node.output.shape)
    return b.add(result, b.reshape(bias[0], (weight.shape[0], *[1] * len(window)))) if bias else result


@_rule(ops.LAYER_NORM)
def narrow_layer_norm(b: Builder, node: Node[LayerNorm]) -> Value | None:
    """The runtime's own kernel is faster on wide rows only."""
    width = node.output.shape[-1]
    return spelled_out_layer_norm(b, node) if isinstance(width, int) and width <= NARROW_ROW else None


_rule(ops.SILU)(silu)


@_rule(ops.GELU)
def tanh_gelu(b: Builder, node: Node[Gelu]) -> Value | None:
    """(1 + tanh(y)) / 2 is sigmoid(2 * y)."""
    if node.attrs.approximate == "none":
        return None
    [x], scale = node.inputs, 2 * math.sqrt(2 / math.pi)
    return b.mul(x, b.elementwise("sigmoid", b.mul(b.add(b.mul(b.mul(x, x), 0.044715 * scale), scale), x)))


@_rule(BY_NAME["reciprocal"])
def reciprocal(b: Builder, node: Node) -> Value:
    return b.div(1, node.inputs[0])


@_rule(BY_NAME["rsqrt"])
def inverse_root_of_zero(b: Builder, node: Node) -> Value | None:
    """XNNPACK's own gives NaN for 0, so it is kept for normalizations, which add an epsilon first."""
    [x] = node.inputs
    return None if has_epsilon(x) else b.div(1, b.elementwise("sqrt", x))


@_rule(ops.SOFTMAX)
def softmax_on_last_axis(b: Builder, node: Node[Along]) -> Value | None:
    [x], axis = node.inputs, node.attrs.axis
    return None if axis == x.rank - 1 else b.transpose(b.softmax(b.transpose(x, axis, -1), -1), axis, -1)


@_rule(ops.CONCAT)
def concat_by_fives(b: Builder, node: Node[Along]) -> Value | None:
    parts, most = node.inputs, schema.MAX_CONCAT
    if len(parts) <= most:
        return None
    return b.concat(
        [b.concat(parts[at : at + most], node.attrs.axis) for at in range(0, len(parts), most)], node.attrs.axis
    )


@_rule(ops.SUM_POOL)
def add_by_convolution(b: Builder, node: Node[Pool]) -> Value | None:
    [x], channels = node.inputs, node.output.shape[1]
    if not isinstance(channels, int):
        return None
    ones = b.constant(torch.ones(channels, 1, *node.attrs.window, dtype=torch.float32))
    return b.apply(ops.CONV, node.attrs.as_depthwise(channels), x, ones)


@_rule(ops.MEAN, ops.SUM)
def reduce_by_pooling(b: Builder, node: Node[Reduce]) -> Value | None:
    """XNNPACK reduces only by averaging the two axes before the last, or by a product with a constant.

    An average is inexact unless its count is a power of two. So any other sum goes to the kernel, along one axis,
    where that is fast.
    """
    [x], first, last = node.inputs, node.attrs.axes[0], node.attrs.axes[-1]
    if any(axis not in node.attrs.axes and x.shape[axis] != 1 for axis in range(first, last)):
        return None
    outer, count, inner = x.shape[:first], product(x.shape[first : last + 1]), product(x.shape[last + 1 :])
    if lower(count) < 1 or (node.op is ops.MEAN and nodes.is_pooled(node)) or first + 3 > schema.MAX_RANK:
        return None
    if inner == 1 and isinstance(count, int) and count <= b.target.profile.widest_dot:
        weights = b.constant(torch.full((1, count), 1 / count if node.op is ops.MEAN else 1.0, dtype=torch.float32))
        return b.respell(b.linear(b.respell(x, (*outer, count)), weights), node.output.shape)
    if node.op is ops.SUM and not is_power_of_two(count) and can_be_exact(b.target, node, "sum.IntList_out"):
        if first == last:
            return None
        return b.respell(b.reduce(ops.SUM, b.respell(x, (*outer, count, inner)), [-2]), node.output.shape)
    mean = b.reduce(ops.MEAN, b.respell(x, (*outer, 1, count, inner)), [-2])
    return b.respell(mean if node.op is ops.MEAN else b.mul(mean, count), node.output.shape)
