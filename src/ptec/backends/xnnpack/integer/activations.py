"""Keeping activations as 8-bit codes from one quantized operation to the next.

Conversions to float move later, and conversions to codes move earlier, until they meet or surround one operation.
What is left of a function of one element between two grids, XNNPACK itself turns into a table of 256 codes.
"""

import torch

from ptec import ops
from ptec.backends import decoding as arithmetic
from ptec.backends.xnnpack import nodes
from ptec.backends.xnnpack.integer import layers
from ptec.backends.xnnpack.integer.fused import Operand, fuse, is_usable
from ptec.backends.xnnpack.plain import grid_of
from ptec.dtypes import DType
from ptec.ir import Function, Node, Op, Value
from ptec.ops import Builder
from ptec.ops.attributes import Clamp, Pad
from ptec.ops.quantized import DEQUANTIZE, QUANTIZE, Grid, OnGrid, stored
from ptec.passes import Rules, merge_duplicates, remove_dead, rewrite
from ptec.target import Target

_INTEGER, _CONVERSIONS = Rules(), Rules()
# These give the same result before rounding as after it. So does padding with zeros.
_SELECTIONS: tuple[Op, ...] = (ops.RESHAPE, ops.PERMUTE, ops.SLICE, ops.MAX_POOL, ops.PAD, ops.CONCAT)


def _is_native(grid: Grid, x: Value) -> bool:
    is_valid = grid.dtype in (DType.int8, DType.uint8) and grid.codes[0] <= grid.zero <= grid.codes[1]
    return is_valid and is_usable(grid.scale) and not nodes.shape_refusal(x)


def _codes(x: Value) -> Operand | None:
    """The codes that `x` was converted from."""
    if node := x.made_by(DEQUANTIZE):
        codes, grid = node.inputs[0], node.attrs.grid
    elif (weight := stored(x)) and weight.scales.numel == 1:
        zero = weight.zeros.weight.scalar if weight.zeros else 0
        codes, grid = weight.codes, Grid(weight.scales.weight.scalar, int(zero), weight.codes.dtype)
        if zero != grid.zero:
            return None
    else:
        return None
    # To XNNPACK a tensor has one grid, so it cannot be read on another than it was written on.
    is_as_written = not codes.node or grid_of(codes.node) in (None, grid)
    return Operand(codes, grid) if is_as_written and _is_native(grid, codes) else None


def _selected(b: Builder, node: Node, operands: list[Value], grid: Grid) -> Value | None:
    if isinstance(node.attrs, Pad) and node.attrs.value != 0:
        return None
    if not nodes.refusal(node):
        return fuse(b, node, [Operand(x, grid) for x in operands], grid)
    return b.respell(operands[0], node.output.shape) if node.op is ops.RESHAPE else None  # Free, outside the delegate.


@_INTEGER.on(*_SELECTIONS)
def select_codes(b: Builder, node: Node) -> Value | None:
    sources = [codes for x in node.inputs if (codes := _codes(x))]
    if len(sources) < len(node.inputs) or len({x.grid for x in sources}) > 1 or not (grid := sources[0].grid):
        return None
    selected = _selected(b, node, [x.value for x in sources], grid)
    return selected and b.build(DEQUANTIZE, selected, grid=grid)


def _clamped(b: Builder, clamp: Node[Clamp], grid: Grid) -> Value | None:
    least, most = map(grid.number, grid.codes)
    lo = least if clamp.attrs.lo is None else max(clamp.attrs.lo, least)
    hi = most if clamp.attrs.hi is None else min(clamp.attrs.hi, most)
    if not hi - lo > grid.scale:
        return None
    codes = b.build(QUANTIZE, *clamp.inputs, grid=grid)
    if (lo, hi) == (least, most):
        return codes
    return fuse(b, clamp, [Operand(codes, grid)], grid, attrs=Clamp(lo, hi))


def _can_rescale(node: Node, scales: list[float], result: float) -> bool:
    """The fixed-point multipliers of XNNPACK's kernels have these ranges."""
    if node.op is ops.MUL:
        return 2**-16 <= scales[0] * scales[1] / result < 2**8
    return node.op in (ops.ADD, ops.SUB, ops.MEAN) and all(2**-8 <= scale / result < 2**8 for scale in scales)


def _mean_as_product(b: Builder, mean: Node) -> Value | None:
    """XNNPACK's integer mean overruns its scratch memory when its result is larger than on the first call."""
    [x] = mean.inputs
    if nodes.refusal(mean) or not isinstance(count := x.shape[-3] * x.shape[-2], int):
        return None
    rows = b.transpose(b.respell(x, (*x.shape[:-3], count, x.shape[-1])), -1, -2)
    weights = b.constant(torch.full((1, count), 1 / count, dtype=torch.float32))
    return b.respell(b.linear(rows, weights), mean.output.shape)


@_INTEGER.on(QUANTIZE)
def compute_codes(b: Builder, node: Node[OnGrid]) -> Value | None:
    [x], grid = node.inputs, node.attrs.grid
    if not _is_native(grid, x):
        return None
    if (same := _codes(x)) and same.grid == grid:
        return same.value
    if not (source := x.node) or not x.only_user or not source.inputs:
        return None
    if source.op in _SELECTIONS:
        return _selected(b, source, [b.build(QUANTIZE, part, grid=grid) for part in source.inputs], grid)
    if clamp := source.matching(ops.CLAMP):
        return _clamped(b, clamp, grid)
    operands = [_codes(part) for part in source.inputs]
    if operands[0] and source.op is ops.MEAN and not x.type.is_static:
        mean = _mean_as_product(b, source)
        return mean and b.build(QUANTIZE, mean, grid=grid)
    if operands[0] and (result := layers.static_layer(b, source, operands[0], grid)):
        return result
    scales = [x.grid.scale for x in operands if x and x.grid and x.grid.dtype is grid.dtype]
    if len(scales) < len(operands) or nodes.refusal(source) or not _can_rescale(source, scales, grid.scale):
        return None
    return fuse(b, source, list(filter(None, operands)), grid)


@_CONVERSIONS.on(QUANTIZE)
def convert_to_codes(b: Builder, node: Node[OnGrid]) -> Value | None:
    [x], grid = node.inputs, node.attrs.grid
    return fuse(b, node, [Operand(x)], grid, ops.CAST) if _is_native(grid, x) else None


@_CONVERSIONS.on(DEQUANTIZE)
def convert_to_floats(b: Builder, node: Node) -> Value | None:
    codes = _codes(node.output)
    return codes and fuse(b, node, [codes], None, ops.CAST)


def use_integer_kernels(function: Function, target: Target) -> None:
    """The last step before partitioning: what it makes, no other rule understands."""
    if not arithmetic.is_quantized(function):
        return
    for rules in (_INTEGER, layers.RULES + arithmetic.LOOKUPS, _CONVERSIONS + arithmetic.RULES):
        rewrite(function, target, rules)
        remove_dead(function)
    merge_duplicates(function)
