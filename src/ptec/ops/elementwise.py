"""Operations on each element. Operands share one element type, and broadcast as in NumPy."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ptec.dtypes import DType
from ptec.ir import NoAttributes, Op, TensorType, Trait, Value
from ptec.ir.graph import Attrs
from ptec.ops.attributes import Cast, Clamp, Elu, Gelu, LeakyRelu
from ptec.ops.weight import to_torch
from ptec.shapes import Dim, Expr, Shape, upper

BY_NAME: dict[str, Op] = {}


def stands_for_one(size: Dim, other: Dim) -> bool:
    """Whether `size` is broadcast to `other` as a 1, like that of `x[:1]`, which is 1 unless `x` is empty."""
    return isinstance(size, Expr) and size.hi == 1 < upper(other)


def broadcast_shape(*shapes: Shape) -> Shape:
    """Sizes other than 1 are taken to agree: `Builder.elementwise` guards those that might not."""
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if dim != 1 and (result[axis] == 1 or isinstance(dim, int) or stands_for_one(result[axis], dim)):
                result[axis] = dim
    return tuple(result)


def _define(
    name: str, attributes: Callable[..., Attrs], evaluate: Callable[..., Any], result: DType | None = None
) -> Op[Attrs]:
    def infer(*xs: Value, **attrs: Any) -> TensorType:
        return TensorType(result or attrs.get("dtype", xs[-1].dtype), broadcast_shape(*(x.shape for x in xs)))

    BY_NAME[name] = op = Op(name, attributes, infer, evaluate, Trait.ELEMENTWISE)
    return op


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
    _define(_name, NoAttributes, getattr(torch, _name))
for _name in (*COMPARISONS, "isnan", "isinf", "logical_not"):
    _define(_name, NoAttributes, getattr(torch, _name), DType.bool)

ADD, SUB, MUL, DIV = (BY_NAME[name] for name in ("add", "sub", "mul", "div"))
AND, OR, NOT = (BY_NAME[name] for name in ("bitwise_and", "bitwise_or", "logical_not"))
WHERE = _define("where", NoAttributes, torch.where)
CAST = _define("cast", Cast, lambda x, *, dtype, implicit: x.to(to_torch(dtype)))
CLAMP = _define("clamp", Clamp, lambda x, *, lo, hi: x.clamp(lo, hi))
GELU = _define("gelu", Gelu, functional.gelu)
SILU = _define("silu", NoAttributes, functional.silu)
HARDSWISH = _define("hardswish", NoAttributes, functional.hardswish)
LEAKY_RELU = _define("leaky_relu", LeakyRelu, lambda x, *, slope: functional.leaky_relu(x, slope))
ELU = _define("elu", Elu, functional.elu)
