"""What a node reads to make a stretch of one axis of its result. Such an axis is said to have rows."""

from fractions import Fraction
from typing import NamedTuple

from ptec import ops
from ptec.dtypes import FLOATS
from ptec.ir import Node, Trait, Value
from ptec.ops import Builder, with_dim
from ptec.ops.attributes import Along, Attention, Conv, Matmul, Pad, Permute, Pool, Reduce, Shaped, Slice
from ptec.ops.layers import window_count
from ptec.ops.quantized import Round
from ptec.shapes import Dim, ceil_div, product, same

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


class Rows(NamedTuple):
    """Of a tensor that is computed from a strip of the sources, as if that strip were all there is."""

    stride: Fraction  # Rows of the first source for each of its own.
    size: int  # In the whole tensor, at its largest.
    head: int = 0  # How many at the start of a strip are wrong, unless the tensor starts there too.
    tail: int = 0


class Window(NamedTuple):
    """Row j of the result reads `extent` rows from `j * step - before`. If it `spreads`, row j writes those instead."""

    extent: int = 1
    step: int = 1
    before: int = 0
    after: int = 0
    spreads: bool = False

    def size(self, rows: Dim) -> Dim:
        if self.spreads:
            return (rows - 1) * self.step - self.before - self.after + self.extent
        return window_count(rows, self.extent, self.step, (self.before, self.after), 1)

    def over(self, rows: Rows, is_static: bool) -> Rows:
        extent, step, before, after, spreads = self
        count = self.size(rows.size)
        assert isinstance(count, int)
        if spreads:
            head, tail = ((wrong - 1) * step - pad + extent for wrong, pad in ((rows.head, before), (rows.tail, after)))
            return Rows(rows.stride / step, count, max(0, head), max(0, tail))
        # The last window may stop short of the end, but only a static size tells by how much.
        short = (rows.size + before + after - extent) % step if is_static else 0
        head, tail = ceil_div(rows.head + before, step), ceil_div(rows.tail + after - short, step)
        return Rows(rows.stride * step, count, max(0, head), max(0, tail))


ROW_BY_ROW = Window()


class Reading(NamedTuple):
    axes: tuple[int | None, ...]  # For each operand, its axis with the rows, or None if it is read whole.
    window: Window = ROW_BY_ROW
    may_trap: bool = False  # It may fail on the wrong rows at a strip's edges.


def _of_first(node: Node, axis: int, window: Window = ROW_BY_ROW) -> Reading:
    return Reading((axis, *[None] * (len(node.inputs) - 1)), window)


def _broadcasting(node: Node, axis: int) -> tuple[int | None, ...]:
    from_end = axis - node.output.rank
    return tuple(x.rank + from_end if x.rank >= -from_end and x.shape[from_end] != 1 else None for x in node.inputs)


def _of_image(node: Node, attrs: Conv | Pool, axis: int) -> Reading | None:
    if axis == 0:
        return _of_first(node, 0)
    if attrs.channels_last or axis == 1:
        return None
    at = axis - 2
    taps = attrs.window[at] if isinstance(attrs, Pool) else node.inputs[1].shape[axis]
    if not isinstance(taps, int):
        return None
    (before, after), spreads = attrs.pads[at], node.op is ops.CONV_TRANSPOSE
    extra = attrs.extra[at] if isinstance(attrs, Conv) and attrs.extra else 0
    window = Window(attrs.dilation[at] * (taps - 1) + 1, attrs.stride[at], before, after - extra, spreads)
    return _of_first(node, axis, window)


