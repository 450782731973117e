"""Telling the model's own run-time checks from those that only come of how it was traced.

Export traces as if no size were under 2. Once it has equated a data-dependent `u` with such a size, or learnt that
`u` is at least such a size, it records `u >= 2`. Calls with a size of 1 must work all the same.
"""

import operator
from typing import Any

import sympy
import torch
from torch import fx

ASSERT = torch.ops.aten._assert_scalar.default


def _recorded(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def _is_floor(relation: Any, unknown: sympy.Expr, floor: int) -> bool:
    """Whether `relation` says just that `unknown` is at least `floor`."""
    holds = [relation.xreplace({unknown: sympy.Integer(n)}) for n in (floor - 1, floor, floor + 1)]
    return holds == [sympy.false, sympy.true, sympy.true]


def _comes_from_tracing(comparison: fx.Node, conditions: list[sympy.Basic]) -> bool:
    value, floor = _recorded(comparison.args[0]), comparison.args[-1]
    if comparison.target is not operator.ge or not isinstance(value, torch.SymInt) or not isinstance(floor, int):
        return False
    env, unknown = value.node.shape_env, value.node.expr
    asked = [env.replace(check.expr) for checks in env.deferred_runtime_asserts.values() for check in checks]
    if any(_is_floor(check, unknown, floor) for check in asked):
        return False
    if not any(map(env.is_unbacked_symint, unknown.free_symbols)):
        return floor == 2

    def as_traced(condition: sympy.Basic) -> Any:
        sizes = [symbol for symbol in condition.free_symbols if not env.is_unbacked_symint(symbol)]
        return sizes and condition.xreplace({size: max(env.var_to_range[size].lower, 2) for size in sizes})

    related = [as_traced(condition) for condition in conditions if unknown in condition.free_symbols]
    return any(relation != [] and _is_floor(relation, unknown, floor) for relation in related)


def sort_checks(graph: fx.Graph) -> tuple[list[sympy.Basic], dict[fx.Node, sympy.Expr]]:
    """What the model checks, and the checks that tracing added, each with the value that it sets a floor to."""
    tests = {check: check.args[0] for check in graph.find_nodes(op="call_function", target=ASSERT)}
    conditions = {c: _recorded(t).node.expr for c, t in tests.items() if isinstance(_recorded(t), torch.SymBool)}
    added = {
        check: _recorded(test.args[0]).node.expr
        for check, test in tests.items()
        if isinstance(test, fx.Node) and _comes_from_tracing(test, list(conditions.values()))
    }
    return [condition for check, condition in conditions.items() if check not in added], added
