"""Ordering the nodes of each block so that few bytes are live at once."""

from collections.abc import Iterator

from ptec import ops
from ptec.ir import Block, Function, Node, Value
from ptec.shapes import Expr

IN_PLACE = (ops.PUT, ops.WRITE_SLICE)


def _dependencies(block: Block) -> dict[Node, list[Node]]:
    """For each node, those of the same block that must come first.

    Nothing may run before a guard that precedes it, since a guard may be what keeps it from crashing.
    Guards are put first, so only their own order needs keeping.
    """
    binders: dict[Expr, Node] = {}
    needs: dict[Node, list[Node]] = {}
    for node in (*block, block.end):
        producers = [value.node for value in node.reads() if value.node and value.node.block is block]
        symbols = sorted(node.mentions() & binders.keys(), key=str) if binders else []
        needs[node] = list(dict.fromkeys([binders[symbol] for symbol in symbols] + producers))
        binders |= dict.fromkeys(node.binds, node)
    return needs


def _depths(needs: dict[Node, list[Node]]) -> dict[Node, int]:
    depths: dict[Node, int] = {}
    for node, before in needs.items():
        depths[node] = 1 + max((depths[other] for other in before), default=0)
    return depths


def _other_readers(node: Node, position: dict[Node, int]) -> list[Node]:
    """Those that read what `node` would overwrite. If they run first, it need not be copied."""
    base: Value = node.inputs[0]
    return [user for user in base.users if position.get(user, len(position)) < position[node]]


def _order(block: Block) -> Iterator[Node]:
    """Depth first from the results, the deepest operand first: each value is made just before it is needed."""
    needs = _dependencies(block)
    position = {node: index for index, node in enumerate(needs)}
    for node in needs:
        if node.op in IN_PLACE:
            needs[node] += _other_readers(node, position)
    depths = _depths(needs)
    # Checks go first, in the order written, and random numbers are drawn in that order too.
    pinned = [node for node in block if node.has_effect or node.regions or node.op in (ops.BIND, ops.OPAQUE_KERNEL)]
    early = [node for node in pinned if node.op is ops.GUARD and not needs[node]]
    done: set[Node] = set()
    roots: list[Node] = [*early, *pinned, block.end]
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in done:
            done.add(node)
            stack.append((node, True))
            before = sorted(needs[node], key=lambda other: (depths[other], -position[other]))
            stack += [(other, False) for other in before if other not in done]


def schedule(function: Function) -> None:
    for block in function.body.blocks():
        for node in list(_order(block)):
            if node is not block.end:
                node.move_before(block.end)
