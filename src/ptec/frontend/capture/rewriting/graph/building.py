"""Building a graph from a block, with PyTorch's `cond` and `while_loop` for the branches and loops in it.

Unlike those that PyTorch makes, these bodies may change tensors from outside, and a loop's tensors may change size.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import OpOverload

from ptec.frontend.capture.rewriting.graph.blocks import Block, Branch, Check, Construct, Loop
from ptec.frontend.capture.rewriting.graph.recording import NUMBER_TYPES, given
from ptec.frontend.capture.rewriting.graph.symbols import Binders, formula_of
from ptec.frontend.checks import ASSERT
from ptec.frontend.graphs import WRITTEN_IN_PYTHON

_PLACE = ("stack_trace", "nn_module_stack", "torch_fn")


class Unseen(Exception):
    """A node is in a block that has ended, or that was dropped."""


def _described(node: fx.Node, like: dict[str, Any], **meta: Any) -> fx.Node:
    node.meta |= {key: like[key] for key in _PLACE if key in like} | meta
    return node


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


class Outline:
    """What the graphs of one program share."""

    def __init__(self, binders: Binders, live: set[object], fake_mode: Any) -> None:
        self.binders, self.live, self._fake_mode = binders, live, fake_mode
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"python_body_{self._count}"

    def example_tensor(self, dtype: torch.dtype) -> torch.Tensor:
        with self._fake_mode:
            return torch.empty((), dtype=dtype)


class Graph:
    """One that is being built. Those of one branch or loop take the same `operands` from the graph around them."""

    def __init__(self, outline: Outline, outer: "Graph | None" = None, operands: list[fx.Node] | None = None) -> None:
        self._outline, self._outer = outline, outer
        self._operands = [] if operands is None else operands
        self.graph, self.owner = fx.Graph(), torch.nn.Module()
        self._nodes: dict[fx.Node, Any] = {}
        self._taken: list[fx.Node] = []
        self._last_placeholder: fx.Node | None = None

    def placeholder(self, value: Any) -> fx.Node:
        last = self._last_placeholder
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            self._last_placeholder = node = self.graph.placeholder("operand")
        node.target, node.meta["val"] = node.name, value
        return node

    def _operand(self, outer: fx.Node) -> fx.Node:
        if outer not in self._operands:
            self._operands.append(outer)
        self._take_operands()
        return self._taken[self._operands.index(outer)]

    def _take_operands(self) -> None:
        self._taken += [self.placeholder(_value(node)) for node in self._operands[len(self._taken) :]]

    def _from_outside(self, node: fx.Node) -> Any:
        """A float or a boolean can enter only as a tensor."""
        assert self._outer
        outer = self._outer.seen(node)
        if not isinstance(outer, fx.Node):
            return outer
        if not isinstance(value := _value(outer), torch.SymFloat | torch.SymBool):
            return self._operand(outer)
        dtype = NUMBER_TYPES[value.node.pytype]
        box = self._outer.graph.call_function(torch.ops.aten.scalar_tensor.default, (outer,), {"dtype": dtype})
        _described(box, node.meta, val=self._outline.example_tensor(dtype))
        return _described(
            self.graph.call_function(torch.ops.aten.item.default, (self._operand(box),)), node.meta, val=value
        )

    def seen(self, node: fx.Node) -> Any:
        if node not in self._nodes:
            if self._outer is None:
                raise Unseen(node)
            self._nodes[node] = self._from_outside(node)
        return self._nodes[node]

    def found(self, node: fx.Node) -> Any:
        """Export computes a size once, where it is first needed, which may be in another block."""
        try:
            return self.seen(node)
        except Unseen:
            if (formula := formula_of(node)) is None:
                raise
        if not isinstance(node.target, OpOverload) and node.target is not operator.getitem:
            self._copy(node)
        else:
            self._nodes[node] = self._computed(formula, node.meta)
        return self._nodes[node]

    def _computed(self, formula: sympy.Basic, like: dict[str, Any]) -> Any:
        binders, older = self._outline.binders, set(self.graph.nodes)
        if not binders.knows(formula):
            raise Unseen(None)
        result = binders.computed(formula, self.graph, self.seen)
        for node in (node for node in self.graph.nodes if node not in older and "val" not in node.meta):
            _described(node, like, val=node.target(*fx.map_arg(node.args, _value)))
        return result

    def _copy(self, node: fx.Node) -> None:
        self._nodes[node] = self.graph.node_copy(node, self.found)

    def add_outermost(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            self._copy(node)

    def add(self, block: Block) -> None:
        for item in block.in_line():
            if item not in self._outline.live and not (isinstance(item, Check) and self._can_check(item)):
                continue
            if isinstance(item, fx.Node) and item.op == "call_function" and item.target is not given:
                self._add_node(item)
            elif isinstance(item, Check):
                self._check(item)
            elif isinstance(item, Branch):
                self._branch(item)
            elif isinstance(item, Loop):
                self._loop(item)

    def _add_node(self, node: fx.Node) -> None:
        try:
            self._copy(node)
        except Unseen:
            if node.target is not torch.ops.aten.sym_size.int:
                raise
            # The size of a tensor in a block that has ended. `found` computes it, if it is needed.

    def _can_check(self, check: Check) -> bool:
        return all(node in self._outline.live for node in self._outline.binders.of(check.condition))

    def _call_on_scalars(self, function: Any, like: dict[str, Any], *operands: Any) -> fx.Node:
        return _described(self.graph.call_function(function, operands), like, val=function(*map(_value, operands)))

    def _respelled(self, condition: Any, like: dict[str, Any]) -> Any:
        """The importer takes some checks of `n >= 2` for export's own. And PyTorch cannot load a saved check that
        fixes a boolean."""
        if getattr(condition, "target", None) is operator.ge:
            return self._call_on_scalars(operator.le, like, *condition.args[::-1])
        formula = formula_of(condition) if isinstance(condition, fx.Node) else None
        if formula is None or not any(map(self._outline.binders.is_boolean, formula.free_symbols)):
            return condition
        as_number = self._call_on_scalars(torch.sym_ite, like, condition, 1, 0)
        return self._call_on_scalars(operator.lt, like, 0, as_number)

    def _check(self, check: Check) -> None:
        fact = check.condition
        found = self.found(fact) if isinstance(fact, fx.Node) else self._computed(fact, check.meta)
        condition = self._respelled(found, check.meta)
        checked = self.graph.call_function(ASSERT, (condition, check.message))
        _described(checked, check.meta, val=None, custom={WRITTEN_IN_PYTHON: True})

    def _module(self, results: Sequence[Any]) -> fx.GraphModule:
        self._take_operands()
        self.graph.output(tuple(results))
        return fx.GraphModule(self.owner, self.graph)

    def _call(self, construct: Construct, op: Any, bodies: Sequence[fx.GraphModule], notes: dict[str, Any]) -> fx.Node:
        """The node without its arguments, which follow the bodies."""
        names = [self._outline.new_name() for _ in bodies]
        for name, body in zip(names, bodies, strict=True):
            self.owner.add_module(name, body)
        node = self.graph.call_function(op, tuple(_described(self.graph.get_attr(n), construct.meta) for n in names))
        return _described(node, construct.meta, custom={WRITTEN_IN_PYTHON: notes})

    def _give(self, call: fx.Node, outputs: Sequence[fx.Node]) -> None:
        call.meta["val"] = tuple(map(_value, outputs))
        for at, output in enumerate(outputs):
            taken = self.graph.call_function(operator.getitem, (call, at))
            self._nodes[output] = _described(taken, call.meta, val=_value(output))

    def _filler(self, like: dict[str, Any]) -> fx.Node:
        """PyTorch cannot load a saved branch that gives nothing."""
        node = self.graph.call_function(torch.ops.aten.scalar_tensor.default, (0,), {"dtype": torch.float32})
        return _described(node, like, val=self._outline.example_tensor(torch.float32))

    def _branch(self, branch: Branch) -> None:
        kept = [at for at, output in enumerate(branch.outputs) if output in self._outline.live]
        condition = self.found(branch.control)
        operands: list[fx.Node] = []
        graphs = [Graph(self._outline, self, operands) for _ in branch.bodies]
        results = []
        for graph, side in zip(graphs, branch.bodies, strict=True):
            graph.add(side)
            results.append([graph.found(side.results[at]) for at in kept] or [graph._filler(branch.meta)])
        notes = {"line": branch.line, "test": branch.test}
        call = self._call(branch, torch.ops.higher_order.cond, list(map(Graph._module, graphs, results)), notes)
        call.args = (condition, *call.args, tuple(operands))
        self._give(call, [branch.outputs[at] for at in kept] or results[0])

    def _loop(self, loop: Loop) -> None:
        [block] = loop.bodies
        kept = [at for at, parameter in enumerate(block.parameters) if parameter in self._outline.live]
        first = tuple(self.found(loop.first[at]) for at in kept)
        operands = [] if loop.control is None else [self.found(loop.control)]
        test, body = (Graph(self._outline, self, operands) for _ in range(2))
        for graph in (test, body):
            graph._nodes = {block.parameters[at]: graph.placeholder(_value(block.parameters[at])) for at in kept}
        body.add(block)
        stepping = body._module([body.found(block.results[at]) for at in kept])
        test._take_operands()
        test.graph.output(test.seen(block.parameters[0]))
        notes = {
            "line": loop.line,
            "varying": [loop.varying[at] for at in kept],
            "has_count": loop.control is not None,
            "is_counted": loop.is_counted,
        }
        testing = fx.GraphModule(test.owner, test.graph)
        call = self._call(loop, torch.ops.higher_order.while_loop, [testing, stepping], notes)
        call.args = (*call.args, first, tuple(operands))
        self._give(call, [loop.outputs[at] for at in kept])
