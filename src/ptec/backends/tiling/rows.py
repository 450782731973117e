"""Working through a tensor's rows a block at a time, so that a wide intermediate never exists whole."""

from collections.abc import Callable

from ptec import ops
from ptec.ir import Node, TensorType, Trait, Value
from ptec.ops import Builder
from ptec.ops.attributes import Slice
from ptec.passes import Rules
from ptec.shapes import Dim, ceil_div, maximum, minimum, product, upper

RULES = Rules()


def by_blocks(b: Builder, type: TensorType, axis: int, block: int, compute: Callable[[Dim, Dim], Value]) -> Value:
    """A tensor whose rows from `start` to `start + length` are `compute(start, length)`."""
    rows = type.shape[axis]

    def step(index: Dim, result: Value) -> list[Value]:
        start = index * block
        return [b.write_slice(result, compute(start, maximum(minimum(rows - start, block), 1)), axis, start)]

    return b.loop(ceil_div(rows, block), [b.empty(type.shape, type.dtype)], step)[0]


def _row_operands(node: Node) -> list[Value] | None:
    """The operands that a node reads row by row, if each row of its result needs nothing else that varies."""
    varying = [x for x in node.inputs if not x.is_constant]
    if node.op is ops.LINEAR:
        return varying if varying == [node.inputs[0]] else None
    if isinstance(node.attrs, Slice):
        return varying if node.attrs.axis == node.output.rank - 1 else None
    is_plain = all(
        product(x.shape[:-1]) == 1 if x.is_constant else x.shape == node.outputs[0].shape for x in node.inputs
    )
    return varying if Trait.ELEMENTWISE in node.op.traits and is_plain else None


def feed_forward(last: Node) -> tuple[Value, list[Node]] | None:
    """The input and the nodes of a layer that widens each row, acts on it, and ends in `last`."""
    nodes: dict[Node, None] = {}
    sources: set[Value] = set()
    pending: list[Node | None] = [last]
    while pending:
        node = pending[-1]
        operands = _row_operands(node) if node and node.block is last.block else None
        if node is None or not operands:
            return None
        if node.op is ops.LINEAR and node is not last:
            sources.update(operands)
        elif missing := [x.node for x in operands if x.node not in nodes]:
            pending.append(missing[0])
            continue
        nodes[node] = None
        pending.pop()
    if len(sources) != 1:
        return None
    is_private = all(user in nodes for node in nodes if node is not last for user in node.output.users)
    return (sources.pop(), list(nodes)) if is_private else None


@RULES.on(ops.LINEAR)
def feed_forward_by_blocks(b: Builder, node: Node) -> Value | None:
    hidden, width = node.inputs[0], node.output.shape[-1]
    rows, profile = product(hidden.shape[:-1]), b.target.profile
    if hidden.type.max_bytes < profile.wide_layer_bytes or upper(hidden.shape[-1]) < 2 * upper(width):
        return None
    fitting_rows = profile.block_bytes * upper(rows) // hidden.type.max_bytes
    block = profile.row_step * max(1, fitting_rows // profile.row_step)
    if upper(rows) < 2 * block or not (found := feed_forward(node)):
        return None
    source, nodes = found
    flat = b.reshape(source, (rows, source.shape[-1]))

    def compute(start: Dim, length: Dim) -> Value:
        copies = {source: b.slice(flat, 0, start, length)}
        for part in nodes:
            b.origin = part.origin
            is_layer = part.op is ops.LINEAR
            operands = [copies.get(x) or (x if is_layer else b.reshape(x, x.shape[-1:])) for x in part.inputs]
            attrs = part.attrs._replace(axis=1) if isinstance(part.attrs, Slice) else part.attrs
            copies[part.output] = b.apply(part.op, attrs, *operands)
        return copies[node.output]

    return b.reshape(by_blocks(b, TensorType(hidden.dtype, (rows, width)), 0, block, compute), node.output.shape)
