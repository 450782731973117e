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


def _is_pinned(node: Node) -> bool:
    """Checks go first, in the order written, and random numbers are drawn in that order too."""
    return node.has_effect or bool(node.regions) or node.op in (ops.BIND, ops.OPAQUE_KERNEL)


def _joint_writes(needs: dict[Node, list[Node]]) -> dict[Node, list[Node]]:
    """Writes to the same rows of several buffers, such as a layer's heads. Each one apart would cut a delegate.

    Those that go together follow equally many writes, so none needs another, and no pinned node lies between them.
    """
    levels: dict[Node, int] = {}
    sets: dict[tuple[int, int, Value], list[Node]] = {}
    pinned = 0
    for node, before in needs.items():
        pinned += _is_pinned(node)
        levels[node] = max((levels[other] for other in before), default=0)
        if node.op is ops.PUT and node.inputs[0].node is None:
            levels[node] += 1
            sets.setdefault((levels[node], pinned, node.inputs[1]), []).append(node)
    return {node: together for together in sets.values() for node in together}


def _order(block: Block) -> Iterator[Node]:
    """Depth first from the results, the deepest operand first: each value is made just before it is needed."""
    needs = _dependencies(block)
    position = {node: index for index, node in enumerate(needs)}
    for node in needs:
        if node.op in IN_PLACE:
            needs[node] += _other_readers(node, position)
    depths, joint = _depths(needs), _joint_writes(needs)
    pinned = list(filter(_is_pinned, block))
    early = [node for node in pinned if node.op is ops.GUARD and not needs[node]]
    done: set[Node] = set()
    roots: list[Node] = [*early, *pinned, block.end]
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in done:
            together = joint.get(node, [node])
            done.update(together)
            stack += [(own, True) for own in reversed(together)]
            operands = (other for own in together for other in needs[own])
            before = sorted(operands, key=lambda other: (depths[other], -position[other]))
            stack += [(other, False) for other in before if other not in done]


def schedule(function: Function) -> None:
    for block in function.body.blocks():
        for node in list(_order(block)):
            if node is not block.end:
                node.move_before(block.end)
