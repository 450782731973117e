"""The runtime's quantized kernels. They convert between codes and floats, and the layers compute in float."""

import dataclasses
from typing import Any

from ptec import ops
from ptec.backends import decoding as arithmetic
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.ir import Function, Node, TensorType, Value
from ptec.ops import Builder
from ptec.ops.attributes import Along
from ptec.ops.quantized import DECODE, DEQUANTIZE, QUANTIZE, Grid, OnGrid, Stored, stored
from ptec.passes import Rules, rewrite
from ptec.shapes import product
from ptec.target import Target

_LOOKUPS, _RULES = Rules(), Rules()


def _call(b: Builder, name: str, *arguments: Any, type: TensorType) -> Value | None:
    """None if the target has no such kernel, or it cannot take these types."""
    kernel = b.target.kernel(f"quantized_decomposed::{name}")
    try:
        # Without its functional form it is not run at compile time, which would store a weight as floats.
        return b.kernel(dataclasses.replace(kernel, functional=None), arguments, [type])[0] if kernel else None
    except UnsupportedError:
        return None


@_RULES.on(QUANTIZE)
def quantize(b: Builder, node: Node[OnGrid]) -> Value:
    [x], grid = node.inputs, node.attrs.grid
    codes = _call(b, "quantize_per_tensor.out", x, *grid[:2], *grid.codes, grid.dtype, type=node.output.type)
    if codes:
        return codes
    steps = b.elementwise("round", b.mul(x, 1 / grid.scale))
    return b.cast(b.clamp(b.add(steps, grid.zero), *grid.codes), grid.dtype)


@_RULES.on(DEQUANTIZE)
def dequantize(b: Builder, node: Node[OnGrid]) -> Value:
    [x], grid = node.inputs, node.attrs.grid
    floats = _call(b, "dequantize_per_tensor.out", x, *grid[:2], *grid.codes, grid.dtype, None, type=node.output.type)
    return floats or b.mul(b.sub(b.cast(x, DType.float32), grid.zero), grid.scale)


def _rows(b: Builder, weight: Stored, index: Value | None = None) -> Value | None:
    """Only the embedding kernels know groups and packed codes, so they decode the weights of layers too."""
    shape, counts = weight.codes.shape, weight.scales.shape
    if len(shape) < 2 or counts[0] not in (1, shape[0]) or (len(shape) > 2 and product(counts[1:]) != 1):
        return None
    width, groups = product(shape[1:]), product(counts[1:])
    codes = weight.packed(b, low_first=False) if weight.is_packed else b.respell(weight.codes, (shape[0], width))
    # The kernels abort on a bad index, or do not look. So they are given rows that are already picked.
    codes, *parameters = arithmetic.rows_of(b, [codes, *weight.parts[1:]], index)
    rows = codes.shape[0]
    scales, *zeros = (
        b.expand(b.respell(b.cast(part, DType.float32), (part.shape[0], groups)), (rows, groups)) for part in parameters
    )
    type, zero = TensorType(DType.float32, (rows, width)), zeros[0] if zeros else None
    if weight.is_packed:
        floats = _call(
            b, "embedding_4bit.out", codes, scales, zero, -8, 7, b.cast(b.arange(rows), DType.int32), type=type
        )
    elif groups > 1 or zero:
        floats = _call(b, "embedding_byte.out", codes, scales, zero, -128, 127, b.arange(rows), type=type)
    else:
        limits = Grid(1.0, 0, codes.dtype).codes
        arguments = codes, b.respell(scales, [rows]), None, 0, *limits, codes.dtype, None
        floats = _call(b, "dequantize_per_channel.out", *arguments, type=type)
    return floats and b.respell(floats, (rows, *shape[1:]))


@_LOOKUPS.on(ops.TAKE)
def look_up(b: Builder, node: Node[Along]) -> Value | None:
    table = arithmetic.looked_up(node)
    return table and _rows(b, table, node.inputs[1])


@_RULES.on(DECODE)
def decode(b: Builder, node: Node) -> Value | None:
    weight = stored(node.output)
    return weight and _rows(b, weight)


def lower(function: Function, target: Target) -> None:
    if arithmetic.is_quantized(function):
        rewrite(function, target, _LOOKUPS + arithmetic.LOOKUPS)
        rewrite(function, target, _RULES + arithmetic.RULES)
