"""When the tensors of a block are live, and so about how much memory its nodes need, before any is planned."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from ptec.ir import Block, Node, Value


def _bytes(value: Value) -> int:
    return value.type.max_bytes


class Lifetimes:
    """Of one block, in its present order. Times are positions of nodes."""

    def __init__(self, block: Block, outer_bytes: int, size: Callable[[Value], int]) -> None:
        """`outer_bytes` are live throughout."""
        self.nodes = list(block)
        self.time = {node: time for time, node in enumerate((*self.nodes, block.end))}
        self.last_use = {x: time for node, time in self.time.items() for x in node.reads()}
        made = [(x, -1) for x in block.parameters]
        made += [(x, time) for time, node in enumerate(self.nodes) for x in node.outputs]
        changes = [outer_bytes] + [0] * len(self.time)
        for x, time in made:
            changes[time + 1] += size(x)
            changes[self.last_use.setdefault(x, time) + 1] -= size(x)
        self.before = list(accumulate(changes))  # The bytes that are live as each node starts.

    def outlives(self, value: Value, end: int) -> bool:
        """Whether a node from `end` on reads it."""
        return self.last_use[value] >= end

    def around(self, node: Node) -> int:
        """The bytes that are live while one of its regions runs, but for those that a loop carries."""
        carried = sum(
            x.type.max_bytes for x in node.inputs if self.last_use[x] == self.time[node] and not x.is_constant
        )
        return max(0, self.before[self.time[node]] - carried)


def all_lifetimes(
    block: Block, outer_bytes: int = 0, size: Callable[[Value], int] = _bytes
) -> Iterator[tuple[Block, Lifetimes]]:
    """Of the block, and of those within it."""
    yield block, (lifetimes := Lifetimes(block, outer_bytes, size))
    for node in lifetimes.nodes:
        for region in node.regions:
            yield from all_lifetimes(region, lifetimes.around(node), size)
