"""Kernels for reductions and layers."""

import math

from ptec import ops, shapes
from ptec.backends import expansions
from ptec.backends.portable.calling import call
from ptec.dtypes import DType
from ptec.ir import Node, TensorType, Value
from ptec.ops import Builder
from ptec.ops.attributes import Along, Conv, LayerNorm, Matmul, Pool, Reduce, Resize
from ptec.passes import Rules

RULES = Rules()


@RULES.on(ops.SUM)
def sum_(b: Builder, node: Node[Reduce]) -> Value:
    [x], axes, type = node.inputs, node.attrs.axes, node.output.type
    if x.dtype is DType.float32:
        return b.call("sum.IntList_out", x, axes, True, None, type=type)
    # Over a single axis, the optimized kernel would add in float32.
    wide = type._replace(shape=(*type.shape, 1))
    return b.squeeze(call(b, "sum.IntList_out", b.unsqueeze(x, -1), (*axes, x.rank), True, None, type=wide), -1)


@RULES.on(ops.MEAN)
def mean(b: Builder, node: Node[Reduce]) -> Value:
    return call(b, "mean.out", *node.inputs, node.attrs.axes, True, None, type=node.output.type)


@RULES.on(ops.ANY)
def any_(b: Builder, node: Node[Reduce]) -> Value:
    [x], axes = node.inputs, node.attrs.axes
    if len(axes) == 1:
        return b.call("any.out", x, axes[0], True, type=node.output.type)
    return b.call("any.dims_out", x, axes, True, type=node.output.type)


@RULES.on(ops.AMAX, ops.AMIN)
def extreme(b: Builder, node: Node[Reduce]) -> Value:
    [x], axes = node.inputs, node.attrs.axes
    if shapes.lower(x.numel) > 0:
        return call(b, f"{node.op.name}.out", x, axes, True, type=node.output.type)
    # Those kernels kill the process on an empty tensor, and the ones that also find the index do not.
    name = node.op.name[1:]
    for axis in axes:
        type = x.type._replace(shape=ops.with_dim(x.shape, axis, 1))
        x = b.kernel(f"aten::{name}.dim_{name}", [x, axis, True], [type, type._replace(dtype=DType.int64)])[0]
    return x


@RULES.on(ops.SOFTMAX)
def softmax(b: Builder, node: Node[Along]) -> Value:
    return call(b, "_softmax.out", *node.inputs, node.attrs.axis, False, type=node.output.type)


@RULES.on(ops.LAYER_NORM)
def layer_norm(b: Builder, node: Node[LayerNorm]) -> Value:
    x, *affine = node.inputs
    if x.dtype is DType.float32:
        statistic = TensorType(x.dtype, (*x.shape[:-1], 1))
        arguments = [x, x.shape[-1:], *(affine or (None, None)), node.attrs.eps]
        return b.kernel("aten::native_layer_norm.out", arguments, [x.type, statistic, statistic])[0]
    return expansions.spelled_out_layer_norm(b, node)


def _mm(b: Builder, x: Value, y: Value) -> Value:
    return call(b, "mm.out", x, y, type=TensorType(x.dtype, (x.shape[0], y.shape[1])))


@RULES.on(ops.LINEAR)
def linear(b: Builder, node: Node) -> Value:
    x, weight, *bias = node.inputs
    rows = b.reshape(x, (shapes.product(x.shape[:-1]), x.shape[-1]))
    if weight.is_constant and len(weight.users) > 1:  # A tied weight must keep its layout to be stored once.
        result = b.transpose(_mm(b, weight, b.transpose(rows, 0, 1)), 0, 1)
    else:
        result = _mm(b, rows, b.transpose(weight, 0, 1))
    return b.reshape(b.add(result, bias[0]) if bias else result, node.output.shape)


@RULES.on(ops.MATMUL)
def matmul(b: Builder, node: Node[Matmul]) -> Value:
    (x, y), shape = node.inputs, node.output.shape
    y = b.transpose(y, -1, -2) if node.attrs.transpose_b else y
    count = shapes.product(shape[:-2])
    x, y = (b.reshape(b.expand(m, shape[:-2] + m.shape[-2:]), (count, *m.shape[-2:])) for m in (x, y))
    return b.reshape(call(b, "bmm.out", x, y, type=TensorType(x.dtype, (count, *shape[-2:]))), shape)


@RULES.on(ops.CONV, ops.CONV_TRANSPOSE)
def conv(b: Builder, node: Node[Conv]) -> Value:
    x, weight, *bias = node.inputs
    even = [min(pair) for pair in node.attrs.pads]
    x = b.pad(x, [(before - both, after - both) for (before, after), both in zip(node.attrs.pads, even, strict=True)])
    transposed, extra = node.op is ops.CONV_TRANSPOSE, node.attrs.extra or [0] * len(even)
    options = node.attrs.stride, even, node.attrs.dilation, transposed, extra, node.attrs.groups
    return call(b, "convolution.out", x, weight, bias[0] if bias else None, *options, type=node.output.type)


@RULES.on(ops.MAX_POOL)
def max_pool(b: Builder, node: Node[Pool]) -> Value:
    [x], pads, type = node.inputs, node.attrs.pads, node.output.type
    x = b.pad(x, [(0, after - before) for before, after in pads], -math.inf)
    arguments = [x, node.attrs.window, node.attrs.stride, [before for before, _ in pads], node.attrs.dilation, False]
    return b.kernel("aten::max_pool2d_with_indices.out", arguments, [type, type._replace(dtype=DType.int64)])[0]


@RULES.on(ops.AVG_POOL, ops.SUM_POOL)
def avg_pool(b: Builder, node: Node[Pool]) -> Value:
    divisor = 1 if node.op is ops.SUM_POOL else None
    options = node.attrs.window, node.attrs.stride, [before for before, _ in node.attrs.pads], False, False, divisor
    return call(b, "avg_pool2d.out", *node.inputs, *options, type=node.output.type)


@RULES.on(ops.RESIZE_BILINEAR)
def resize_bilinear(b: Builder, node: Node[Resize]) -> Value:
    options = node.attrs.size, node.attrs.align_corners, None
    return call(b, "upsample_bilinear2d.vec_out", *node.inputs, *options, type=node.output.type)
