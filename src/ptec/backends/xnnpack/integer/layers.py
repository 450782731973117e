"""Linear layers and convolutions with quantized weights, on XNNPACK's integer kernels."""

import warnings

import torch

from ptec import ops
from ptec.backends.xnnpack import nodes
from ptec.backends.xnnpack.integer.fused import LAYERS, Filter, Operand, fuse_layer, is_usable
from ptec.dtypes import DType
from ptec.errors import PtecWarning
from ptec.ir import Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Permute
from ptec.ops.quantized import DECODE, ROUND, Grid, Stored, split_into_blocks, stored
from ptec.passes import Rules
from ptec.shapes import upper

RULES = Rules()  # For the layers whose result is float.
_BLOCK = 32  # XNNPACK's groups are multiples of this.
_MOST_RESCALING = 256
_LARGEST_BIAS = 1 << 30  # The products are added to it, in 32 bits.


def _channel_scales(layer: Node, weight: Stored) -> torch.Tensor | None:
    transposed = layer.matching(ops.CONV_TRANSPOSE)
    axis = 1 if transposed else 0
    channels = weight.codes.type.bounds[axis]
    if weight.scales.numel != weight.scales.shape[axis] or weight.scales.numel not in (1, channels):
        return None
    scales: torch.Tensor = weight.scales.weight.tensor().float().flatten().expand(channels)
    return scales.repeat(transposed.attrs.groups if transposed else 1)


def _filter(b: Builder, layer: Node, dynamic: bool) -> Filter | None:
    """With its bias still in float."""
    weight, bias = stored(layer.inputs[1]), layer.inputs[2] if len(layer.inputs) > 2 else None
    if not weight or weight.zeros or weight.codes.dtype is not DType.int8 or nodes.refusal(layer):
        return None
    if bias and not bias.is_constant:
        return None
    codes = weight.packed(b, low_first=True) if weight.is_packed else weight.codes
    if (scales := _channel_scales(layer, weight)) is not None:
        datatype = "qcint4" if weight.is_packed else "qcint8"
        return Filter(datatype, codes, b.constant(scales), bias) if is_usable(scales) else None
    if not (dynamic and weight.is_packed and weight.scales.shape[0] == weight.codes.shape[0]):
        return None
    groups = b.cast(weight.scales, DType.bfloat16)
    fits = weight.codes.type.bounds[1] // groups.type.bounds[1] % _BLOCK == 0
    return Filter("qbint4", codes, groups, bias) if fits and is_usable(groups.weight.tensor()) else None


def _ones(b: Builder, shape: tuple[int, ...], scale: float) -> Value:
    scales = torch.full((1,) * len(shape), scale, dtype=torch.float32)
    return b.build(DECODE, b.constant(torch.ones(shape, dtype=torch.int8)), b.constant(scales), bits=8)


def _as_layer(b: Builder, node: Node) -> Node | None:
    """An average is a layer whose codes are all 1. XNNPACK has no integer kernel of its own for these two."""
    x = node.inputs[0]
    if (pool := node.matching(ops.AVG_POOL)) and not nodes.refusal(node) and not any(map(sum, pool.attrs.pads)):
        channels, (height, width) = x.type.bounds[3], pool.attrs.window
        ones = _ones(b, (channels, 1, height, width), 1 / (height * width))
        return b.apply(ops.CONV, pool.attrs.as_depthwise(channels), x, ones).node
    if node.op is ops.LINEAR and (weight := node.inputs[1]).is_constant and weight.shape[0] == 1:
        least, most = map(float, weight.weight.tensor().aminmax())
        return b.linear(x, _ones(b, weight.type.bounds, most), *node.inputs[2:]).node if least == most else None
    return node if node.op in LAYERS else None


def static_layer(b: Builder, node: Node, x: Operand, grid: Grid) -> Value | None:
    """The codes of the node's result on `grid`, from those of its input."""
    assert x.grid
    layer = _as_layer(b, node)
    if not layer or {x.grid.dtype, grid.dtype} != {DType.int8} or not (filter := _filter(b, layer, dynamic=False)):
        return None
    steps = filter.scales.weight.tensor() * x.grid.scale
    if not is_usable(steps) or not is_usable(steps / grid.scale) or steps.max() / grid.scale >= _MOST_RESCALING:
        return None
    if filter.bias:
        bias = (filter.bias.weight.tensor().double() / steps).round()
        if not (bias.abs() < _LARGEST_BIAS).all():
            return None
        filter = filter._replace(bias=b.constant(bias.int()))
    return fuse_layer(b, layer, x, filter, grid)


