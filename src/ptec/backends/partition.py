"""Grouping the nodes that a backend can take into calls of its delegate, without changing their order."""

from collections.abc import Callable
from typing import Protocol

from ptec import ops
from ptec.ir import Block, Function, Node, Op, Value
from ptec.notes import Fallback
from ptec.ops.calls import KernelCall
from ptec.passes import Pass
from ptec.passes.aliases import is_free
from ptec.passes.schedule import IN_PLACE
from ptec.target import Target

# Why the backend cannot take a node, or None if it can.
Refusal = Callable[[Node], str | None]
# Cuts runs of consecutive nodes, each of which could be one delegate, into the pieces that will be.
Cutter = Callable[[Function, Target, list[list[Node]]], list[list[Node]]]

_BOOKKEEPING: tuple[Op, ...] = (
    *(ops.GUARD, ops.ITEM, ops.BIND, ops.IF, ops.LOOP, ops.WHILE),
    *(ops.EMPTY, ops.DELEGATE, ops.RESHAPE),
)


class Group(Protocol):
    """The nodes of one call of a delegate."""

    def add(self, node: Node) -> bool:
        """False if the node must start a new group. The first is always taken."""

    def call(self, nodes: list[Node], needed: set[Value]) -> tuple[Node, list[Value]]:
        """A node that does the work of some of its nodes, and the values that it replaces: at least those `needed`."""


class _Grouping:
    """A node that stays outside goes before the open group, or else closes it. Each group ends up consecutive."""

    def __init__(self, new_group: Callable[[], Group]) -> None:
        self._new_group = new_group
        self.groups: list[tuple[Group, dict[Node, None]]] = []
        self._open()

    def _open(self) -> None:
        self._group = self._new_group()
        self._members: dict[Node, None] = {}
        self.groups.append((self._group, self._members))

    def follows(self, node: Node) -> bool:
        return any(value.node in self._members for value in node.reads())

    def take(self, node: Node) -> None:
        if not self._group.add(node):
            self._open()
            self._group.add(node)
        self._members[node] = None

    def leave(self, node: Node) -> None:
        # What writes in place must stay after the group, which may read the old contents.
        overwrites = node.op in IN_PLACE and node.inputs[0].users.keys() & self._members
        if self.follows(node) or node.regions or overwrites:
            self._open()
        elif self._members:
            node.move_before(next(iter(self._members)))


def _note_fallback(function: Function, node: Node, reason: str) -> None:
    if node.op not in _BOOKKEEPING and not is_free(node):
        name = node.attrs.kernel.name if isinstance(node.attrs, KernelCall) else node.op.name
        function.fallbacks.append(Fallback(name, reason, node.origin))


def _trimmed(nodes: list[Node], is_view: Callable[[Node], bool] = is_free) -> list[Node]:
    """Without the views of their results, which are free outside and copies inside. Those are moved after them."""
    after = nodes[-1].next
    members = dict.fromkeys(nodes)
    for node in reversed(nodes):
        if is_view(node) and not any(user in members for user in node.output.users):
            del members[node]
            node.move_before(after)
            after = node
    return list(members)


def _call_instead(group: Group, nodes: list[Node]) -> None:
    members = set(nodes)
    needed = {node.output for node in nodes if not members.issuperset(node.output.users)}
    call, replaced = group.call(nodes, needed)
    call.move_before(nodes[0])
    for node in nodes:
        node.erase()
    for old, new in zip(replaced, call.outputs, strict=True):
        old.replace_with(new)


def _grouped(
    function: Function, block: Block, reasons: dict[Node, str | None], grouping: _Grouping
) -> dict[Group, list[Node]]:
    for node in list(block):
        if reason := reasons[node]:
            _note_fallback(function, node, reason)
            grouping.leave(node)
        elif is_free(node) and not grouping.follows(node):
            grouping.leave(node)
        else:
            grouping.take(node)
    return {group: nodes for group, members in grouping.groups if members and (nodes := _trimmed(list(members)))}


def _without_outer_reshapes(nodes: list[Node]) -> list[Node]:
    """A reshape at a cut is free outside. Those at the start are moved before the others."""
    inner: dict[Node, None] = {}
    for node in nodes:
        if node.op is not ops.RESHAPE or node.inputs[0].node in inner:
            inner[node] = None
        elif inner:
            node.move_before(next(iter(inner)))
    return _trimmed(list(inner), lambda node: node.op is ops.RESHAPE) if inner else []


def partition(
    new_refusal: Callable[[Function, Target], Refusal], new_group: Callable[[Function], Group], cut: Cutter
) -> Pass:
    """The pass that delegates. It notes the reason for each node that stays outside."""

    def run(function: Function, target: Target) -> None:
        refusal = new_refusal(function, target)
        reasons = {node: refusal(node) for node in function.body.walk()}
        groups: dict[Node, Group] = {}
        runs: list[list[Node]] = []
        for block in function.body.blocks():
            for group, nodes in _grouped(function, block, reasons, _Grouping(lambda: new_group(function))).items():
                groups |= dict.fromkeys(nodes, group)
                runs.append(nodes)
        for piece in cut(function, target, runs):
            if nodes := _without_outer_reshapes(piece):
                _call_instead(groups[nodes[0]], nodes)

    return Pass("partition", run)
