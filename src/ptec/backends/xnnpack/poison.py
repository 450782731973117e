"""Keeping NaN through products. On cores with SME, XNNPACK's matrix kernels turn it into -inf."""

import torch

from ptec import ops
from ptec.backends.xnnpack import nodes
from ptec.ir import Function, Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Conv
from ptec.ops.quantized import DECODE
from ptec.passes.needs import Need, Needs
from ptec.passes.rewrite import InformedRules, rewrite_once
from ptec.target import Target


def _summing_weight(b: Builder, layer: Node) -> Value:
    """Ones, for as few output channels as the layer allows."""
    shape = layer.inputs[1].type.bounds
    if not isinstance(layer.attrs, Conv) or layer.attrs.groups == 1:
        shape = ops.with_dim(shape, 1 if layer.op is ops.CONV_TRANSPOSE else 0, 1)  # type: ignore[assignment]
    return b.constant(torch.ones(shape, dtype=torch.float32))


def restore_nan(b: Builder, node: Node, needs: Needs) -> Value | None:
    """The same product of bounded operands is finite unless one holds NaN. Times 0, it is thus 0 or NaN."""
    x, y = node.inputs[:2]
    is_made = any(needs.contents[operand].nan for operand in (x, y)) and not needs.contents.is_learned_layer(node)
    if not (is_made or Need.TESTED in needs[node.output]) or nodes.refusal(node) or y.op is DECODE:
        return None
    bounded = _summing_weight(b, node) if y.is_constant and node.op is not ops.MATMUL else b.clamp(y, -1, 1)
    poison = b.mul(b.copy(node, b.clamp(x, -1, 1), bounded), 0)
    return b.add(b.copy(node, *node.inputs), poison)


def keep_nan_in_products(function: Function, target: Target) -> None:
    rules: InformedRules[Needs] = dict.fromkeys((ops.LINEAR, ops.MATMUL, ops.CONV, ops.CONV_TRANSPOSE), restore_nan)
    rewrite_once(function, target, rules, Needs(function))
