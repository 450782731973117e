"""About what a node costs in arithmetic and in memory, before a backend has lowered it."""

import math

from ptec import ops
from ptec.ir import Node, TensorType, Trait, Value
from ptec.ops.attributes import Conv, Pool
from ptec.ops.quantized import stored
from ptec.passes.schedule import IN_PLACE

_OVERWRITING = (*IN_PLACE, ops.RESHAPE, ops.SOFTMAX, ops.LAYER_NORM)
_IN_TWO_STEPS = (ops.SILU, ops.HARDSWISH)


def _elements(x: Value) -> int:
    return math.prod(x.type.bounds)


def work(node: Node) -> int:
    """Multiplications, or else elements."""
    if node.op in (ops.LINEAR, ops.CONV):
        return _elements(node.output) * math.prod(node.inputs[1].type.bounds[1:])
    if node.op is ops.CONV_TRANSPOSE:
        return _elements(node.inputs[0]) * math.prod(node.inputs[1].type.bounds[1:])
    if node.op is ops.MATMUL:
        return _elements(node.output) * node.inputs[0].type.bounds[-1]
    if node.op is ops.ATTENTION:
        return (_elements(node.inputs[0]) + _elements(node.output)) * node.inputs[1].type.bounds[2]
    taps = math.prod(node.attrs.window) if isinstance(node.attrs, Pool) else 1
    return 0 if node.op is ops.RESHAPE else taps * sum(map(_elements, node.outputs))


def held_bytes(x: Value) -> int:
    """A quantized weight does not count: it is decoded only for a moment, or never, and strips do not shrink it."""
    return 0 if stored(x) else x.type.max_bytes


def _scratch(node: Node, on_kernels: bool) -> int:
    if node.op is ops.ATTENTION:
        q, k = node.inputs[:2]
        scores = TensorType(q.dtype, (q.shape[0], q.shape[2], k.shape[2])).max_bytes
        return 2 * scores + q.type.max_bytes
    if not on_kernels:
        return 0
    if node.op is ops.MAX_POOL:
        return _elements(node.output) * 8  # The kernel also gives indices.
    if isinstance(node.attrs, Conv) and any(before != after for before, after in node.attrs.pads):
        return max(0, node.inputs[0].type.max_bytes - node.output.type.max_bytes)  # Its input is padded first.
    return 0


def _overwrites(node: Node, on_kernels: bool) -> bool:
    if Trait.ELEMENTWISE not in node.op.traits:
        return node.op in _OVERWRITING
    if node.op in _IN_TWO_STEPS or any(x.dtype is not node.output.dtype for x in node.inputs):
        return False
    # A delegate's result never lies over its operand, and a residual connection comes from outside it.
    return on_kernels or sum(x.type == node.output.type for x in node.inputs) < 2


def peak_bytes(node: Node, before: int, after: int, on_kernels: bool) -> int:
    """The most that is live while it runs, given what is live on either side."""
    if node.regions or _overwrites(node, on_kernels):
        return max(before, after)
    return before + sum(map(held_bytes, node.outputs)) + _scratch(node, on_kernels)
