"""Operations written as simpler ones, for any backend that lacks them."""

from collections.abc import Sequence

from ptec import ops
from ptec.ir import Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import LayerNorm
from ptec.passes.arithmetic import uniform
from ptec.shapes import product


def silu(b: Builder, node: Node) -> Value:
    return b.mul(node.inputs[0], b.elementwise("sigmoid", node.inputs[0]))


def exact_mean(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """As eager takes it, so that the mean of whole numbers is exact."""
    return b.div(b.reduce(ops.SUM, x, axes), product(x.shape[axis] for axis in axes))


def spelled_out_layer_norm(b: Builder, node: Node[LayerNorm]) -> Value:
    x, *affine = node.inputs
    centred = b.sub(x, exact_mean(b, x, [-1]))
    variance = b.reduce(ops.MEAN, b.mul(centred, centred), [-1])
    normal = b.mul(centred, b.elementwise("rsqrt", b.add(variance, node.attrs.eps)))
    if not affine:
        return normal
    scaled = b.mul(normal, affine[0])
    return scaled if uniform(affine[1]) == 0 else b.add(scaled, affine[1])
