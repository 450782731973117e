"""Kernels for the operations on each element, and for those that create and move elements."""

from typing import Any

from ptec import ops, shapes
from ptec.backends import expansions
from ptec.backends.portable.calling import call
from ptec.dtypes import INTEGERS, DType
from ptec.ir import Node, Trait, Value
from ptec.ops import Builder
from ptec.ops.attributes import Along, Arange, Clamp, Number, Pad, Permute, Shaped, WriteSlice
from ptec.ops.elementwise import BY_NAME, COMPARISONS
from ptec.ops.movement import last_axis_first
from ptec.passes import Rules

RULES = Rules()

# Kernels that are not simply "name.out" with the operands as arguments: the overload, then further arguments.
_KERNELS: dict[str, tuple[Any, ...]] = {
    **{name: (f"{name}.Tensor_out",) for name in (*COMPARISONS, "fmod", "remainder")},
    **{name: (f"{name}.Tensor_out",) for name in BY_NAME if name.startswith("bitwise") and name != "bitwise_not"},
    "add": ("add.out", 1),
    "sub": ("sub.out", 1),
    "pow": ("pow.Tensor_Tensor_out",),
    "where": ("where.self_out",),
    "cast": ("_to_copy.out", False, None),
}


RULES.on(ops.SILU)(expansions.silu)


@RULES.on(ops.HARDSWISH)
def hardswish(b: Builder, node: Node) -> Value:
    return b.div(b.mul(node.inputs[0], b.clamp(b.add(node.inputs[0], 3), 0, 6)), 6)


@RULES.on(ops.CLAMP)
def clamp(b: Builder, node: Node[Clamp]) -> Value:
    [x], type = node.inputs, node.output.type
    if x.dtype in INTEGERS:  # The kernel rejects a bound that the type cannot hold.
        half = 1 << (8 * x.dtype.itemsize - 1)
        least, most = (0, 2 * half - 1) if x.dtype is DType.uint8 else (-half, half - 1)
        bounds = [None if bound is None else int(min(max(bound, least), most)) for bound in node.attrs]
        return call(b, "clamp.out", x, *bounds, type=type)
    if (node.attrs.lo, node.attrs.hi) == (0, None):
        return call(b, "relu.out", x, type=type)
    return call(b, "clamp.out", x, node.attrs.lo, node.attrs.hi, type=type)


def plain_kernel(b: Builder, node: Node) -> Value:
    name, *extra = _KERNELS.get(node.op.name, (f"{node.op.name}.out",))
    if node.op in (ops.GELU, ops.LEAKY_RELU, ops.ELU):
        extra = [*node.attrs, *((1, 1) if node.op is ops.ELU else ())]
    # The optimized kernels fail on some operands of different ranks.
    operands = [b.with_rank(x, node.output.rank) if x.rank > 1 else x for x in node.inputs]
    return call(b, name, *operands, *extra, type=node.output.type)


RULES.on(Trait.ELEMENTWISE)(plain_kernel)


@RULES.on(ops.SCALAR)
def scalar(b: Builder, node: Node[Number]) -> Value:
    """Made in the type that the runtime holds the scalar in, since the kernel rejects one that does not fit."""
    own = {bool: DType.bool, int: DType.int64, float: DType.float64}[shapes.kind_of(node.attrs.value)]
    return b.cast(
        b.call("scalar_tensor.out", node.attrs.value, type=node.output.type._replace(dtype=own)), node.attrs.dtype
    )


@RULES.on(ops.ARANGE)
def arange(b: Builder, node: Node[Arange]) -> Value:
    return b.call("arange.start_out", node.attrs.start, node.attrs.start + node.attrs.length, 1, type=node.output.type)


@RULES.on(ops.EXPAND)
def expand(b: Builder, node: Node[Shaped]) -> Value:
    return b.call("expand_copy.out", *node.inputs, node.attrs.shape, False, type=node.output.type)


@RULES.on(ops.PERMUTE)
def permute(b: Builder, node: Node[Permute]) -> Value:
    return b.call("permute_copy.out", *node.inputs, node.attrs.order, type=node.output.type)


@RULES.on(ops.PAD)
def pad(b: Builder, node: Node[Pad]) -> Value:
    [x], pads = node.inputs, node.attrs.pads
    axis = next(at for at, pair in enumerate(pads) if pair != (0, 0))
    if any(shapes.lower(dim) < 1 for dim in node.output.shape[axis + 1 :]):  # The kernel fails on empty rows.
        x = b.pad(x, pads[axis + 1 :], node.attrs.value)
        before, after = (
            b.full(ops.with_dim(x.shape, axis, amount), node.attrs.value, x.dtype) for amount in pads[axis]
        )
        return b.concat([before, x, after], axis)
    return call(
        b,
        "constant_pad_nd.out",
        *node.inputs,
        last_axis_first(node.attrs.pads),
        node.attrs.value,
        type=node.output.type,
    )


@RULES.on(ops.TAKE)
def take(b: Builder, node: Node[Along]) -> Value:
    (x, index), axis, type = node.inputs, node.attrs.axis, node.output.type
    if x.rank == 2 and axis == 0:
        return b.call("embedding.out", x, index, -1, False, False, type=type)
    if shapes.lower(x.shape[axis]) < 1:  # `index_select` fails on an empty axis, even with no index to look up.
        if axis == 0:
            rows = b.reshape(x, (x.shape[0], shapes.product(x.shape[1:])))
            return b.reshape(b.take(rows, 0, index), type.shape)
        x = b.concat([x, b.full(ops.with_dim(x.shape, axis, 1), 0, x.dtype)], axis)
    return b.call("index_select.out", x, axis, index, type=type)


@RULES.on(ops.WRITE_SLICE)
def write_slice(b: Builder, node: Node[WriteSlice]) -> Value:
    """Through `index_put_`, the one kernel that writes a part of a tensor without copying the rest."""
    (x, update), axis, start, step = node.inputs, node.attrs.axis, node.attrs.start, node.attrs.step
    length = update.shape[axis]
    return b.put(x, axis, b.arange(length, start) if step == 1 else b.add(b.mul(b.arange(length), step), start), update)
