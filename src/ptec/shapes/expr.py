"""The interned expression. `algebra` builds expressions, and keeps them in a normal form."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterable
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

_INFIX = {"fadd": "+", "fmul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "le": "<=", "lt": "<", "eq": "=="}
_LONGEST_TEXT = 1000


class Expr:
    """A scalar that is known only at run time. Equal expressions are one object.

    `op` is "symbol" (args: its name), "sum" (args: pairs of a coefficient and a tuple of factors),
    or one of `algebra.FUNCTIONS` (args: its operands). `lo` and `hi` bound it, and may be infinite.
    """

    __slots__ = ("__weakref__", "args", "depth", "hi", "kind", "lo", "op", "symbols", "text")

    def __init__(self, op: str, args: tuple[Any, ...], kind: type, lo: float, hi: float) -> None:
        self.op, self.args, self.kind, self.lo, self.hi = op, args, kind, lo, hi
        self.symbols: frozenset[Expr] = frozenset((self,)) if op == "symbol" else symbols_in(args)
        self.depth: int = 1 + max((operand.depth for operand in operands_of(op, args)), default=0)
        self.text: str = _shortened(_render(op, args))

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time; test it with `is True`, or with `lower` and `upper`")

    def _apply(self, op: str, *operands: Scalar) -> Any:
        raise NotImplementedError  # Every expression is made by the algebra, whose subclass has this.

    def __add__(self, other: Scalar) -> Any:
        return self._apply("add", self, other)

    def __mul__(self, other: Scalar) -> Any:
        return self._apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Scalar) -> Any:
        return self + -other

    def __rsub__(self, other: Scalar) -> Any:
        return -self + other

    def __floordiv__(self, other: Scalar) -> Any:
        return self._apply("floordiv", self, other)

    def __rfloordiv__(self, other: Scalar) -> Any:
        return self._apply("floordiv", other, self)

    def __mod__(self, other: Scalar) -> Any:
        return self._apply("mod", self, other)

    def __rmod__(self, other: Scalar) -> Any:
        return self._apply("mod", other, self)

    def __truediv__(self, other: Scalar) -> Any:
        return self._apply("truediv", self, other)

    def __rtruediv__(self, other: Scalar) -> Any:
        return self._apply("truediv", other, self)


Number: TypeAlias = bool | int | float
Scalar: TypeAlias = Number | Expr
Dim: TypeAlias = int | Expr
Condition: TypeAlias = bool | Expr
Shape: TypeAlias = tuple[Dim, ...]

INTERNED: WeakValueDictionary[Any, Expr] = WeakValueDictionary()
_INTERNING = threading.RLock()


def interned(key: Any, made: Expr) -> Expr:
    """`made`, unless an equal expression exists, which another thread may have made just now."""
    with _INTERNING:
        return INTERNED.setdefault(key, made)


def operands_of(op: str, args: tuple[Any, ...]) -> list[Expr]:
    """The expressions directly within one."""
    if op == "sum":
        return [factor for _, factors in args for factor in factors]
    return [arg for arg in args if isinstance(arg, Expr)]


def parts_of(exprs: Iterable[Expr]) -> list[Expr]:
    """These and all expressions within them, each once, and each after its operands."""
    found = dict.fromkeys(exprs)
    pending = list(found)
    while pending:
        expr = pending.pop()
        new = [operand for operand in operands_of(expr.op, expr.args) if operand not in found]
        found.update(dict.fromkeys(new))
        pending += new
    return sorted(found, key=lambda expr: expr.depth)


def lower(value: Scalar) -> Any:
    """A number that `value` is never below."""
    return value.lo if isinstance(value, Expr) else value


def upper(value: Scalar) -> Any:
    """A number that `value` is never above."""
    return value.hi if isinstance(value, Expr) else value


def kind_of(value: Scalar) -> type:
    return value.kind if isinstance(value, Expr) else type(value)


def symbols_in(values: Iterable[object]) -> frozenset[Expr]:
    """The symbols in `values`, which may nest in tuples."""
    found: frozenset[Expr] = frozenset()
    for value in values:
        if isinstance(value, Expr):
            found |= value.symbols
        elif isinstance(value, tuple):
            found |= symbols_in(value)
    return found


def _operand(value: Scalar) -> str:
    return f"({value})" if isinstance(value, Expr) and (value.op == "sum" or value.op in _INFIX) else str(value)


def _term(coefficient: int, factors: tuple[Expr, ...]) -> str:
    shown = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
    return (" - " if coefficient < 0 else " + ") + "*".join(shown + [_operand(factor) for factor in factors])


def _shortened(text: str) -> str:
    """Text doubles with each step that mentions an operand twice. It must still tell expressions apart."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:60]}...#{hashlib.sha256(text.encode()).hexdigest()[:24]}"


def _render(op: str, args: tuple[Any, ...]) -> str:
    if op == "symbol":
        return str(args[0])
    if op == "sum":
        text = "".join(_term(*term) for term in args)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(map(_operand, args))
    return f"{op}({', '.join(map(str, args))})"
