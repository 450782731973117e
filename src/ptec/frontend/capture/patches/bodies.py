"""Keeping what a branch or a loop's body assumes of the sizes inside it.

Export would demand it of every call, even of one that takes the other branch or runs the loop no times. A body is
first traced from its Python, and that is when its assumptions become checks in its own graph. PyTorch then runs that
graph several times, and what it learns from those runs is dropped.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dynamo.variables import higher_order_ops
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.graph_module import _WrappedCall
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ptec.errors import PtecWarning
from ptec.frontend.capture.patches.facts import Scope, is_habit
from ptec.frontend.checks import ASSERT
from ptec.frontend.graphs import all_nodes
from ptec.frontend.symbolic import range_of
from ptec.notes import Origin

_OPTIONAL = ("cond", "while_loop", "scan", "map_impl")
_GENERAL = "A branch or loop needs it"
_NOTE = "ptec_local_assumptions"
_EXAMPLE = "example_value"


def _has_optional_bodies(op: Any) -> bool:
    return getattr(op, "__name__", "") in _OPTIONAL


def _settles_automatic_size(fact: sympy.Basic, env: Any) -> bool:
    """`Dim.AUTO` lets export fix a size or tie it to another, and the user then gives no bound for it."""
    sizes = fact.free_symbols
    if not isinstance(fact, sympy.Eq) or not all(side.is_Atom for side in fact.args):
        return False
    return sizes <= env.backed_var_to_val.keys() and any(math.isinf(range_of(env.var_to_range[s])[1]) for s in sizes)


def _readers(graph: fx.Graph) -> dict[sympy.Basic, Callable[[], fx.Node]]:
    """For each symbol of the operands, a way to get it as a node."""
    readers: dict[sympy.Basic, Callable[[], fx.Node]] = {}
    for node in graph.find_nodes(op="placeholder"):
        example = node.meta.get(_EXAMPLE)
        if isinstance(example, torch.SymInt | torch.SymFloat):
            readers[example.node.expr] = partial(_same, node)
        for axis, size in enumerate(example.shape if isinstance(example, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt):
                readers.setdefault(
                    size.node.expr, partial(graph.call_function, torch.ops.aten.sym_size.int, (node, axis))
                )
    return readers


def _same(node: fx.Node) -> fx.Node:
    return node


def _check_within(graph: fx.Graph, fact: sympy.Basic) -> bool:
    """Makes the graph begin with a check of `fact`, if its operands give all the symbols."""
    readers = _readers(graph)
    if not fact.free_symbols <= readers.keys():
        return False
    older = set(graph.nodes)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first):
        tracer = fx.proxy.GraphAppendingTracer(graph)
        values = {symbol: fx.Proxy(readers[symbol](), tracer) for symbol in sorted(fact.free_symbols, key=str)}
        condition = sympy_interp(PythonReferenceAnalysis, values, fact).node
        graph.call_function(ASSERT, (condition, f"This branch or loop needs {fact}"))
    with disable_proxy_modes_tracing():
        for node in (node for node in graph.nodes if node not in older and node.target is not ASSERT):
            node.meta[_EXAMPLE] = node.target(*fx.map_arg(node.args, lambda operand: operand.meta[_EXAMPLE]))
    return True


class _Bodies:
    def __init__(self, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._scopes: list[Scope] = []
        self._depth = 0  # Of the branches and loops being dispatched.
        # Outside strict mode, each branch or loop is first traced in an environment of its own, without any bounds.
        self._passing: list[Any] = []
        self._speculate = higher_order_ops.speculate_subgraph
        self._dispatch: Callable[..., Any] = HigherOrderOperator.dispatch
        self._narrow = ShapeEnv._maybe_guard_rel

    @contextmanager
    def _scoped(self, env: Any) -> Iterator[list[sympy.Basic]]:
        """The list holds the body's facts once it has ended."""
        facts: list[sympy.Basic] = []
        self._scopes.append(Scope(env))
        try:
            yield facts
        finally:
            facts += self._scopes.pop().close()

    def narrow(self, env: Any, fact: sympy.Basic) -> None:
        for scope in self._scopes:
            scope.note_ranges()
        self._narrow(env, fact)

    def speculate(self, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_optional_bodies(kwargs.get("source_target")):
            return self._speculate(tx, *args, **kwargs)
        env = tx.output.shape_env
        if not self._is_strict:
            self._passing.append(env)
        with self._scoped(env) as facts:
            traced = self._speculate(tx, *args, **kwargs)
        for fact in (fact for fact in reversed(facts) if not is_habit(fact, env)):
            is_general = self._is_strict and _settles_automatic_size(fact, env)
            if is_general or not _check_within(traced[1], fact):
                env.guard_or_defer_runtime_assert(fact, _GENERAL)
        return traced

    def _rerunning(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def run(*operands: Any, **named: Any) -> Any:
            env = getattr(detect_fake_mode(operands), "shape_env", None)
            if env is None:
                return original(*operands, **named)
            with self._scoped(env) as facts:
                results = original(*operands, **named)
            for fact in facts:
                if env not in self._passing and _settles_automatic_size(fact, env):
                    env.guard_or_defer_runtime_assert(fact, _GENERAL)
            return results

        return run

    def dispatch(self, op: HigherOrderOperator, key: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_optional_bodies(op):
            return self._dispatch(op, key, *args, **kwargs)
        with ExitStack() as stack:
            if not self._depth:
                for owner, name in ((_WrappedCall, "__call__"), (fx.Interpreter, "run")):
                    stack.enter_context(mock.patch.object(owner, name, self._rerunning(getattr(owner, name))))
            stack.enter_context(mock.patch.object(self, "_depth", self._depth + 1))
            return self._dispatch(op, key, *args, **kwargs)


@contextmanager
def local_assumptions(is_strict: bool) -> Iterator[None]:
    bodies = _Bodies(is_strict)

    def narrow(env: Any, fact: sympy.Basic) -> None:
        bodies.narrow(env, fact)

    def dispatch(op: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
        return bodies.dispatch(op, *args, **kwargs)

    narrow.cache_clear = ShapeEnv._maybe_guard_rel.cache_clear  # type: ignore[attr-defined]
    with (
        mock.patch.object(higher_order_ops, "speculate_subgraph", bodies.speculate),
        mock.patch.object(HigherOrderOperator, "dispatch", dispatch),
        mock.patch.object(ShapeEnv, "_maybe_guard_rel", narrow),
    ):
        yield


def note_local_assumptions(root: fx.GraphModule) -> None:
    """For `warn_if_one_sided`, which may see the program after it was saved."""
    if any(_has_optional_bodies(node.target) for node in all_nodes(root)):
        root.meta.setdefault("custom", {})[_NOTE] = True


def warn_if_one_sided(root: fx.GraphModule, cond: fx.Node, origin: Origin) -> None:
    """Plain export turns what one branch needs into the range of a size, which can rule out the other branch."""
    predicate = getattr(cond.args[0], "meta", {}).get("val")
    if _NOTE in root.meta.get("custom", {}) or not isinstance(predicate, torch.SymBool):
        return
    expr = predicate.node.expr
    if expr.free_symbols and predicate.node.shape_env.bound_sympy(expr).is_singleton():
        warnings.warn(
            f"The sizes that the program allows leave the torch.cond {origin} only one branch, and the file refuses "
            "calls that would take the other. torch.export.export demands of every call what one branch needs. "
            "Export with ptec.export, which does not.",
            PtecWarning,
            stacklevel=2,
        )
