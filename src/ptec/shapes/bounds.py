"""Sound bounds of expressions: by intervals, then by trying every case where intervals may be loose."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from ptec.shapes.expr import Expr, Scalar, lower, operands_of, parts_of, symbols_in, upper

Interval = tuple[Any, Any]

ANYTHING: Interval = (-math.inf, math.inf)
_MOST_CASES = 1 << 16
_LARGEST_EXACT = 1 << 52  # Cases are tried in 64-bit arithmetic, which must not overflow or round.


def _corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    values = [function(x, y) for x in a for y in b]
    return ANYTHING if any(isinstance(v, float) and math.isnan(v) for v in values) else (min(values), max(values))


def multiply(a: Interval, b: Interval) -> Interval:
    return _corners(lambda x, y: x * y if x and y else 0, a, b)


def _floordiv(x: Any, y: Any) -> Any:
    if math.isinf(x):
        return x if y > 0 else -x
    if math.isinf(y):
        return 0 if x == 0 or (x > 0) == (y > 0) else -1
    return x // y


def _rounded(function: Callable[[float], int]) -> Callable[[Interval], Interval]:
    return lambda a: (a[0] if math.isinf(a[0]) else function(a[0]), a[1] if math.isinf(a[1]) else function(a[1]))


def _quotient(a: Interval, b: Interval) -> Interval:
    if b[0] >= 0:  # A zero divisor is stopped by a guard.
        return _corners(_floordiv, a, (max(b[0], 1), b[1]))
    most = max(abs(a[0]), abs(a[1]))
    return -most, most


def _remainder(a: Interval, b: Interval) -> Interval:
    if b[0] >= 0:
        return 0, min(b[1] - 1, a[1]) if a[0] >= 0 else b[1] - 1
    return b[0] + 1, max(0, b[1] - 1)


_RULES: dict[str, Callable[..., Interval]] = {
    "fadd": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "fmul": multiply,
    "truediv": lambda a, b: _corners(lambda x, y: x / y, a, b) if b[0] > 0 or b[1] < 0 else ANYTHING,
    "floordiv": _quotient,
    "mod": _remainder,
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "float": lambda a: a,
    "floor": _rounded(math.floor),
    "ceil": _rounded(math.ceil),
    "trunc": _rounded(math.trunc),
    "round": _rounded(round),
    "select": lambda _, a, b: (min(a[0], b[0]), max(a[1], b[1])),
}


def _interval(value: Scalar) -> Interval:
    return lower(value), upper(value)


def _sum_interval(terms: Iterable[tuple[int, tuple[Expr, ...]]]) -> Interval:
    lo = hi = 0
    for coefficient, factors in terms:
        term: Interval = (coefficient, coefficient)
        for factor in factors:
            term = multiply(term, _interval(factor))
        lo, hi = lo + term[0], hi + term[1]
    return lo, hi


def _all_cases(op: str, args: tuple[Any, ...], cases: dict[Expr, Any]) -> Any:
    """The expression's value for every combination of its symbols, or None if that cannot be trusted."""
    for part in parts_of(operands_of(op, args)):
        if part not in cases:
            is_small = max(abs(part.lo), abs(part.hi)) < _LARGEST_EXACT
            cases[part] = _from_operands(part.op, part.args, cases) if is_small else None
        if cases[part] is None:
            return None
    return _from_operands(op, args, cases)


def _from_operands(op: str, args: tuple[Any, ...], cases: dict[Expr, Any]) -> Any:
    import numpy as np  # Reading a file needs shapes but not NumPy, which is slow to import.

    if op == "sum":
        return sum(coefficient * math.prod(cases[f] for f in factors) for coefficient, factors in args)
    values = [cases[arg] if isinstance(arg, Expr) else arg for arg in args]
    if op in ("floordiv", "mod", "truediv") and np.any(values[1] == 0):
        return None
    names = {"fadd": "add", "fmul": "multiply", "truediv": "divide", "floordiv": "floor_divide", "min": "minimum",
             "max": "maximum", "float": "float64", "round": "rint", "select": "where", "le": "less_equal",
             "lt": "less", "eq": "equal", "not": "logical_not"}  # fmt: skip
    return getattr(np, names.get(op, op))(*values)


def _exact(op: str, args: tuple[Any, ...], symbols: frozenset[Expr]) -> Interval | None:
    if any(s.kind is not int for s in symbols) or math.prod(s.hi - s.lo + 1 for s in symbols) > _MOST_CASES:
        return None
    import numpy as np

    grids = np.meshgrid(*(np.arange(s.lo, s.hi + 1) for s in symbols), sparse=True)
    values = _all_cases(op, args, dict(zip(symbols, grids, strict=True)))
    return None if values is None else (int(values.min()), int(values.max()))


def bounds(op: str, args: tuple[Any, ...], kind: type) -> Interval:
    """Bounds of the expression that `op` and `args` would make."""
    if kind is bool:
        return 0, 1
    lo, hi = _sum_interval(args) if op == "sum" else _RULES[op](*map(_interval, args))
    symbols = symbols_in(args)
    mentions = sum(len(operand.symbols) for operand in operands_of(op, args))
    # Intervals treat each mention of a symbol as independent, so `n - n // 2` would seem to go below zero.
    if kind is int and mentions > len(symbols) and max(abs(lo), abs(hi)) < _LARGEST_EXACT:
        return _exact(op, args, symbols) or (lo, hi)
    return lo, hi
