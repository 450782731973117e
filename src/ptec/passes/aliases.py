"""Which operations can cost nothing, because their result is a stretch of their operands' memory."""

from ptec import ops
from ptec.ir import Node, Value
from ptec.ops.attributes import Along, Slice
from ptec.shapes import product


def _is_outermost(x: Value, axis: int) -> bool:
    return all(dim == 1 for dim in x.shape[:axis])


def slice_offset(node: Node[Slice]) -> int | None:
    """Where a slice starts in its operand, in bytes, if it is contiguous and that is the same on every call."""
    [x], axis = node.inputs, node.attrs.axis
    offset = node.attrs.start * product(x.shape[axis + 1 :]) * x.dtype.itemsize
    return offset if node.attrs.step == 1 and _is_outermost(x, axis) and isinstance(offset, int) else None


def concat_offsets(node: Node[Along]) -> list[int] | None:
    """Where each part starts in a concatenation, on the same terms."""
    if not _is_outermost(node.output, node.attrs.axis) or not all(x.type.is_static for x in node.inputs[:-1]):
        return None
    if len(set(node.inputs)) < len(node.inputs) or any(x.node is None for x in node.inputs):
        return None
    return [sum(x.type.max_bytes for x in node.inputs[:index]) for index in range(len(node.inputs))]


def is_free(node: Node) -> bool:
    if window := node.matching(ops.SLICE):
        return slice_offset(window) is not None
    if concat := node.matching(ops.CONCAT):
        return concat_offsets(concat) is not None
    return node.op is ops.RESHAPE
