"""A write through a view of a view, such as `cache[layer][:, positions] = rows`, as one write to the base."""

from ptec import ops
from ptec.ir import Node, Op, Value
from ptec.ops import Builder
from ptec.ops.attributes import Along, WriteSlice
from ptec.passes.rewrite import Rules
from ptec.shapes import product

RULES = Rules()
_WRITES: tuple[Op[Along | WriteSlice], ...] = (ops.PUT, ops.WRITE_SLICE)


def _before_reshapes(x: Value) -> Value:
    while reshape := x.made_by(ops.RESHAPE):
        x = reshape.inputs[0]
    return x


@RULES.on(ops.WRITE_SLICE)
def drop_overwritten(b: Builder, node: Node[WriteSlice]) -> Value | None:
    """`x[i] += y` writes its window twice."""
    x, update = node.inputs
    if (inner := x.made_by(ops.WRITE_SLICE)) and inner.attrs == node.attrs and inner.inputs[1].type == update.type:
        return b.copy(node, inner.inputs[0], update)
    return None


def _written_positions(b: Builder, write: Node[Along | WriteSlice]) -> Value:
    axis = write.attrs.axis
    if isinstance(write.attrs, Along):  # Through a lookup, which fails on an index that is out of range.
        return b.take(b.arange(write.output.shape[axis]), 0, write.inputs[1])
    return b.add(b.mul(b.arange(write.inputs[1].shape[axis]), write.attrs.step), write.attrs.start)


@RULES.on(ops.WRITE_SLICE)
def write_rows_of_base(b: Builder, node: Node[WriteSlice]) -> Value | None:
    """Otherwise the whole window would be copied out, changed, and copied back."""
    (base, update), axis = node.inputs, node.attrs.axis
    inner = _before_reshapes(update).made_by(*_WRITES)
    window = _before_reshapes(inner.inputs[0]).made_by(ops.SLICE) if inner else None
    if not inner or not window or window.inputs[0] is not base or inner.block is not node.block:
        return None
    if (
        not base.type.is_static
        or not update.type.is_static
        or update.type.max_bytes < b.target.profile.least_window_bytes
    ):
        return None
    shape, at = inner.output.shape, inner.attrs.axis
    width, trailing = product(shape[at + 1 :]), product(base.shape[axis + 1 :])
    if node.attrs.step != 1 or window.attrs.written != node.attrs or trailing % width:
        return None
    b.anchor = inner
    # Both are seen as rows of `width`. The window has runs of consecutive rows of the base.
    rows = b.add(b.unsqueeze(b.mul(b.arange(product(shape[:at])), shape[at]), 1), _written_positions(b, inner))
    per_index = trailing // width
    if product(base.shape[:axis]) > 1:
        run = window.attrs.length * per_index
        rows = b.add(rows, b.mul(b.elementwise("floor_divide", rows, run), base.shape[axis] * per_index - run))
    rows = b.reshape(b.add(rows, node.attrs.start * per_index), [rows.numel])
    flat = b.put(
        b.reshape(base, (base.numel // width, width)), 0, rows, b.reshape(inner.inputs[-1], (rows.numel, width))
    )
    result = b.reshape(flat, base.shape)
    inner.output.replace_with(b.reshape(b.apply(ops.SLICE, window.attrs, result), shape))
    return result
