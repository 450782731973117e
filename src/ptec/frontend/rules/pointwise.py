"""Arithmetic, comparisons and activations, with eager's type promotion made explicit."""

from functools import cache
from typing import Any

import torch

from ptec import ops, shapes
from ptec.dtypes import FLOATS, INTEGERS, DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.ir import Value
from ptec.ops import elementwise
from ptec.ops.builder import Operand


@cache
def _result_type(*operands: tuple[DType, bool] | type) -> DType:
    examples = [x(1) if isinstance(x, type) else torch.empty([1] * x[1], dtype=ops.to_torch(x[0])) for x in operands]
    return ops.from_torch(torch.result_type(*examples))


def promoted(x: Operand, y: Operand) -> DType:
    """The type in which eager combines the two."""
    return _result_type(*((v.dtype, v.rank > 0) if isinstance(v, Value) else shapes.kind_of(v) for v in (x, y)))


def combine(b: Importer, name: str, *operands: Operand, dtype: DType | None = None) -> Value:
    """An elementwise operation in `dtype`, which by default is that of the call's result."""
    dtype = dtype or b.dtype
    return b.elementwise(name, *(b.scalar(x, dtype) for x in operands))


def _same_name(name: str, *aliases: str) -> None:
    rule(name, f"prims::{name}", *aliases)(lambda b, *operands: combine(b, name, *operands))


for _name in (*elementwise.FLOAT_UNARY, "atan2", "fmod", "remainder", "floor_divide", "neg", "bitwise_not"):
    _same_name(_name)
for _name in ("and", "or", "xor"):
    _same_name(f"bitwise_{_name}", f"__{_name}__")
_same_name("bitwise_left_shift", "__lshift__", "prims::shift_left")
_same_name("bitwise_right_shift", "__rshift__", "prims::shift_right_arithmetic")


def _rounding(name: str) -> None:
    rule(f"{name}.default", f"prims::{name}")(lambda b, x: b.elementwise(name, x) if x.dtype in FLOATS else x)


for _name in ("ceil", "floor", "round", "trunc"):
    _rounding(_name)


@rule("abs", "prims::abs")
def absolute(b: Importer, x: Value) -> Value:
    return x if x.dtype in (DType.bool, DType.uint8) else b.elementwise("abs", x)


@rule("sign", "sgn", "prims::sign")
def sign(b: Importer, x: Value) -> Value:
    if x.dtype in FLOATS:
        return b.where(b.elementwise("isnan", x), 0, b.elementwise("sign", x))
    return b.elementwise("sign", x)


def _scaled(b: Importer, x: Operand, alpha: Any) -> Operand:
    return x if alpha == 1 else mul(b, x, alpha)


@rule("add", "prims::add")
def add(b: Importer, x: Operand, y: Operand, alpha: Any = 1) -> Value:
    return combine(b, "bitwise_or" if b.dtype is DType.bool else "add", x, _scaled(b, y, alpha))


@rule("sub", "subtract", "prims::sub")
def sub(b: Importer, x: Operand, y: Operand, alpha: Any = 1) -> Value:
    return combine(b, "sub", x, _scaled(b, y, alpha))


@rule("rsub")
def rsub(b: Importer, x: Operand, y: Operand, alpha: Any = 1) -> Value:
    return sub(b, y, x, alpha)


@rule("mul", "multiply", "prims::mul")
def mul(b: Importer, x: Operand, y: Operand) -> Value:
    return combine(b, "bitwise_and" if b.dtype is DType.bool else "mul", x, y)


