"""Telling the model's own run-time checks from those that only come of how it was traced.

Export traces as if no size were under 2. Once it has equated a data-dependent `u` with such a size, or learnt that
`u` is at least such a size, it records `u >= 2`. Calls with a size of 1 must work all the same.
Only the process that exported knows which is which, so `ptec.export` writes it into each check's message.
"""

import operator
from typing import Any

import sympy
import torch
from torch import fx

ASSERT = torch.ops.aten._assert_scalar.default
_ASSUMED = "Export assumed this floor, and the model does not need it"
_ASKED = "The model checks this floor"


def _recorded(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def _is_floor(relation: Any, unknown: sympy.Expr, floor: int) -> bool:
    """Whether `relation` says just that `unknown` is at least `floor`."""
    holds = [relation.xreplace({unknown: sympy.Integer(n)}) for n in (floor - 1, floor, floor + 1)]
    return holds == [sympy.false, sympy.true, sympy.true]


def _floor(check: fx.Node) -> tuple[torch.SymInt, int] | None:
    """The integer that the check holds to a least value, and that value."""
    test = check.args[0]
    if not isinstance(test, fx.Node) or test.target is not operator.ge:
        return None
    value, floor = _recorded(test.args[0]), test.args[-1]
    return (value, floor) if isinstance(value, torch.SymInt) and isinstance(floor, int) else None


def _comes_from_tracing(check: fx.Node, conditions: list[sympy.Basic]) -> bool:
    if not (found := _floor(check)) or str(check.args[1]).startswith(_ASKED):
        return False
    if check.args[1] == _ASSUMED:
        return True
    value, floor = found
    env, unknown = value.node.shape_env, value.node.expr
    asked = [env.replace(fact.expr) for facts in env.deferred_runtime_asserts.values() for fact in facts]
    if any(_is_floor(fact, unknown, floor) for fact in asked if fact.free_symbols == unknown.free_symbols):
        return False
    if not any(map(env.is_unbacked_symint, unknown.free_symbols)):
        return floor == 2

    def as_traced(condition: sympy.Basic) -> Any:
        sizes = [symbol for symbol in condition.free_symbols if not env.is_unbacked_symint(symbol)]
        least = {size: max(env.var_to_range[size].lower, 2) for size in sizes}
        return condition.xreplace(least) if sizes else None

    related = [as_traced(condition) for condition in conditions if unknown in condition.free_symbols]
    return any(relation is not None and _is_floor(relation, unknown, floor) for relation in related)


def sort_checks(graph: fx.Graph) -> tuple[list[sympy.Basic], dict[fx.Node, sympy.Expr]]:
    """What the model checks, and the checks that tracing added, each with the value that it sets a floor to."""
    tests = {check: check.args[0] for check in graph.find_nodes(op="call_function", target=ASSERT)}
    conditions = {c: _recorded(t).node.expr for c, t in tests.items() if isinstance(_recorded(t), torch.SymBool)}
    added = {
        check: _recorded(check.all_input_nodes[0].args[0]).node.expr
        for check in tests
        if _comes_from_tracing(check, list(conditions.values()))
    }
    return [condition for check, condition in conditions.items() if check not in added], added


def label_floors(root: fx.GraphModule) -> None:
    for module in root.modules():
        if isinstance(module, fx.GraphModule):
            added = sort_checks(module.graph)[1]
            floors = list(filter(_floor, module.graph.find_nodes(op="call_function", target=ASSERT)))
            for check in floors:
                if check in added:
                    check.update_arg(1, _ASSUMED)
                elif str(check.args[1]).startswith("Runtime assertion failed"):
                    check.update_arg(1, f"{_ASKED}: {check.args[1]}")
            if floors:
                module.recompile()


def is_in_doubt(added: fx.Node) -> bool:
    """Whether a check that looks like tracing's may be the model's, as in a `.pt2` from plain `torch.export`."""
    found = _floor(added)
    assert found
    return added.args[1] != _ASSUMED and not any(found[0].node.shape_env.deferred_runtime_asserts.values())
