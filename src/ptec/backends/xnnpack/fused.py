"""A node together with the conversions of its operands and its result, which is what an integer kernel computes."""

import math
from typing import Any, NamedTuple

import torch

from ptec import ops
from ptec.backends.xnnpack import nodes, schema
from ptec.backends.xnnpack.blob import Blob, Quantization
from ptec.dtypes import DType
from ptec.ir import Node, Op, TensorType, Trait, Value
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


# The operation `plain` with `attrs`, from operands on `grids` to a result on `grid`. XNNPACK can take every one.
# A layer has a `filter` type, and its constants as further operands. If `dynamic`, it quantizes its float input.
FUSED = Op("fused", traits=Trait.QUANTIZED)


def fuse(
    b: Builder, like: Node, operands: list[Operand], grid: Grid | None, op: Op | None = None, **more: Any
) -> Value:
    """The result of `like`, computed from `operands`."""
    type = TensorType(grid.dtype if grid else DType.float32, like.output.shape)
    attrs = {"plain": op or like.op, "attrs": tuple(like.attrs.items()), "grids": tuple(x.grid for x in operands)}
    b.origin = like.origin
    return b.insert(FUSED, [x.value for x in operands], [type], **attrs | more, grid=grid).output


def fuse_layer(b: Builder, layer: Node, x: Operand, filter: Filter, grid: Grid | None, dynamic: bool = False) -> Value:
    constants = [Operand(part) for part in filter[1:] if isinstance(part, Value)]
    shape = layer.inputs[1].shape
    return fuse(b, layer, [x, *constants], grid, filter=filter.datatype, filter_shape=shape, dynamic=dynamic)


def _plain(node: Node, shapes: list[Any]) -> Node:
    """The float node that `node` stands for, on operands of its own."""
    inputs = [Value(TensorType(DType.float32, shape)) for shape in shapes]
    return Node(node["plain"], inputs, [TensorType(DType.float32, node.output.shape)], dict(node["attrs"]))


def _layer(blob: Blob, node: Node) -> nodes.Encoded:
    (x, codes, scales, *bias), source = node.inputs, node["grids"][0]
    kind, channel_axis = "FullyConnected", 0
    fields: dict[str, int] = {}
    if node["plain"] is not ops.LINEAR:
        # XNNPACK's depthwise kernels take no dynamically quantized input, but its grouped ones do.
        kind, fields, codes = nodes.convolution(_plain(node, [x.shape]), codes, depthwise=not node["dynamic"])
        channel_axis = 3 if kind == "DepthwiseConv2d" else 0
    # All of these go into the packed weights.
    use = kind, fields, node["filter"], node["dynamic"], source, node["grid"], scales.weight.data.digest
    shape = node["filter_shape"] if node["plain"] is ops.LINEAR else codes.shape
    quantization = Quantization(node["filter"], scales, channel_axis, shape)
    ids = {"filter": blob.packed(codes, use, quantization), "bias": schema.NO_ID}
    if bias and source:
        products = scales.weight.tensor() * source.scale
        steps = ops.Weight.of(products)
        quantization = Quantization("qcint32", Value(steps.type, weight=steps), 0, bias[0].shape)
        ids["bias"] = blob.packed(bias[0], use, quantization)
    elif bias:
        ids["bias"] = blob.packed(bias[0], use)
    ids["input"] = blob.operand(x, source)
    if node["dynamic"]:
        rounded = blob.dynamic(x, 1 if node["plain"] is ops.LINEAR else 3)
        blob.add("Convert", input=ids["input"], output=rounded)
        ids["input"] = rounded
    return kind, fields | ids


@nodes.encodes(FUSED, any_type=True)
def _fused(blob: Blob, node: Node) -> nodes.Encoded:
    if node["plain"] in LAYERS:
        return _layer(blob, node)
    plain = _plain(node, [x.shape for x in node.inputs])
    for stand_in, x, grid in zip(plain.inputs, node.inputs, node["grids"], strict=True):
        blob.alias(stand_in, blob.operand(x, grid))
    return nodes.encoded(blob, plain)


def is_usable(scales: torch.Tensor | float) -> bool:
    """Whether XNNPACK accepts these as scales."""
    scales = torch.as_tensor(scales).float()
    return bool(((scales >= torch.finfo(torch.float32).smallest_normal) & (scales < math.inf)).all())