@rule("div", "divide", "true_divide")
def div(b: Importer, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return combine(b, "floor_divide", x, y)
    if rounding_mode is None:
        return combine(b, "div", x, y)
    if b.dtype in FLOATS:
        return b.elementwise("trunc", combine(b, "div", x, y))
    return combine(b, "floor_divide", combine(b, "sub", x, combine(b, "fmod", x, y)), y)


rule("prims::div")(lambda b, x, y: div(b, x, y, None if b.dtype in FLOATS else "trunc"))


@rule("pow", "prims::pow")
def power(b: Importer, x: Operand, exponent: Operand) -> Value:
    base = b.scalar(x, b.dtype)
    if b.dtype is DType.bool:
        return b.elementwise("ge", base, b.scalar(exponent, DType.bool))
    if isinstance(exponent, int | float):
        if exponent in (1, 2, 3, 4):
            square = b.mul(base, base)
            return {1: base, 2: square}.get(int(exponent)) or b.mul(square, base if exponent == 3 else square)
        if root := {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent):
            return b.elementwise(root, base)
    return combine(b, "pow", base, exponent)


@rule("square")
def square(b: Importer, x: Value) -> Value:
    return power(b, x, 2)


@rule("maximum", "max.other", "prims::maximum")
def maximum(b: Importer, x: Operand, y: Operand) -> Value:
    return combine(b, "bitwise_or" if b.dtype is DType.bool else "maximum", x, y)


@rule("minimum", "min.other", "prims::minimum")
def minimum(b: Importer, x: Operand, y: Operand) -> Value:
    return combine(b, "bitwise_and" if b.dtype is DType.bool else "minimum", x, y)


def _comparison(name: str) -> None:
    def compare(b: Importer, x: Operand, y: Operand) -> Value:
        dtype = promoted(x, y)
        # A size may not fit the tensor's type.
        return combine(b, name, x, y, dtype=DType.int64 if dtype in INTEGERS and isinstance(y, shapes.Expr) else dtype)

    rule(name, f"prims::{name}", exact=True)(compare)


for _name in elementwise.COMPARISONS:
    _comparison(_name)


def _logical(name: str) -> None:
    rule(f"logical_{name}", exact=True)(lambda b, x, y: combine(b, f"bitwise_{name}", x, y, dtype=DType.bool))


for _name in ("and", "or", "xor"):
    _logical(_name)


@rule("logical_not", exact=True)
def logical_not(b: Importer, x: Value) -> Value:
    return b.elementwise(ops.NOT, b.cast(x, DType.bool))


def _float_test(name: str) -> None:
    rule(name)(lambda b, x: b.elementwise(name, x) if x.dtype in FLOATS else b.full(x.shape, False, DType.bool))


_float_test("isnan")
_float_test("isinf")


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar", "prims::where", exact=True)
def where(b: Importer, condition: Value, x: Operand, y: Operand) -> Value:
    return b.where(b.cast(condition, DType.bool), b.scalar(x, b.exact_dtype), b.scalar(y, b.exact_dtype))


@rule("masked_fill", exact=True)
def masked_fill(b: Importer, x: Value, mask: Value, value: Operand) -> Value:
    return where(b, mask, value, x)


@rule("clamp", "clip", "hardtanh", "clamp_min")
def clamp(b: Importer, x: Value, lo: Operand | None, hi: Operand | None = None) -> Value:
    x = b.cast(x, b.dtype)
    numbers = [bound for bound in (lo, hi) if isinstance(bound, int | float)]
    in_order = len(numbers) < 2 or numbers[0] <= numbers[1]
    if len(numbers) == 2 - (lo, hi).count(None) and in_order and all(n == n for n in numbers):
        return b.clamp(x, lo, hi)  # type: ignore[arg-type]
    x = x if lo is None else maximum(b, x, lo)
    return x if hi is None else minimum(b, x, hi)


rule("clamp_max")(lambda b, x, hi: clamp(b, x, None, hi))
rule("relu")(lambda b, x: b.clamp(x, 0, None))
rule("relu6")(lambda b, x: b.clamp(x, 0, 6))
rule("silu")(lambda b, x: b.elementwise(ops.SILU, x))
rule("hardswish")(lambda b, x: b.elementwise(ops.HARDSWISH, x))
rule("hardsigmoid")(lambda b, x: b.div(b.clamp(b.add(x, 3), 0, 6), 6))
rule("gelu")(lambda b, x, approximate: b.elementwise(ops.GELU, x, approximate=approximate))
rule("leaky_relu")(lambda b, x, slope: b.elementwise(ops.LEAKY_RELU, x, slope=float(slope)))


@rule("elu")
def elu(b: Importer, x: Value, alpha: float, scale: float, input_scale: float) -> Any:
    if input_scale <= 0:
        return NotImplemented
    return b.mul(b.elementwise(ops.ELU, b.mul(x, input_scale), alpha=float(alpha * input_scale)), scale / input_scale)


@rule("prelu")
def prelu(b: Importer, x: Value, slope: Value) -> Value:
    slope = b.reshape(slope, (slope.numel, *[1] * (x.rank - 2)) if x.rank > 1 else ())
    return b.add(b.clamp(x, 0, None), b.mul(b.clamp(x, None, 0), slope))


@rule("glu")
def glu(b: Importer, x: Value, axis: int) -> Value:
    value, gate = b.split(x, axis, 2)
    return b.mul(value, b.elementwise("sigmoid", gate))
