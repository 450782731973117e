"""PyTorch's symbolic scalars, converted from sympy once."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import sympy
import torch

from ptec import shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.ir import TensorType
from ptec.ops import from_torch
from ptec.shapes import Condition, Expr, Scalar, apply
from ptec.shapes.algebra import terms_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LARGEST_SQUARE = 1 << 14


def power(base: Scalar, exponent: Scalar) -> Any:
    if not isinstance(base, Expr) and not isinstance(exponent, Expr):
        return base**exponent
    if isinstance(exponent, Expr) or exponent != int(exponent):
        raise UnsupportedError(f"the runtime cannot compute the scalar {base} ** {exponent}; make it a tensor first")
    result = shapes.product([base] * abs(int(exponent)))  # type: ignore[list-item]
    if exponent < 0:
        return 1 / result
    return shapes.to_float(result) if isinstance(exponent, float) else result


def _whole_root(expr: sympy.Basic) -> sympy.Basic | None:
    """The `n` of `int(sqrt(n))`."""
    for names in (("TruncToInt", "FloorToInt"), ("OpaqueUnaryFn_sqrt",), ("ToFloat",)):
        if type(expr).__name__ not in names:
            return None
        [expr] = expr.args
    return expr


def _integer_root(n: Scalar) -> Any:
    """The count of squares up to `n`."""
    if shapes.lower(n) < 0 or shapes.upper(n) > _LARGEST_SQUARE:
        raise UnsupportedError(f"the square root of {n} cannot be a size; it may exceed {_LARGEST_SQUARE}")
    return sum(shapes.minimum(n // root**2, 1) for root in range(1, math.isqrt(shapes.upper(n)) + 1))


def _folding(op: str) -> Callable[..., Any]:
    return lambda *operands: reduce(partial(apply, op), operands)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _folding("add"),
    "Mul": _folding("mul"),
    "Min": _folding("min"),
    "Max": _folding("max"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), partial(apply, "floordiv")),
    **dict.fromkeys(("Mod", "PythonMod"), partial(apply, "mod")),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), partial(apply, "truediv")),
    **dict.fromkeys(("FloorToInt", "floor"), partial(apply, "floor")),
    **dict.fromkeys(("CeilToInt", "ceiling"), partial(apply, "ceil")),
    "TruncToInt": partial(apply, "trunc"),
    "RoundToInt": partial(apply, "round"),
    "ToFloat": shapes.to_float,
    "Abs": lambda a: shapes.maximum(a, -a),
    "Identity": lambda a: a,
    "Equality": shapes.equal,
    "Unequality": lambda a, b: shapes.negate(shapes.equal(a, b)),
    "LessThan": shapes.less_equal,
    "StrictLessThan": shapes.less,
    "GreaterThan": lambda a, b: shapes.less_equal(b, a),
    "StrictGreaterThan": lambda a, b: shapes.less(b, a),
    "And": shapes.all_of,
    "Or": shapes.any_of,
    "Not": shapes.negate,
    "Where": shapes.select,
    "ExprCondPair": lambda value, condition: (value, condition),
    "Piecewise": lambda *cases: reduce(lambda rest, c: shapes.select(c[1], c[0], rest), cases[-2::-1], cases[-1][0]),
}


def range_of(interval: Any) -> tuple[Any, Any]:
    """The ends of one of PyTorch's ValueRanges."""
    lo, hi = (int(end) if isinstance(end, sympy.Integer) else None for end in (interval.lower, interval.upper))
    return -math.inf if lo is None else lo, math.inf if hi is None or hi >= 2**62 else hi


def _grows(size: Scalar) -> bool:
    """Whether `size` never falls as its symbols rise, so that it can be 0 or 1 only at their low end."""
    if not isinstance(size, Expr) or size.op == "symbol":
        return True
    if size.op == "sum":
        return all(not factors or (c > 0 and all(map(_grows, factors))) for c, factors in size.args)
    if size.op in ("min", "max", "float", "floor", "ceil", "trunc", "round"):
        return all(map(_grows, size.args))
    is_scaled = size.op in ("floordiv", "truediv", "fmul")
    return is_scaled and not isinstance(size.args[1], Expr) and size.args[1] > 0 and _grows(size.args[0])


