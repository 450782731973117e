"""Arithmetic on numbers and expressions alike. Whatever the bounds decide comes back as a plain number."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

from ptec.shapes.bounds import bounds
from ptec.shapes.expr import INTERNED, Condition, Dim, Expr, Number, Scalar, interned, kind_of, lower, parts_of, upper

# What each operation means on plain numbers.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "fadd": operator.add,
    "fmul": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "le": operator.le,
    "lt": operator.lt,
    "eq": operator.eq,
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
}

Polynomial = dict[tuple[Expr, ...], int]


class _Built(Expr):
    __slots__ = ()

    def _apply(self, op: str, *operands: Scalar) -> Any:
        return apply(op, *operands)


def symbol(name: str, lo: float = -math.inf, hi: float = math.inf, kind: type = int) -> Expr:
    """The unknown of this name and range. Whoever gives it a value must check the range."""
    if kind is bool:
        lo, hi = 0, 1
    return interned((name, kind, lo, hi), _Built("symbol", (name,), kind, lo, hi))


def _intern(op: str, args: tuple[Any, ...], kind: type) -> Any:
    key = (op, args, kind)
    if (found := INTERNED.get(key)) is not None:
        return found
    lo, hi = bounds(op, args, kind)
    if lo == hi and kind is int:
        return int(lo)
    return interned(key, _Built(op, args, kind, lo, hi))


def terms_of(value: Dim) -> Polynomial:
    if not isinstance(value, Expr):
        return {(): int(value)}
    return {factors: c for c, factors in value.args} if value.op == "sum" else {(value,): 1}


def _sum(terms: Polynomial) -> Any:
    kept = sorted(((c, f) for f, c in terms.items() if c), key=lambda t: (-len(t[1]), [f.text for f in t[1]]))
    if not kept or not kept[0][1]:
        return terms.get((), 0)
    if len(kept) == 1 and kept[0][0] == 1 and len(kept[0][1]) == 1:
        return kept[0][1][0]
    return _intern("sum", tuple(kept), int)


def _add(a: Any, b: Any) -> Any:
    if float in (kind_of(a), kind_of(b)):
        return _intern("fadd", (to_float(a), to_float(b)), float)
    terms = terms_of(a)
    for factors, coefficient in terms_of(b).items():
        terms[factors] = terms.get(factors, 0) + coefficient
    return _sum(terms)


def _mul(a: Any, b: Any) -> Any:
    if float in (kind_of(a), kind_of(b)):
        return _intern("fmul", (to_float(a), to_float(b)), float)
    terms: Polynomial = {}
    for left, x in terms_of(a).items():
        for right, y in terms_of(b).items():
            factors = tuple(sorted(left + right, key=str))
            terms[factors] = terms.get(factors, 0) + x * y
    return _sum(terms)


def _divide_terms(a: Dim, b: Dim) -> tuple[Any, Any]:
    """A quotient and a rest such that a == quotient * b + rest."""
    divisor = terms_of(b)
    leading, scale = next(iter(divisor.items()))
    quotient: Polynomial = {}
    for factors, coefficient in terms_of(a).items():
        if coefficient % scale == 0 and Counter(leading) <= Counter(factors):
            quotient[tuple((Counter(factors) - Counter(leading)).elements())] = coefficient // scale
    whole = _sum(quotient)
    rest = a - whole * b
    return (whole, rest) if len(divisor) == 1 or rest == 0 else (0, a)


def _floordiv(a: Any, b: Any) -> Any:
    if float in (kind_of(a), kind_of(b)):
        return to_float(apply("floor", a / b))
    whole, rest = _divide_terms(a, b)
    if rest == 0:
        return whole
    if isinstance(b, int) and b > 0:
        if not isinstance(rest, Expr):
            return whole + rest // b
        if (common := math.gcd(b, *terms_of(rest).values())) > 1:
            return whole + (rest // common) // (b // common)
        if rest.op == "floordiv" and isinstance(rest.args[1], int) and rest.args[1] > 0:
            return whole + rest.args[0] // (rest.args[1] * b)
    return whole + _intern("floordiv", (rest, b), int)


def _mod(a: Any, b: Any) -> Any:
    if float in (kind_of(a), kind_of(b)):
        return a - (a // b) * b
    rest = _divide_terms(a, b)[1]
    quotient = rest // b
    return _intern("mod", (rest, b), int) if isinstance(quotient, Expr) else rest - quotient * b


def _extreme(op: str, a: Any, b: Any) -> Any:
    if float in (kind_of(a), kind_of(b)):
        return _intern(op, (to_float(a), to_float(b)), float)
    if less_equal(a, b) is True:
        return a if op == "min" else b
    if less_equal(b, a) is True:
        return b if op == "min" else a
    return _intern(op, tuple(sorted((a, b), key=str)), int)


def _compare(op: str, a: Any, b: Any) -> Any:
    if float in (kind_of(a), kind_of(b)):  # Either may be NaN, so bounds decide nothing.
        return _intern(op, (to_float(a), to_float(b)), bool)
    gap = b - a
    lo, hi = lower(gap), upper(gap)
    if op == "eq":
        if lo > 0 or hi < 0 or lo == hi:
            return lo == 0
    elif FUNCTIONS[op](0, lo) == FUNCTIONS[op](0, hi):
        return FUNCTIONS[op](0, lo)
    return _intern(op, (a, b), bool)


def _to_integer(op: str, a: Expr) -> Any:
    if a.kind is not float:
        return a
    # Sizes scaled by a whole number pass through floats, as in `interpolate`.
    if a.op == "float":
        return a.args[0]
    if a.op == "fmul" and all(arg.op == "float" if isinstance(arg, Expr) else arg.is_integer() for arg in a.args):
        return product(apply("trunc", arg) for arg in a.args)
    return _intern(op, (a,), int)


def _select(condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Expr):
        return a if condition else b
    if float in (kind_of(a), kind_of(b)):
        a, b = to_float(a), to_float(b)
    if a is True and b is False:
        return condition
    return a if a == b else _intern("select", (condition, a, b), kind_of(a))


def _as_number(value: Scalar) -> Any:
    """Conditions count as 0 and 1 in arithmetic."""
    return select(value, 1, 0) if kind_of(value) is bool else value  # type: ignore[arg-type]


@lru_cache(maxsize=8192, typed=True)
def apply(op: str, *operands: Any) -> Any:
    """The result of one of `FUNCTIONS`."""
    if not any(isinstance(operand, Expr) for operand in operands):
        return FUNCTIONS[op](*operands)
    if op == "select":
        return _select(*operands)
    if op == "not":
        [condition] = operands
        return condition.args[0] if condition.op == "not" else _intern("not", operands, bool)
    numbers = tuple(map(_as_number, operands))
    match op:
        case "add" | "fadd":
            return _add(*numbers)
        case "mul" | "fmul":
            return _mul(*numbers)
        case "floordiv":
            return _floordiv(*numbers)
        case "mod":
            return _mod(*numbers)
        case "truediv":
            return _intern(op, tuple(map(to_float, numbers)), float)
        case "min" | "max":
            return _extreme(op, *numbers)
        case "le" | "lt" | "eq":
            return _compare(op, *numbers)
        case "float":
            return numbers[0] if kind_of(numbers[0]) is float else _intern(op, numbers, float)
    return _to_integer(op, *numbers)


def to_float(value: Scalar) -> Any:
    return apply("float", value)


def minimum(a: Scalar, b: Scalar) -> Any:
    return apply("min", a, b)


def maximum(a: Scalar, b: Scalar) -> Any:
    return apply("max", a, b)


def ceil_div(a: Dim, b: Dim) -> Any:
    return (a + b - 1) // b


def product(values: Iterable[Dim]) -> Any:
    return reduce(operator.mul, values, 1)


def less(a: Scalar, b: Scalar) -> Any:
    return apply("lt", a, b)


def less_equal(a: Scalar, b: Scalar) -> Any:
    return apply("le", a, b)


def equal(a: Scalar, b: Scalar) -> Any:
    return apply("eq", a, b)


def negate(condition: Condition) -> Any:
    return apply("not", condition)


def select(condition: Condition, a: Scalar, b: Scalar) -> Any:
    return apply("select", condition, a, b)


def all_of(*conditions: Condition) -> Any:
    return reduce(lambda a, b: select(a, b, False), conditions, True)


def any_of(*conditions: Condition) -> Any:
    return reduce(lambda a, b: select(a, True, b), conditions, False)


def same(a: Dim, b: Dim) -> bool:
    """Whether the two are equal on every call."""
    return a == b or equal(a, b) is True


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return a == b or (len(a) == len(b) and all(map(same, a, b)))


def substitute(value: Scalar, values: Mapping[Expr, Scalar]) -> Any:
    """`value` with some of its symbols replaced."""
    if not isinstance(value, Expr):
        return value
    done: dict[Any, Any] = {}
    for expr in parts_of([value]):
        if expr.op == "symbol":
            done[expr] = values.get(expr, expr)
        elif expr.op == "sum":
            done[expr] = sum(c * product(done[factor] for factor in factors) for c, factors in expr.args)
        else:
            done[expr] = apply(expr.op, *(done.get(arg, arg) for arg in expr.args))
    return done[value]


def evaluate(value: Any, values: Mapping[Expr, Number]) -> Any:
    """`value` with every expression in it, in tuples too, replaced by its number."""
    if type(value) is tuple:
        return tuple(evaluate(item, values) for item in value)
    return substitute(value, values)
