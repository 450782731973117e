"""Python's operators on sizes and other scalars, by the names they have in a traced graph."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from ptec import shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.symbolic import power
from ptec.ops import Builder
from ptec.shapes import Expr, apply


def _logical(on_conditions: Callable[..., Any], on_integers: Callable[..., Any]) -> Callable[..., Any]:
    def run(a: Any, b: Any) -> Any:
        if shapes.kind_of(a) is bool and shapes.kind_of(b) is bool:
            return on_conditions(a, b)
        if isinstance(a, Expr) or isinstance(b, Expr):
            raise UnsupportedError("the runtime has no bitwise operations on scalars")
        return on_integers(a, b)

    return run


def _round(a: Any, digits: int | None = None) -> Any:
    return apply("round", a) if digits is None else apply("round", a * 10.0**digits) / 10.0**digits


SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg")},
    **{name: partial(apply, name) for name in ("floor", "ceil", "trunc", "lt", "le", "eq")},
    **dict.fromkeys(("sym_min", "min"), lambda *operands: reduce(shapes.minimum, operands)),
    **dict.fromkeys(("sym_max", "max"), lambda *operands: reduce(shapes.maximum, operands)),
    **dict.fromkeys(("sym_float", "float"), shapes.to_float),
    **dict.fromkeys(("sym_int", "int"), partial(apply, "trunc")),
    **dict.fromkeys(("sym_not", "not_"), shapes.negate),
    "pos": lambda a: a,
    "abs": lambda a: shapes.maximum(a, -a),
    "pow": power,
    "round": _round,
    "lshift": lambda a, b: a * power(2, b),
    "rshift": lambda a, b: a // power(2, b),
    "ne": lambda a, b: shapes.negate(shapes.equal(a, b)),
    "gt": lambda a, b: shapes.less(b, a),
    "ge": lambda a, b: shapes.less_equal(b, a),
    "and_": _logical(shapes.all_of, operator.and_),
    "or_": _logical(shapes.any_of, operator.or_),
    "sym_ite": shapes.select,
    "sym_sum": lambda *terms: sum(terms[0] if isinstance(terms[0], list | tuple) else terms),
}

_OF_FLOATS = ("sqrt", "log2", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")
# The operations on tensors that stand in where the runtime has none on scalars.
_ON_TENSORS = {
    **{f"{prefix}sym_{name}": name for name in _OF_FLOATS for prefix in ("", "_")},
    **{name: f"bitwise_{name.rstrip('_')}" for name in ("and_", "or_", "xor")},
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "pow": "pow",
}


def call_scalar(b: Builder, name: str, operands: Sequence[Any]) -> Any:
    try:
        if name in SCALAR_FUNCTIONS:
            return SCALAR_FUNCTIONS[name](*operands)
    except UnsupportedError:
        if name not in _ON_TENSORS:
            raise
    if name not in _ON_TENSORS:
        raise UnsupportedError("the runtime has nothing like it")
    kinds = set(map(shapes.kind_of, operands))
    is_float = _ON_TENSORS[name] in _OF_FLOATS or float in kinds
    exact_dtype = DType.bool if kinds == {bool} else DType.int64
    dtype = DType.float64 if is_float else exact_dtype
    result = b.elementwise(_ON_TENSORS[name], *(b.scalar(x, dtype) for x in operands))
    is_root = _ON_TENSORS[name] == "sqrt" or (name == "pow" and operands[1] == 0.5)
    if is_root and shapes.lower(operands[0]) >= 0:  # So that a size that is made of it has a bound.
        return b.item(result, 0, math.sqrt(shapes.upper(operands[0])))
    return b.item(result)
