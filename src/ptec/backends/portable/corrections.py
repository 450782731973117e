"""Arithmetic that a kernel gets wrong for some values, written so that it comes out as in eager."""

import math

from ptec import ops
from ptec.backends.portable.calling import call
from ptec.backends.portable.elementwise import plain_kernel
from ptec.dtypes import INTEGERS, DType
from ptec.ir import Node, Value
from ptec.ops import Builder
from ptec.ops.elementwise import BY_NAME
from ptec.passes import Rules

RULES = Rules()


def _signs_differ(b: Builder, x: Value, y: Value, rest: Value) -> Value:
    """Where `fmod` and `remainder` are one divisor apart."""
    opposite = b.elementwise("ne", b.elementwise("lt", x, 0), b.elementwise("lt", y, 0))
    return b.elementwise(ops.AND, opposite, b.elementwise("ne", rest, 0))


@RULES.on(BY_NAME["remainder"])
def remainder(b: Builder, node: Node) -> Value | None:
    """The kernel is right for float32 only: for integers it takes the dividend's sign."""
    x, y = node.inputs
    if x.dtype in INTEGERS:
        return b.sub(x, b.mul(b.elementwise("floor_divide", x, y), y))
    if x.dtype is DType.float64:
        rest = b.elementwise("fmod", x, y)
        return b.where(_signs_differ(b, x, y, rest), b.add(rest, y), rest)
    return None


@RULES.on(BY_NAME["fmod"])
def long_fmod(b: Builder, node: Node) -> Value | None:
    """The kernel goes through float64."""
    x, y = node.inputs
    if x.dtype is not DType.int64:
        return None
    rest = b.elementwise("remainder", x, y)
    return b.where(_signs_differ(b, x, y, rest), b.sub(rest, y), rest)


@RULES.on(BY_NAME["floor_divide"])
def floor_divide(b: Builder, node: Node) -> Value | None:
    """The kernel makes 0.0 / 0.0 infinite, and may give a result of zero the other sign."""
    x, y = node.inputs
    if x.dtype in INTEGERS:
        return None
    result = plain_kernel(b, node)
    has_zero = b.elementwise("bitwise_or", b.elementwise("eq", y, 0), b.elementwise("eq", result, 0))
    return b.where(has_zero, b.elementwise("floor", b.div(x, y)), result)


@RULES.on(BY_NAME["bitwise_left_shift"], BY_NAME["bitwise_right_shift"])
def shift(b: Builder, node: Node) -> Value | None:
    """In eager, a distance that is negative or too long shifts every bit out. The kernels leave that undefined."""
    x, distance = node.inputs
    (least, most), last = ops.element_range(distance), 8 * x.dtype.itemsize - 1
    if least >= 0 and most <= last:
        return None
    safe = b.clamp(distance, 0, last)
    is_signed_right = node.op.name == "bitwise_right_shift" and x.dtype is not DType.uint8
    rest = b.elementwise(node.op, x, last) if is_signed_right else 0
    shifted = call(b, f"{node.op.name}.Tensor_out", x, safe, type=node.output.type)
    return b.where(b.elementwise("eq", safe, distance), shifted, rest)


@RULES.on(BY_NAME["pow"])
def integer_power(b: Builder, node: Node) -> Value | None:
    """By repeated squaring, since the kernel goes through float64. Beyond 63, only an exponent's parity matters."""
    base, exponent = node.inputs
    if base.dtype not in INTEGERS:
        return None
    least, most = ops.element_range(exponent)
    size = exponent if least >= 0 else b.elementwise("abs", exponent)
    if least < 0 or most > 63:
        size, most = b.elementwise("minimum", size, b.add(b.elementwise(ops.AND, size, 1), 62)), 63
    result, square = b.full(node.output.shape, 1, base.dtype), base
    for bit in range(int(most).bit_length()):
        is_set = b.cast(b.elementwise(ops.AND, size, 1 << bit), DType.bool)
        result, square = b.where(is_set, b.mul(result, square), result), b.mul(square, square)
    if least >= 0:
        return result
    is_fraction = b.elementwise(
        ops.AND, b.elementwise("lt", exponent, 0), b.elementwise("ne", b.elementwise("abs", base), 1)
    )
    return b.where(is_fraction, 0, result)


@RULES.on(BY_NAME["le"])
def compare_booleans(b: Builder, node: Node) -> Value | None:
    """The optimized kernel may swap them."""
    x, y = node.inputs
    return b.elementwise("ge", y, x) if x.dtype is DType.bool else None


@RULES.on(ops.DIV)
def divide_by_one_element(b: Builder, node: Node) -> Value | None:
    """The optimized `div.out` would multiply by the reciprocal, and then 41 / 41 is less than 1."""
    x, y = node.inputs
    is_exact = y.is_constant and y.numel == 1 and abs(math.frexp(y.weight.scalar)[0]) == 0.5
    if y.numel != 1 or is_exact or not b.target.kernel("aten::div.out_mode"):
        return None
    return call(b, "div.out_mode", x, y, None, type=node.output.type)