def holds_from_two(condition: Condition) -> bool:
    """Whether `condition` follows from PyTorch's habit of tracing as if no size were 0 or 1."""
    if not isinstance(condition, Expr):
        return condition
    if condition.op == "not" and condition.args[0].op == "eq":
        size, number = sorted(condition.args[0].args, key=lambda side: not isinstance(side, Expr))
        if number in (0, 1) and _grows(size):
            return True
    larger = {s: shapes.symbol(s.text, 2, s.hi) for s in condition.symbols if 0 <= s.lo < 2 <= s.hi}
    return shapes.substitute(condition, larger) is True


class Symbols:
    """What the symbols of one traced graph stand for, and what the graph says of their ranges."""

    def __init__(self, ranges: dict[sympy.Expr, Any] | None = None) -> None:
        self.known: dict[sympy.Basic, Any] = {}
        self.ranges = ranges or {}
        self.checks: list[sympy.Basic] = []

    def convert(self, value: Any) -> Any:
        """Raises UnsupportedError for a symbol that is not known yet."""
        expr = value.node.expr if isinstance(value, SYMBOLIC) else value
        if not isinstance(expr, sympy.Basic):
            return expr
        if expr not in self.known:
            self.known[expr] = self._convert(expr)
        return self.known[expr]

    def _convert(self, expr: sympy.Basic) -> Any:
        if isinstance(expr, sympy.logic.boolalg.BooleanAtom):
            return bool(expr)
        if isinstance(expr, sympy.Number):
            return int(expr) if expr.is_Integer else float(expr)
        if (square := _whole_root(expr)) is not None:
            return _integer_root(self.convert(square))
        if (function := _FUNCTIONS.get(type(expr).__name__)) is None:
            raise UnsupportedError(f"the size {expr} cannot be computed at run time")
        return function(*map(self.convert, expr.args))

    def knows(self, expr: sympy.Basic) -> bool:
        return all(symbol in self.known for symbol in expr.free_symbols)

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        dtype: DType = from_torch(tensor.dtype)
        return TensorType(dtype, tuple(map(self.convert, tensor.shape)))

    def checked_range(self, unknown: sympy.Symbol) -> tuple[Any, Any]:
        """The range that the model's checks give to an integer that depends on data."""
        lo, hi = range_of(self.ranges[unknown]) if unknown in self.ranges else (-math.inf, math.inf)
        probe = shapes.symbol("?")
        for check in (c for c in self.checks if unknown in c.free_symbols):
            trial = Symbols()
            trial.known = self.known | {unknown: probe}
            if trial.knows(check) and isinstance(check, sympy.Rel):
                least, most = solved(trial.convert(check), probe)
                lo, hi = max(lo, least), min(hi, most)
        return lo, hi if hi < math.inf else self._factor_limit(unknown)

    def _factor_limit(self, unknown: sympy.Symbol) -> Any:
        """In `height * width + rest == rows`, no factor passes `rows`, unless another is 0 and the piece is empty."""
        limits = [math.inf]
        for check in (c for c in self.checks if isinstance(c, sympy.Eq) and unknown in c.free_symbols):
            for total, pieces in (check.args, check.args[::-1]):
                symbols = pieces.free_symbols
                are_sizes = all(s in self.ranges and self.ranges[s].lower >= 0 for s in symbols)
                is_sum = symbols and pieces.is_polynomial() and min(sympy.Poly(pieces, *symbols).coeffs()) > 0
                if unknown in symbols and self.knows(total) and are_sizes and is_sum:
                    limits.append(shapes.upper(self.convert(total)))
        return min(limits)


def solved(condition: Condition, unknown: Expr) -> tuple[Any, Any]:
    """The range of `unknown` in which a comparison that is linear in it can hold."""
    if isinstance(condition, Expr) and condition.op in ("le", "lt", "eq") and shapes.kind_of(condition.args[0]) is int:
        least_gap = 1 if condition.op == "lt" else 0
        gap = condition.args[1] - condition.args[0] - least_gap
        slope = terms_of(gap).get((unknown,), 0)
        if condition.op == "eq" and slope > 0:
            gap, slope = -gap, -slope
        most = shapes.upper(gap - slope * unknown)
        if slope and math.isfinite(most):
            return (-math.inf, most // -slope) if slope < 0 else (-(most // slope), math.inf)
    return -math.inf, math.inf