def _before_rounding(b: Builder, x: Value, by_rows: bool) -> Value | None:
    """What `x` would be without its dynamic quantization, if XNNPACK's own is at least as fine.

    That has a grid for each row of a linear layer's input, and for each image of a convolution's.
    """
    if rounding := x.made_by(ROUND):
        scheme = rounding.attrs.scheme
        return rounding.inputs[0] if scheme.hi - scheme.lo in (254, 255) and (by_rows or rounding.attrs.whole) else None
    move: Node | None = x.made_by(ops.RESHAPE, ops.PERMUTE)
    if not move:
        return None
    if isinstance(move.attrs, Permute):
        keeps_rows = move.attrs.order[-1] == x.rank - 1
    else:
        keeps_rows = move.inputs[0].shape[-1:] == x.shape[-1:]
    source = _before_rounding(b, move.inputs[0], by_rows and keeps_rows)
    return source and b.copy(move, source)


@RULES.on(ops.LINEAR)
def vector_as_row(b: Builder, node: Node) -> Value | None:
    """On Arm, XNNPACK counts the rows to quantize along the axis before the last."""
    x, weight, *bias = node.inputs
    return b.squeeze(b.linear(b.unsqueeze(x, 0), weight, *bias), 0) if x.rank == 1 and stored(weight) else None


@RULES.on(ops.LINEAR)
def add_varying_bias_afterwards(b: Builder, node: Node) -> Value | None:
    x, weight, *bias = node.inputs
    return b.add(b.linear(x, weight), bias[0]) if bias and stored(weight) and not bias[0].is_constant else None


@RULES.on(*LAYERS)
def dynamic_layer(b: Builder, node: Node) -> Value | None:
    x = _before_rounding(b, node.inputs[0], by_rows=node.op is ops.LINEAR)
    filter = x and _filter(b, node, dynamic=True)
    return fuse_layer(b, node, Operand(x), filter, None, dynamic=True) if x and filter else None


@RULES.on(ops.LINEAR)
def weight_only_layer(b: Builder, node: Node) -> Value | None:
    """The bias is added afterwards, since this kernel would multiply it by the scales."""
    if not (filter := _filter(b, node, dynamic=False)):
        if stored(node.inputs[1]):
            _warn("linear layer", "decoded at every call, which is slow")
        return None
    product = fuse_layer(b, node, Operand(node.inputs[0]), filter._replace(bias=None), None)
    return b.add(product, filter.bias) if filter.bias else product


@RULES.on(ops.CONV, ops.CONV_TRANSPOSE)
def float_convolution(b: Builder, node: Node) -> Value | None:
    """XNNPACK convolves only with constants, and the portable kernel is some seventy times slower."""
    x, decoded, *bias = node.inputs
    if not (weight := stored(decoded)) or nodes.refusal(node):
        return None
    split, spread = (list(map(upper, shape)) for shape in split_into_blocks(weight.codes.shape, weight.scales.shape))

    def decode(codes: torch.Tensor, scales: torch.Tensor, *zeros: torch.Tensor) -> torch.Tensor:
        blocks = codes.float().reshape(split) - (zeros[0].reshape(spread) if zeros else 0)
        return (blocks * scales.reshape(spread)).reshape(codes.shape)

    _warn("convolution", "stored as float32")
    return b.copy(node, x, b.derive(decoded.type, decode, *weight.parts), *bias)


def _warn(layer: str, outcome: str) -> None:
    warnings.warn(
        f"XNNPACK has no integer kernel for a quantized {layer} of this model, so its weights are {outcome}. "
        "Use 8-bit activations, with symmetric weights that have a scale for each output channel, "
        "or, in linear layers, 4 bits and a scale for each group of 32.",
        PtecWarning,
        stacklevel=2,
    )
