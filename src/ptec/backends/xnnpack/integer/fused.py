"""A node together with the conversions of its operands and its result, which is what an integer kernel computes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ptec import ops
from ptec.backends.xnnpack import nodes, schema
from ptec.backends.xnnpack.blob import Blob, Quantization
from ptec.backends.xnnpack.plain import FUSED, Fused
from ptec.dtypes import DType
from ptec.ir import Attributes, Node, Op, TensorType, Value
from ptec.ops import Builder
from ptec.ops.quantized import Grid

LAYERS = (ops.LINEAR, ops.CONV, ops.CONV_TRANSPOSE)


class Operand(NamedTuple):
    """Codes and their grid, or else floats."""

    value: Value
    grid: Grid | None = None


class Filter(NamedTuple):
    """The constants of a layer, as XNNPACK takes them."""

    datatype: str
    codes: Value
    scales: Value  # One for each output channel, or for each group of each.
    bias: Value | None


def _insert(b: Builder, like: Node, operands: list[Operand], attrs: Fused) -> Value:
    type = TensorType(attrs.grid.dtype if attrs.grid else DType.float32, like.output.shape)
    b.origin = like.origin
    return b.insert(FUSED, [x.value for x in operands], [type], **attrs._asdict()).output


def fuse(
    b: Builder,
    like: Node,
    operands: list[Operand],
    grid: Grid | None,
    op: Op | None = None,
    attrs: Attributes | None = None,
) -> Value:
    """The result of `like`, computed from `operands`, perhaps by another operation or with other attributes."""
    grids = tuple(x.grid for x in operands)
    return _insert(b, like, operands, Fused(op or like.op, attrs or like.attrs, grids, grid))


def fuse_layer(b: Builder, layer: Node, x: Operand, filter: Filter, grid: Grid | None, dynamic: bool = False) -> Value:
    constants = [Operand(part) for part in filter[1:] if isinstance(part, Value)]
    attrs = Fused(layer.op, layer.attrs, (x.grid,), grid, filter.datatype, layer.inputs[1].shape, dynamic)
    return _insert(b, layer, [x, *constants], attrs)


def _in_floats(node: Node[Fused], operands: Sequence[Value]) -> Node:
    """The float node that `node` stands for, on operands of its own."""
    inputs = [Value(TensorType(DType.float32, x.shape)) for x in operands]
    return Node(node.attrs.plain, inputs, [TensorType(DType.float32, node.output.shape)], node.attrs.attrs)


def _layer(blob: Blob, node: Node[Fused]) -> nodes.Encoded:
    (x, codes, scales, *bias), attrs = node.inputs, node.attrs
    [source] = attrs.grids
    kind, channel_axis, shape = "FullyConnected", 0, attrs.filter_shape
    fields: dict[str, int] = {}
    if conv := _in_floats(node, [x]).matching(ops.CONV, ops.CONV_TRANSPOSE):
        # XNNPACK's depthwise kernels take no dynamically quantized input, but its grouped ones do.
        kind, fields, codes = nodes.convolution(conv, codes, depthwise=not attrs.dynamic)
        channel_axis, shape = 3 if kind == "DepthwiseConv2d" else 0, codes.shape
    # All of these go into the packed weights.
    use: tuple[object, ...] = kind, fields, attrs.filter, attrs.dynamic, source, attrs.grid, scales.weight.data.digest
    if attrs.dynamic:  # The weight cache then leaves the bias's name out of its key.
        use += tuple(part.weight.data.digest for part in bias)
    quantization = Quantization(attrs.filter, scales, channel_axis, shape)
    ids = {"filter": blob.packed(codes, use, quantization), "bias": schema.NO_ID}
    if bias and source:
        products = scales.weight.tensor() * source.scale
        steps = ops.Weight.of(products)
        quantization = Quantization("qcint32", Value(steps.type, weight=steps), 0, bias[0].shape)
        ids["bias"] = blob.packed(bias[0], use, quantization)
    elif bias:
        ids["bias"] = blob.packed(bias[0], use)
    ids["input"] = blob.operand(x, source)
    if attrs.dynamic:
        rounded = blob.dynamic(x, 3 if conv else 1)
        blob.add("Convert", input=ids["input"], output=rounded)
        ids["input"] = rounded
    return kind, fields | ids


@nodes.encodes(FUSED, any_type=True)
def _fused(blob: Blob, node: Node[Fused]) -> nodes.Encoded:
    if node.attrs.plain in LAYERS:
        return _layer(blob, node)
    floats = _in_floats(node, node.inputs)
    for stand_in, x, grid in zip(floats.inputs, node.inputs, node.attrs.grids, strict=True):
        blob.alias(stand_in, blob.operand(x, grid))
    return nodes.encoded(blob, floats)


def is_usable(scales: torch.Tensor | float) -> bool:
    """Whether XNNPACK accepts these as scales."""
    scales = torch.as_tensor(scales).float()
    return bool(((scales >= torch.finfo(torch.float32).smallest_normal) & (scales < math.inf)).all())
