"""Recognizing attention that is written out as matmul, softmax and matmul.

It assumes that scales and added masks may be regrouped, which changes only how a score is rounded.
"""

import math
from typing import NamedTuple

from ptec import ops
from ptec.dtypes import FLOATS
from ptec.ir import Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Matmul
from ptec.ops.layers import Masks
from ptec.passes.rewrite import Rules
from ptec.shapes import same_shape

RULES = Rules()
_LONGEST = 8


class _Step(NamedTuple):
    """What is done to the scores, which are the node's operand at `position`."""

    node: Node
    position: int


def _factor(x: Value) -> float | None:
    number = float(x.weight.scalar) if x.is_constant and x.numel == 1 else 0
    return number if number and math.isfinite(number) else None


def _positions(node: Node) -> tuple[int, ...]:
    """Where the scores may be among the operands."""
    if node.op is ops.WHERE:
        return 1, 2
    if node.op is ops.ADD:
        return 0, 1
    candidates = (0, 1) if node.op is ops.MUL else (0,)
    return tuple(position for position in candidates if _factor(node.inputs[1 - position]))


def _steps(scores: Value, most: int) -> tuple[Node[Matmul], list[_Step]] | None:
    """The product that `scores` comes from, and the steps from there."""
    node: Node | None = scores.made_by(ops.MATMUL, ops.ADD, ops.MUL, ops.DIV, ops.WHERE)
    if not node or not scores.only_user or not most:
        return None
    if product := node.matching(ops.MATMUL):
        return product, []
    for position in _positions(node):
        inner = node.inputs[position]
        if (
            node.inputs.count(inner) == 1
            and same_shape(inner.shape, scores.shape)
            and (found := _steps(inner, most - 1))
        ):
            return found[0], [*found[1], _Step(node, position)]
    return None


def _replayed(b: Builder, steps: list[_Step]) -> tuple[float, Masks]:
    """The bias is what the steps make of a score of 0, and so also what they leave where a score is filled."""
    scale = 1.0
    bias: Value | None = None
    keep: Value | None = None
    for node, position in steps:
        if node.op is ops.WHERE:
            condition, fill = node.inputs[0], node.inputs[3 - position]
            kept = condition if position == 1 else b.elementwise(ops.NOT, condition)
            bias = b.where(kept, bias or 0, fill)
            keep = b.elementwise(ops.AND, keep, kept) if keep else kept
            continue
        other = node.inputs[1 - position]
        if node.op is ops.ADD:
            bias = b.add(bias, other) if bias else other
        else:
            scale = scale * other.weight.scalar if node.op is ops.MUL else scale / other.weight.scalar
            bias = bias and b.elementwise(node.op, bias, other)
    return scale, Masks(keep, bias)


@RULES.on(ops.MATMUL)
def recognize(b: Builder, node: Node[Matmul]) -> Value | None:
    weights, v = node.inputs
    softmax = weights.made_by(ops.SOFTMAX)
    if not softmax or weights.only_user is not node or softmax.attrs.axis != weights.rank - 1 or weights.rank > 4:
        return None
    if weights.dtype not in FLOATS or not (found := _steps(softmax.inputs[0], _LONGEST)):
        return None
    product, steps = found
    scale, masks = _replayed(b, steps)
    q, k = product.inputs
    q = b.expand(q, node.output.shape[:-2] + q.shape[-2:])
    k = k if product.attrs.transpose_b else b.transpose(k, -1, -2)
    v = b.transpose(v, -1, -2) if node.attrs.transpose_b else v

    def as_heads(x: Value) -> Value:
        x = b.with_rank(x, weights.rank)
        return b.unsqueeze(x, 1) if weights.rank == 3 else x

    result = b.attention(as_heads(q), as_heads(k), as_heads(v), masks.map(as_heads), scale)
    return b.reshape(result, node.output.shape)
