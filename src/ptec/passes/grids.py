"""Rewrites around quantized layers, which keep a stored weight next to its layer and a layer next to its rounding."""

from ptec import ops
from ptec.dtypes import DType
from ptec.ir import Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Matmul, Permute, Shaped, Slice
from ptec.ops.quantized import DECODE, DEQUANTIZE, QUANTIZE, ROUND, OnGrid, Round, stored
from ptec.passes.fusion import channel_vector
from ptec.passes.rewrite import Rules

RULES = Rules()


@RULES.on(ops.PERMUTE)
def permute_stored(b: Builder, node: Node[Permute]) -> Value | None:
    weight = stored(node.inputs[0])
    return weight and b.build(DECODE, *(b.permute(part, node.attrs.order) for part in weight.parts), bits=weight.bits)


@RULES.on(ops.RESHAPE)
def reshape_stored(b: Builder, node: Node[Shaped]) -> Value | None:
    """Only where axes of size 1 come and go, which leaves the blocks as they are."""
    weight, shape = stored(node.inputs[0]), node.attrs.shape
    if not weight or [dim for dim in weight.codes.shape if dim != 1] != [dim for dim in shape if dim != 1]:
        return None
    kept = iter(count for count, dim in zip(weight.scales.shape, weight.codes.shape, strict=True) if dim != 1)
    counts = [1 if dim == 1 else next(kept) for dim in shape]
    parameters = (b.respell(part, counts) for part in weight.parts[1:])
    return b.build(DECODE, b.respell(weight.codes, shape), *parameters, bits=weight.bits)


@RULES.on(ops.SLICE)
def slice_stored(b: Builder, node: Node[Slice]) -> Value | None:
    weight, axis = stored(node.inputs[0]), node.attrs.axis
    if not weight or node.mentions() or weight.scales.shape[axis] not in (1, weight.codes.shape[axis]):
        return None
    parts = (part if part.shape[axis] == 1 else b.apply(ops.SLICE, node.attrs, part) for part in weight.parts)
    return b.build(DECODE, *parts, bits=weight.bits) if node.attrs.length else None


@RULES.on(ops.MATMUL)
def product_with_stored(b: Builder, node: Node[Matmul]) -> Value | None:
    x, y = node.inputs
    if not stored(y) or set(y.shape[:-2]) != {1}:
        return None
    matrix = b.respell(y, y.shape[-2:])
    return b.linear(x, matrix if node.attrs.transpose_b else b.transpose(matrix, 0, 1))


@RULES.on(ops.MUL)
def fold_into_scales(b: Builder, node: Node) -> Value | None:
    """A positive constant after a layer. The scales of groups are left alone, since they are stored rounded."""
    x, constant = node.inputs if node.inputs[1].is_constant else node.inputs[::-1]
    layer = x.made_by(ops.LINEAR, ops.CONV)
    if not layer or x.only_user is not node or not (weight := stored(layer.inputs[1])) or weight.zeros:
        return None
    source, _, *bias = layer.inputs
    channels = ops.with_dim((1,) * weight.codes.rank, 0, weight.codes.shape[0])
    if weight.scales.shape not in (channels, (1,) * len(channels)) or not all(part.is_constant for part in bias):
        return None
    vector = channel_vector(b, constant, layer)
    if not vector or not bool(((factors := vector.weight.tensor()) > 0).all() and factors.isfinite().all()):
        return None
    scales = b.mul(b.cast(weight.scales, DType.float32), b.respell(vector, channels))
    b.origin = layer.origin
    scaled = b.build(DECODE, weight.codes, scales, bits=weight.bits)
    return b.copy(layer, source, scaled, *(b.mul(part, vector) for part in bias))


@RULES.on(DEQUANTIZE)
def round_before_padding(b: Builder, node: Node[OnGrid]) -> Value | None:
    """Every grid has 0, so the padding can come last, where a convolution absorbs it."""
    grid, quantize = node.attrs.grid, node.inputs[0].made_by(QUANTIZE)
    pad = quantize.inputs[0].made_by(ops.PAD) if quantize and quantize.attrs.grid == grid else None
    if not pad or pad.attrs.value != 0 or not grid.codes[0] <= grid.zero <= grid.codes[1]:
        return None
    return b.apply(ops.PAD, pad.attrs, b.build(DEQUANTIZE, b.build(QUANTIZE, *pad.inputs, grid=grid), grid=grid))


@RULES.on(ROUND)
def sink_permute_past_rounding(b: Builder, node: Node[Round]) -> Value | None:
    permute = node.inputs[0].made_by(ops.PERMUTE)
    if not permute or not (node.attrs.whole or permute.attrs.order[-1] == node.output.rank - 1):
        return None
    return b.permute(b.apply(ROUND, node.attrs, *permute.inputs), permute.attrs.order)
