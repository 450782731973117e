"""Operations written as simpler ones, for any backend that lacks them."""

from ptec import ops
from ptec.ir import Node, Value
from ptec.ops import Builder


def silu(b: Builder, node: Node) -> Value:
    return b.mul(node.inputs[0], b.elementwise("sigmoid", node.inputs[0]))


def spelled_out_layer_norm(b: Builder, node: Node) -> Value:
    x, *affine = node.inputs
    centred = b.sub(x, b.reduce(ops.MEAN, x, [-1]))
    variance = b.reduce(ops.MEAN, b.mul(centred, centred), [-1])
    normal = b.mul(centred, b.elementwise("rsqrt", b.add(variance, node["eps"])))
    return b.add(b.mul(normal, affine[0]), affine[1]) if affine else normal
