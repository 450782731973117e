"""Operations on each element. Operands share one element type, and broadcast as in NumPy."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ptec.dtypes import DType
from ptec.ir import Op, TensorType, Trait, Value
from ptec.ops.weight import to_torch
from ptec.shapes import Dim, Shape

BY_NAME: dict[str, Op] = {}


def broadcast_shape(*shapes: Shape) -> Shape:
    """Sizes other than 1 are taken to agree: `Builder.elementwise` guards those that might not."""
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if dim != 1 and (result[axis] == 1 or isinstance(dim, int)):
                result[axis] = dim
    return tuple(result)


def _define(name: str, evaluate: Callable[..., Any] | None = None, result: DType | None = None) -> Op:
    def infer(*xs: Value, **attrs: Any) -> TensorType:
        return TensorType(result or attrs.get("dtype", xs[-1].dtype), broadcast_shape(*(x.shape for x in xs)))

    BY_NAME[name] = Op(name, infer, evaluate or getattr(torch, name), Trait.ELEMENTWISE)
    return BY_NAME[name]


FLOAT_UNARY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp", "expm1", "log", "log10"),
    *("log1p", "log2", "reciprocal", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh"),
)
UNARY = (*FLOAT_UNARY, "abs", "neg", "sign", "ceil", "floor", "round", "trunc", "bitwise_not")
BINARY = (
    *("add", "sub", "mul", "div", "pow", "atan2", "fmod", "remainder", "floor_divide", "minimum", "maximum"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

for _name in UNARY + BINARY:
    _define(_name)
for _name in (*COMPARISONS, "isnan", "isinf", "logical_not"):
    _define(_name, result=DType.bool)

ADD, SUB, MUL, DIV = (BY_NAME[name] for name in ("add", "sub", "mul", "div"))
AND, OR, NOT = (BY_NAME[name] for name in ("bitwise_and", "bitwise_or", "logical_not"))
WHERE = _define("where")
# An implicit cast only rounds a result that was computed in a wider type, and so may be skipped.
CAST = _define("cast", lambda x, *, dtype, implicit: x.to(to_torch(dtype)))
CLAMP = _define("clamp", lambda x, *, lo, hi: x.clamp(lo, hi))  # Either bound may be None.
GELU = _define("gelu", functional.gelu)
SILU = _define("silu", functional.silu)
HARDSWISH = _define("hardswish", functional.hardswish)
LEAKY_RELU = _define("leaky_relu", lambda x, *, slope: functional.leaky_relu(x, slope))
ELU = _define("elu", functional.elu)
