"""Python's operators on the tensors of the IR, so that a rule can read like the formula that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.ir import Value
from ptec.ops import Builder
from ptec.shapes import Scalar


def _method(name: str, reflected: bool = False) -> Callable[..., Term]:
    def apply(self: Term, *others: Term | Scalar) -> Term:
        operands = [self.value, *map(_plain, others)]
        return Term(self.b, self.b.elementwise(name, *(operands[::-1] if reflected else operands)))

    return apply


def _plain(x: Term | Scalar) -> Value | Scalar:
    return x.value if isinstance(x, Term) else x


class Term:
    """A tensor, with the builder that operations on it are added to. Numbers take the tensor's type."""

    def __init__(self, b: Builder, value: Value) -> None:
        self.b, self.value = b, value

    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("mul")
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", reflected=True)
    __pow__, __rpow__ = _method("pow"), _method("pow", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_method, ("lt", "le", "gt", "ge"))
    __and__, __or__, __invert__ = map(_method, ("bitwise_and", "bitwise_or", "logical_not"))
    __abs__, __neg__ = map(_method, ("abs", "neg"))
    eq, ne, isnan, isinf, maximum, minimum = map(_method, ("eq", "ne", "isnan", "isinf", "maximum", "minimum"))
    exp, log, log1p, log2, sqrt, erf = map(_method, ("exp", "log", "log1p", "log2", "sqrt", "erf"))
    sin, tan, tanh, floor, round, sign = map(_method, ("sin", "tan", "tanh", "floor", "round", "sign"))

    def choose(self, then: Term | Scalar, otherwise: Term | Scalar) -> Term:
        """Picks by this mask. At least one of the two is a Term."""
        return Term(self.b, self.b.where(self.value, _plain(then), _plain(otherwise)))

    def clamp(self, lo: float | None, hi: float | None) -> Term:
        return Term(self.b, self.b.clamp(self.value, lo, hi))

    def to(self, dtype: DType) -> Term:
        return Term(self.b, self.b.cast(self.value, dtype))

    def polynomial(self, coefficients: Sequence[float]) -> Term:
        """The constant coefficient comes first."""
        result = self * coefficients[-1] + coefficients[-2]
        for coefficient in coefficients[-3::-1]:
            result = result * self + coefficient
        return result


Formula = Callable[..., Term]


def formula(*names: str, tensors: int = 1, precise: bool = False) -> Callable[[Formula], Formula]:
    """Registers a function of Terms as a rule. Its first `tensors` arguments come in the result's type.

    A `precise` one is computed in float64, so that it need not take care over rounding.
    """

    def register(function: Formula) -> Formula:
        @wraps(function)
        def lower(b: Importer, *args: Any, **kwargs: Any) -> Value:
            terms = [Term(b, b.scalar(x, DType.float64 if precise else b.dtype)) for x in args[:tensors]]
            return function(*terms, *args[tensors:], **kwargs).value

        rule(*names, costly=precise)(lower)
        return function

    return register
