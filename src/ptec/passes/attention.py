"""Recognizing attention that is written out as matmul, softmax and matmul."""

import math

from ptec import ops
from ptec.dtypes import FLOATS
from ptec.ir import Node, Value
from ptec.ops import Builder
from ptec.ops.layers import MASKED
from ptec.passes.rewrite import Rules
from ptec.shapes import same_shape

RULES = Rules()
# A score that is filled with this or less has no weight, unless its whole row is so filled.
_NO_WEIGHT = -1e9
_LONGEST = 8


def _number(x: Value) -> float | None:
    return float(x.weight.scalar) if x.is_constant and x.numel == 1 else None


def _reaches_product(x: Value, depth: int) -> bool:
    node = x.made_by(ops.MATMUL, ops.ADD, ops.MUL, ops.DIV, ops.WHERE) if x.only_user and depth else None
    if node is None or node.op is ops.MATMUL:
        return node is not None
    return any(same_shape(y.shape, x.shape) and _reaches_product(y, depth - 1) for y in node.inputs)


def _peel(b: Builder, scores: Value) -> tuple[Node, float, list[Value]] | None:
    """The product, scale and biases such that `scores` is product * scale + sum(biases)."""
    scale = 1.0
    biases: list[Value] = []
    while _reaches_product(scores, _LONGEST) and (node := scores.node):
        if node.op is ops.MATMUL:
            return node, scale, biases
        inner = next(y for y in node.inputs if same_shape(y.shape, scores.shape) and _reaches_product(y, _LONGEST))
        others = [y for y in node.inputs if y is not inner]
        number = _number(others[-1]) if len(others) == len(node.inputs) - 1 else math.nan
        if node.op is ops.ADD and others:
            biases.append(b.mul(others[0], scale))
        elif node.op is ops.WHERE and number is not None and number <= _NO_WEIGHT and scale > 0:
            fill = b.scalar(number if math.isinf(number) else MASKED, scores.dtype)
            biases.append(b.where(others[0], *((0, fill) if inner is node.inputs[1] else (fill, 0))))
        elif node.op is ops.MUL and number and math.isfinite(number):
            scale *= number
        elif node.op is ops.DIV and number and math.isfinite(number) and inner is node.inputs[0]:
            scale /= number
        else:
            return None
        scores = inner
    return None


@RULES.on(ops.MATMUL)
def recognize(b: Builder, node: Node) -> Value | None:
    weights, v = node.inputs
    softmax = weights.made_by(ops.SOFTMAX)
    if not softmax or weights.only_user is not node or softmax["axis"] != weights.rank - 1 or weights.rank > 4:
        return None
    if weights.dtype not in FLOATS or not (found := _peel(b, softmax.inputs[0])):
        return None
    product, scale, biases = found
    q, k = product.inputs
    k = k if product["transpose_b"] else b.transpose(k, -1, -2)
    v = b.transpose(v, -1, -2) if node["transpose_b"] else v
    while len(biases) > 1:
        biases.append(b.add(biases.pop(), biases.pop()))
    q = b.expand(q, node.output.shape[:-2] + q.shape[-2:])
    q, k, v, *masks = (b.with_rank(x, weights.rank) for x in (q, k, v, *biases))
    if weights.rank == 3:
        q, k, v, *masks = (b.unsqueeze(x, 1) for x in (q, k, v, *masks))
    return b.reshape(b.attention(q, k, v, masks, scale), node.output.shape)