def _of_reshape(node: Node, axis: int) -> Reading | None:
    old, new = node.inputs[0].shape, node.output.shape
    outer = product(new[:axis])
    own = next((at for at in range(len(old)) if old[at] != 1 and product(old[:at]) == outer), None)
    if own is None:
        return None
    if same(old[own], new[axis]):
        return Reading((own,))
    old_row, new_row = product(old[own + 1 :]), product(new[axis + 1 :])
    if not isinstance(old_row, int) or not isinstance(new_row, int) or not old_row or not new_row:
        return None
    if old_row % new_row == 0:
        return Reading((own,), Window(old_row // new_row, old_row // new_row, spreads=True))
    if new_row % old_row == 0 and isinstance(old[own], int):
        return Reading((own,), Window(new_row // old_row, new_row // old_row))
    return None


def _of_slice(node: Node, attrs: Slice) -> Reading | None:
    after = attrs.start + (attrs.length - 1) * attrs.step + 1 - node.inputs[0].shape[attrs.axis]
    if not isinstance(attrs.start, int) or not isinstance(after, int):
        return None
    return Reading((attrs.axis,), Window(1, attrs.step, -attrs.start, after))


def _of_matmul(node: Node, attrs: Matmul, axis: int) -> Reading:
    last = node.output.rank - 1
    if axis < last - 1:
        return Reading(_broadcasting(node, axis))
    return Reading((axis, None)) if axis < last else Reading((None, last - attrs.transpose_b))


def _of_attention(node: Node, axis: int) -> Reading | None:
    q, k, v, *masks = _broadcasting(node, axis)
    if axis == 0:
        return Reading((q, k, v, *masks))
    return Reading((q, None, None, *masks)) if axis == 2 else None


def reading(node: Node, axis: int) -> Reading | None:
    """None if a row of the result needs more than a window of rows, or the operation is not known."""
    op, attrs, is_last = node.op, node.attrs, axis == node.output.rank - 1
    if node.output.numel == 0:  # A reshape of nothing relates no axes.
        return None
    if Trait.ELEMENTWISE in op.traits or op is ops.EXPAND:
        return Reading(_broadcasting(node, axis), may_trap=op.name in _DIVISIONS and node.output.dtype not in FLOATS)
    if op in (ops.LINEAR, ops.LAYER_NORM) or (isinstance(attrs, Round) and not attrs.whole):
        return None if is_last else _of_first(node, axis)
    match attrs:
        case Conv() | Pool():
            return _of_image(node, attrs, axis)
        case Shaped():
            return _of_reshape(node, axis)
        case Permute(order):
            return Reading((order[axis],))
        case Slice():
            return _of_slice(node, attrs) if attrs.axis == axis else Reading((axis,))
        case Pad(pads):
            before, after = pads[axis]
            is_fixed = isinstance(before, int) and isinstance(after, int)
            return Reading((axis,), Window(1, 1, before, after)) if is_fixed else None  # type: ignore[arg-type]
        case Reduce(axes):
            return None if axis in axes else Reading((axis,))
        case Matmul():
            return _of_matmul(node, attrs, axis)
        case Attention():
            return _of_attention(node, axis)
        case Along(along) if op is ops.TAKE:
            return Reading((None, 0), may_trap=True) if axis == along else Reading((axis, None))
        case Along(along) if op in (ops.CONCAT, ops.SOFTMAX):
            return None if axis == along else Reading((axis,) * len(node.inputs))
    return _of_first(node, 0) if op is ops.RESIZE_BILINEAR and axis == 0 else None


def on_strip(b: Builder, node: Node, axis: int, operands: list[Value], first_row: Dim) -> Value:
    """The node again, on strips of the operands that have rows."""
    attrs, found = node.attrs, reading(node, axis)
    assert found
    own, count = found.axes[0], None
    if own is not None:
        count = found.window.size(operands[0].shape[own])
    if isinstance(attrs, Shaped) and count is not None:
        attrs = Shaped(with_dim(attrs.shape, axis, count))
    elif isinstance(attrs, Slice) and attrs.axis == axis and count is not None:
        attrs = attrs._replace(length=count)
    elif isinstance(attrs, Attention) and attrs.causal is not None and axis == 2:
        attrs = attrs._replace(causal=attrs.causal + first_row)
    return b.apply(node.op, attrs, *operands)
