"""Which node gives each symbol its value, so that a size or a fact can be computed anywhere from its formula."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ptec.frontend.symbolic import SYMBOLIC


class Binder(NamedTuple):
    """The node's value, or its size along `axis`, is `scale * symbol + offset`."""

    node: fx.Node
    axis: int | None
    scale: int = 1
    offset: int = 0


def formula_of(node: fx.Node) -> sympy.Basic | None:
    value = node.meta.get("val")
    return value.node._expr if isinstance(value, SYMBOLIC) else None


def symbols_of(node: fx.Node) -> set[sympy.Symbol]:
    value = node.meta.get("val")
    numbers = [n for n in (value.shape if isinstance(value, torch.Tensor) else [value]) if isinstance(n, SYMBOLIC)]
    return {symbol for n in numbers for expr in (n.node.expr, n.node._expr) for symbol in expr.free_symbols}


class Binders:
    """`nodes` are in the order in which they run."""

    def __init__(self, nodes: Iterable[fx.Node]) -> None:
        self.by_symbol: dict[sympy.Symbol, Binder] = {}
        for node in nodes:
            value = node.meta.get("val")
            for axis, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
                if isinstance(size, SYMBOLIC):
                    self._note(node, axis, size.node._expr)

    def _note(self, node: fx.Node, axis: int | None, expr: sympy.Basic) -> None:
        if isinstance(expr, sympy.Eq) and expr.rhs == 1 and node.meta.get("unbacked_bindings"):
            expr = expr.lhs  # So PyTorch spells a boolean that is read from a tensor.
        if not isinstance(expr, sympy.Expr):
            return
        offset, term = expr.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        if symbol.is_Symbol and (expr.is_Symbol or node.op == "placeholder"):
            self.by_symbol.setdefault(symbol, Binder(node, axis, int(scale), int(offset)))

    def knows(self, expr: sympy.Basic) -> bool:
        return bool(expr.free_symbols <= self.by_symbol.keys())

    def is_boolean(self, symbol: sympy.Symbol) -> bool:
        return symbol in self.by_symbol and isinstance(self.by_symbol[symbol].node.meta.get("val"), torch.SymBool)

    def of(self, expr: sympy.Basic) -> list[fx.Node]:
        return [self.by_symbol[symbol].node for symbol in expr.free_symbols if symbol in self.by_symbol]

    def of_node(self, node: fx.Node) -> list[fx.Node]:
        """The importer reads the sizes that a node records."""
        return [self.by_symbol[symbol].node for symbol in symbols_of(node) if symbol in self.by_symbol]

    def computed(self, expr: sympy.Basic, graph: fx.Graph, find: Callable[[fx.Node], fx.Node]) -> Any:
        """Appends the nodes to `graph`. `find` gives a binder as that graph has it."""
        tracer = fx.proxy.GraphAppendingTracer(graph)

        def read(binder: Binder) -> Any:
            node = find(binder.node)
            if binder.axis is not None:
                node = graph.call_function(torch.ops.aten.sym_size.int, (node, binder.axis))
            value: Any = fx.Proxy(node, tracer)
            if isinstance(node.meta.get("val"), torch.SymBool):
                return fx.Proxy(graph.call_function(torch.sym_ite, (node, 1, 0)), tracer)
            return value if (binder.scale, binder.offset) == (1, 0) else (value - binder.offset) // binder.scale

        values = {symbol: read(self.by_symbol[symbol]) for symbol in sorted(expr.free_symbols, key=str)}
        result = sympy_interp(PythonReferenceAnalysis, values, expr)
        return getattr(result, "node", result)
