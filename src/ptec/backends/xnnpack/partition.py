"""Grouping the nodes that XNNPACK can take into delegates, without changing their order."""

from collections.abc import Iterator

from ptec import ops
from ptec.backends.aliases import is_free
from ptec.backends.xnnpack import nodes
from ptec.backends.xnnpack.blob import Blob
from ptec.ir import Block, Function, Node
from ptec.ops.calls import Operand
from ptec.pte.notes import Fallback

_MOST_NODES = 1000  # With at most four operands each, this keeps under the runtime's 4096 arguments.
_BOOKKEEPING = (ops.GUARD, ops.ITEM, ops.BIND, ops.IF, ops.LOOP, ops.WHILE, ops.EMPTY, ops.DELEGATE, ops.RESHAPE)


def _groups(block: Block, fallbacks: list[Fallback]) -> Iterator[list[Node]]:
    """A node that stays outside goes before the open group, or else closes it. Each group ends up consecutive."""
    group: dict[Node, None] = {}
    for node in list(block):
        follows = any(value.node in group for value in node.reads())
        reason = nodes.refusal(node)
        if reason is None and (follows or not is_free(node)):
            group[node] = None
            if len(group) < _MOST_NODES:
                continue
        elif reason and node.op not in _BOOKKEEPING and not is_free(node):
            name = node["kernel"].name if "kernel" in node.attrs else node.op.name
            fallbacks.append(Fallback(name, reason, node.origin))
        # What writes in place must stay after the group, which may read the old contents.
        if follows or node in group or node.regions or node.op in (ops.PUT, ops.WRITE_SLICE):
            yield list(group)
            group = {}
        elif group:
            node.move_before(next(iter(group)))
    yield list(group)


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


def _replace(group: list[Node]) -> None:
    members = set(group)
    outputs = [node.output for node in group if not members.issuperset(node.output.users)]
    blob = Blob(outputs)
    nodes.encode(blob, group)
    attrs = {"payload": blob.finish(), "arguments": tuple(map(Operand, range(len(blob.inputs))))}
    heaviest = next((node for node in group if node.op in (ops.LINEAR, ops.CONV, ops.MATMUL)), group[0])
    call = Node(ops.DELEGATE, blob.inputs, [value.type for value in outputs], attrs, heaviest.origin)
    call.move_before(group[0])
    for node in group:
        node.erase()
    for old, new in zip(outputs, call.outputs, strict=True):
        old.replace_with(new)


def delegate(function: Function) -> list[Fallback]:
    """Replaces what XNNPACK can take by calls of it. Gives the reason for each node that stays outside."""
    fallbacks: list[Fallback] = []
    for block in function.body.blocks():
        for group in list(filter(None, _groups(block, fallbacks))):
            if trimmed := _trimmed(group):
                _replace(trimmed)
    return fallbacks
