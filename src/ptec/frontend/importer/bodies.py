"""Importing the graph of a branch or a loop's body."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from ptec import shapes
from ptec.frontend.checks import sort_checks
from ptec.frontend.importer.aliasing import Variable
from ptec.frontend.importer.tracing import leaves
from ptec.frontend.importer.walker import Walker
from ptec.frontend.symbolic import Symbols
from ptec.ir import Block
from ptec.ops import Builder


def values_of(operands: Sequence[Any]) -> list[Any]:
    return [x.read() if isinstance(x, Variable) else x for x in operands]


def _narrowed(walker: Walker, graph: fx.GraphModule, operands: Sequence[Any]) -> list[Any]:
    """An integer without a bound outside may have one within, from the body's own checks."""
    within = Symbols()
    within.known, within.checks = walker.symbols.known, sort_checks(graph.graph)[0]

    def narrow(node: fx.Node, operand: Any) -> Any:
        fake = node.meta.get("val")
        if not isinstance(fake, torch.SymInt) or not fake.node.expr.is_Symbol or not isinstance(operand, shapes.Expr):
            return operand
        if math.isfinite(operand.hi - operand.lo):
            return operand
        narrowed = walker.b.assume(operand, *within.checked_range(fake.node.expr))
        for stale in [expr for expr in within.known if fake.node.expr in expr.free_symbols]:
            del within.known[stale]
        within.known[fake.node.expr] = narrowed
        return narrowed

    return list(map(narrow, graph.graph.find_nodes(op="placeholder"), operands))


def inlined(walker: Walker, graph: fx.GraphModule, operands: Sequence[Any]) -> list[Any]:
    # What a region binds means nothing outside it.
    known, walker.symbols.known = walker.symbols.known, dict(walker.symbols.known)
    results = values_of(leaves(walker.run(graph, _narrowed(walker, graph, operands))))
    walker.symbols.known = known
    return results


@contextmanager
def trial(b: Builder) -> Iterator[Block]:
    """A block for finding out what a graph does. Nothing built in it is kept."""
    with b.inside(block := Block()):
        yield block
    for node in block:
        node.erase()
