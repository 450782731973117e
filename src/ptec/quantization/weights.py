"""Narrow weights: finding those that a model has, and quantizing the others when asked to."""

from collections.abc import Iterator

import torch

from ptec import ops
from ptec.dtypes import FLOATS, DType
from ptec.ir import Function, Node, Value
from ptec.ops import Builder, Weight, to_torch
from ptec.ops.attributes import Along
from ptec.ops.quantized import DECODE, ROUND, Scheme
from ptec.passes import layout
from ptec.passes.cleanup import merge_duplicates, remove_dead
from ptec.passes.rewrite import Rules, rewrite
from ptec.recipes import NARROWEST_TABLE, Recipe
from ptec.target import Target

_CHUNK_ELEMENTS = 1 << 20
_LEAST_SCALE = torch.finfo(torch.float32).smallest_normal
ACTIVATIONS = Scheme(-128, 127, _LEAST_SCALE, symmetric=False)
_RULES = Rules()


def _is_layer_weight(x: Value) -> bool:
    return any(
        user.inputs[1] is x
        if user.op in (ops.LINEAR, ops.MATMUL, ops.CONV, ops.CONV_TRANSPOSE)
        else user.op in (ops.CAST, ops.PERMUTE, ops.RESHAPE) and _is_layer_weight(user.output)
        for user in x.users
    )


@_RULES.on(ops.CAST)
def fold_cast_of_weight(b: Builder, node: Node) -> Value | None:
    """However large it is. The constant is lazy, and remembers the type that it can be stored in."""
    [x], type = node.inputs, node.output.type
    if x.is_constant and _is_layer_weight(node.output):
        return b.derive(type, lambda tensor: tensor.to(to_torch(type.dtype)), x)
    return None


@_RULES.on(ops.LINEAR)
def keep_integer_weight(b: Builder, node: Node) -> Value | None:
    """Weight-only quantization is often written as a product with the codes, cast to float, and then a scale."""
    x, weight, *bias = node.inputs
    if not weight.is_constant or weight.dtype is not DType.float32 or weight.weight.stored_as != {DType.int8}:
        return None
    tensor = weight.weight.tensor()
    if not torch.equal(tensor, tensor.to(torch.int8).float()):
        return None
    codes = b.derive(weight.type._replace(dtype=DType.int8), lambda tensor: tensor.to(torch.int8), weight)
    return b.linear(x, b.build(DECODE, codes, b.constant(torch.ones(1, 1, dtype=torch.float32)), bits=8), *bias)


def settle_weights(function: Function, target: Target) -> None:
    """Makes each half-precision or int8 weight of a layer a constant, or a stored quantized weight."""
    casts = (node for node in function.body.walk() if node.op is ops.CAST and node.inputs[0].is_constant)
    layers = (node.inputs[1].weight for node in function.body.walk() if node.op is ops.LINEAR)
    if any(casts) or any(weight and weight.stored_as == {DType.int8} for weight in layers):
        merge_duplicates(function)
        rewrite(function, target, Rules([(ops.MATMUL, layout.absorb_transpose)]) + _RULES)


def _chunks(matrix: torch.Tensor, group: int) -> Iterator[tuple[slice, torch.Tensor]]:
    """A few rows at a time, as float32 groups, so that no whole copy is made."""
    step = max(1, _CHUNK_ELEMENTS // matrix.shape[1])
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        yield rows, matrix[rows].float().reshape(-1, matrix.shape[1] // group, group)


def _quantized(b: Builder, weight: Value, recipe: Recipe) -> Value | None:
    """Symmetric, with the arithmetic of torchao. None if the weight is not finite."""
    width = weight.type.bounds[1]
    bits, group_size, _ = recipe.format_for(width)
    group = group_size or width
    half = 1 << (bits - 1)
    peaks = torch.cat([groups.abs().amax(2) for _, groups in _chunks(weight.weight.tensor(), group)])
    if not peaks.isfinite().all():
        return None
    # XNNPACK holds the scales of groups in bfloat16, so the codes are chosen for those.
    scales = (peaks / (half - 0.5)).clamp(min=_LEAST_SCALE).to(torch.bfloat16 if group_size else torch.float32)

    def encode(matrix: torch.Tensor) -> torch.Tensor:
        codes = torch.empty(matrix.shape, dtype=torch.int8)
        for rows, groups in _chunks(matrix, group):
            codes[rows] = (groups * (1.0 / scales[rows, :, None])).round_().clamp_(-half, half - 1).flatten(1)
        return codes

    codes = b.derive(weight.type._replace(dtype=DType.int8), encode, weight)
    return b.build(DECODE, codes, b.constant(scales), bits=bits)


def learned_matrix(node: Node) -> Value | None:
    """The parameter that a linear layer or an embedding uses. Fixed matrices, such as filter banks, are left exact."""
    if node.op is ops.LINEAR and node.output.dtype is DType.float32:
        matrix, least = node.inputs[1], 1
    elif node.op is ops.TAKE and node.attrs == Along(0) and node.output.dtype in FLOATS - {DType.float64}:
        matrix, least = node.inputs[0], NARROWEST_TABLE
    else:
        return None
    is_learned = matrix.is_constant and matrix.weight.is_learned and matrix.rank == 2
    return matrix if is_learned and matrix.shape[0] != 0 and matrix.type.bounds[1] >= least else None


def learned(b: Builder, tensor: torch.Tensor) -> Value:
    """A constant that the passes take as one of the model's parameters."""
    return b.constant(torch.nn.Parameter(tensor, requires_grad=False))


def quantize(function: Function, target: Target, recipe: Recipe) -> None:
    """Quantizes the linear layers, those of recurrent cells among them, and the embedding tables."""
    b = Builder(function, target)
    done: dict[Weight, Value | None] = {}
    remove_dead(function)
    for node in list(function.body.walk()):
        if not (matrix := learned_matrix(node)):
            continue
        b.anchor, b.origin = function.body.end.next, node.origin  # Outside any loop.
        if matrix.weight not in done:
            done[matrix.weight] = _quantized(b, matrix, recipe)
        if not (weight := done[matrix.weight]):
            continue
        b.anchor = node
        if node.op is ops.LINEAR:
            node.set_inputs([b.build(ROUND, node.inputs[0], scheme=ACTIVATIONS, whole=False), weight, *node.inputs[2:]])
        else:
            node.output.replace_with(b.cast(b.take(weight, 0, node.inputs[1]), matrix.dtype, implicit=True))
            node.erase()
