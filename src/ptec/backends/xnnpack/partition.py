"""Grouping the nodes that XNNPACK can take into delegates, without changing their order."""

from collections.abc import Sequence
from dataclasses import replace

from ptec import ops
from ptec.backends.aliases import is_free
from ptec.backends.xnnpack import exactness, nodes
from ptec.backends.xnnpack.barriers import is_barrier
from ptec.backends.xnnpack.blob import Blob
from ptec.backends.xnnpack.plain import plain
from ptec.ir import Block, Function, Node
from ptec.ops.calls import DelegateCall, KernelCall, Operand
from ptec.passes.needs import Needs
from ptec.passes.schedule import IN_PLACE
from ptec.pte.notes import Fallback
from ptec.shapes import Dim, product
from ptec.shapes.algebra import terms_of
from ptec.target import Target

_MOST_NODES = 1000  # With at most four operands each, this keeps under the runtime's 4096 arguments.
_PRODUCTS = (ops.LINEAR, ops.CONV, ops.CONV_TRANSPOSE, ops.MATMUL)
_NEEDS_ELEMENTS = (ops.SOFTMAX, ops.MATMUL, ops.MEAN)
_BOOKKEEPING = (ops.GUARD, ops.ITEM, ops.BIND, ops.IF, ops.LOOP, ops.WHILE, ops.EMPTY, ops.DELEGATE, ops.RESHAPE)


def _zeros(function: Function, sizes: Sequence[Dim]) -> set[Dim]:
    """The factors of these sizes that may be zero."""
    monomials = [terms if len(terms := terms_of(size)) == 1 else {(size,): 1} for size in sizes]
    return {factor for terms in monomials for factors in terms for factor in factors if function.may_be_zero(factor)}


def _fragile(function: Function, node: Node) -> set[Dim]:
    """The sizes at whose 0 XNNPACK fails, where it should do nothing."""
    op = plain(node)
    if op in ops.IMAGE_LAYERS:  # With no images, it takes their height and width from uninitialized memory.
        return _zeros(function, node.output.shape[:1])
    if op in _NEEDS_ELEMENTS:
        return _zeros(function, node.output.shape)
    return _zeros(function, node.output.shape[-1:]) if node.op is ops.LINEAR else set()


class _Group:
    """Nodes for one delegate. It is skipped when a fragile size is 0, so all that it makes must then be empty."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.nodes: dict[Node, None] = {}
        self._fragile: set[Dim] = set()
        self._in_all: set[Dim] = set()

    def add(self, node: Node) -> bool:
        zeros = _zeros(self.function, node.output.shape)
        fragile, in_all = self._fragile | _fragile(self.function, node), self._in_all & zeros if self.nodes else zeros
        if len(self.nodes) == _MOST_NODES or not fragile <= in_all:
            return False
        self.nodes[node], self._fragile, self._in_all = None, fragile, in_all
        return True


def _groups(
    function: Function, block: Block, reasons: dict[Node, str | None], fallbacks: list[Fallback]
) -> list[list[Node]]:
    """A node that stays outside goes before the open group, or else closes it. Each group ends up consecutive."""
    groups = [_Group(function)]
    for node in list(block):
        members = groups[-1].nodes
        follows = any(value.node in members for value in node.reads())
        reason = reasons[node]
        if reason is None and (follows or not is_free(node)):
            if not groups[-1].add(node):
                groups.append(_Group(function))
                groups[-1].add(node)
            continue
        if reason and node.op not in _BOOKKEEPING and not is_free(node):
            name = node.attrs.kernel.name if isinstance(node.attrs, KernelCall) else node.op.name
            fallbacks.append(Fallback(name, reason, node.origin))
        # What writes in place must stay after the group, which may read the old contents.
        if follows or node.regions or (node.op in IN_PLACE and node.inputs[0].users.keys() & members):
            groups.append(_Group(function))
        elif members:
            node.move_before(next(iter(members)))
    return [list(group.nodes) for group in groups if group.nodes]


def _trimmed(group: list[Node]) -> list[Node]:
    """Without the views of its results, which are free outside and copies inside. They are moved after it."""
    after = group[-1].next
    members = dict.fromkeys(group)
    for node in reversed(group):
        if is_free(node) and not any(user in members for user in node.output.users):
            del members[node]
            node.move_before(after)
            after = node
    return list(members)


def _call_instead(function: Function, group: list[Node]) -> None:
    members = set(group)
    outputs = [node.output for node in group if not members.issuperset(node.output.users) or is_barrier(node.output)]
    blob = Blob(outputs)
    nodes.encode(blob, group, outputs)
    payload, arguments = blob.finish(), tuple(map(Operand, range(len(blob.inputs))))
    origins = tuple(value.node.origin for value in outputs if value.node)
    fragile = {size for node in group for size in _fragile(function, node)}
    attrs = DelegateCall(payload, arguments, origins, product(sorted(fragile, key=str)) if fragile else None)
    products = tuple(node.origin for node in group if plain(node) in _PRODUCTS)
    origin = replace(products[0], products=products) if products else group[0].origin
    call = Node(ops.DELEGATE, blob.inputs, [value.type for value in outputs], attrs, origin)
    call.move_before(group[0])
    for node in group:
        node.erase()
    for old, new in zip(outputs, call.outputs, strict=True):
        old.replace_with(new)


def delegate(function: Function, target: Target) -> list[Fallback]:
    """Replaces what XNNPACK can take by calls of it. Gives the reason for each node that stays outside."""
    fallbacks: list[Fallback] = []
    needs = Needs(function)
    reasons = {node: nodes.refusal(node) or exactness.refusal(node, needs, target) for node in function.body.walk()}
    for block in function.body.blocks():
        for group in _groups(function, block, reasons, fallbacks):
            if trimmed := _trimmed(group):
                _call_instead(function, trimmed)
    return fallbacks
