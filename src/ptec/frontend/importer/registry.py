"""The table of our lowering rules, by ATen operator."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    lower: Callable[..., Any]
    exact: bool
    costly: bool = False


RULES: dict[str, list[Rule]] = {}


def rule(*names: str, exact: bool = False, costly: bool = False) -> Callable[[_Function], _Function]:
    """Registers a rule for operators ("add", "prims::add") or for single overloads ("add.Tensor", "max.default").

    A rule takes the Importer, then the arguments of the schema with defaults filled in, and returns the results.
    It may return NotImplemented, or raise UnsupportedError, to let the next way be tried. Half-precision operands
    are widened to float32 first, unless the rule is `exact`. Results are cast to the types that eager gives.
    A `costly` rule builds loops or long formulas, so a call on constants is left to PyTorch at compile time.
    """

    def register(function: _Function) -> _Function:
        for name in names:
            RULES.setdefault(name if "::" in name else f"aten::{name}", []).append(Rule(function, exact, costly))
        return function

    return register


def rules_for(name: str, overload: str) -> list[Rule]:
    return RULES.get(f"{name}.{overload or 'default'}", []) + RULES.get(name, [])
