"""Which nodes, branches, loops and carried values can have an effect."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import fx
from torch._ops import HigherOrderOperator, OpOverload

from ptec.frontend.capture.rewriting.graph.blocks import Block, Check, Construct, Loop
from ptec.frontend.capture.rewriting.graph.symbols import Binders
from ptec.frontend.squeezes import is_squeeze


def _has_effect(node: fx.Node) -> bool:
    """A squeeze stays, since Python may have read its rank."""
    op = node.target
    if isinstance(op, OpOverload):
        is_check = not op._schema.returns and op._opname != "_assert_tensor_metadata"
        return op._schema.is_mutable or is_check or is_squeeze(node)
    return isinstance(op, HigherOrderOperator) or getattr(op, "__module__", "").startswith(
        ("torch._functorch", "torch.amp")
    )


class _Needs:
    def __init__(self, binders: Binders) -> None:
        self._binders = binders
        self.needs: defaultdict[object, list[Any]] = defaultdict(list)
        self.roots: list[object] = []

    def visit(self, block: Block, owner: Construct | None) -> None:
        for item in block.in_line():
            self.needs[item].append(owner)
            if isinstance(item, fx.Node):
                self.needs[item] += item.all_input_nodes + self._binders.of_node(item)
                self.roots += [item] * _has_effect(item)
            elif isinstance(item, Check):
                is_node = isinstance(item.condition, fx.Node)
                self.needs[item] += [item.condition] if is_node else self._binders.of(item.condition)
                self.roots += [item] * item.is_needed
            elif isinstance(item, Construct):
                self._construct(item)

    def _construct(self, construct: Construct) -> None:
        self.needs[construct].append(construct.control)
        for body in construct.bodies:
            self.visit(body, construct)
        if isinstance(construct, Loop):
            [body] = construct.bodies
            self.needs[construct] += body.parameters[:2]
            for parameter, output, *values in zip(
                body.parameters, construct.outputs, construct.first, body.results, strict=True
            ):
                self.needs[parameter] += values
                self.needs[output].append(parameter)
            return
        for at, output in enumerate(construct.outputs):
            self.needs[output] += [construct, *(side.results[at] for side in construct.bodies)]


def live_items(root: Block, outputs: Iterable[fx.Node], binders: Binders) -> set[object]:
    found = _Needs(binders)
    found.visit(root, None)
    pending: list[Any] = [*found.roots, *outputs]
    live: set[object] = set()
    while pending:
        if (item := pending.pop()) is not None and item not in live:
            live.add(item)
            pending += found.needs[item]
    return live
