"""Running consecutive layers in a loop over strips of one axis, so that the tensors between them never exist whole.

Each turn runs the same layers, with their own padding, on a strip of the sources. Rows near a strip's edge then come
out wrong, so strips overlap, and each keeps only its right rows. That assumes that:

    A row of each result depends on a fixed window of rows      `axes.reading` knows no other operation
    Strips start at a multiple of every stride                  They are counted in rows of the coarsest tensor
    A strip is shorter than the whole by such a multiple        So every tensor ends as the whole one does
    Wrong rows are harmless                                     Nothing that can trap is given any
"""

import math
from fractions import Fraction
from typing import NamedTuple

from ptec import ops
from ptec.backends.tiling import axes
from ptec.backends.tiling.axes import ROW_BY_ROW, Reading, Rows
from ptec.ir import Node, Value
from ptec.ir.graph import YIELD
from ptec.ops import Builder
from ptec.ops.layers import to_channels_last
from ptec.ops.quantized import DEQUANTIZE, stored
from ptec.passes.lifetimes import Lifetimes
from ptec.shapes import Dim, ceil_div, lower, maximum, minimum, same, upper


class _Source(NamedTuple):
    value: Value
    axis: int


def _codes(x: Value) -> Value:
    """Codes enter and leave a loop, and not their floats, so that integer kernels still find them."""
    return x.node.inputs[0] if x.node and x.op is DEQUANTIZE else x


def _like(b: Builder, x: Value, codes: Value) -> Value:
    """The inverse of `_codes`, for other codes."""
    return b.copy(x.node, codes) if x.node and x.op is DEQUANTIZE else codes


class Chain:
    """Grows from one node to those after it. A node that reads nothing of the chain stays before the loop."""

    def __init__(self, lifetimes: Lifetimes, start: int) -> None:
        self.lifetimes, self.end = lifetimes, start
        self.members: dict[Node, tuple[int, Reading]] = {}  # Each with the axis of its result.
        self.sources: dict[_Source, Rows] = {}
        self.rows: dict[Value, Rows] = {}
        self.results: dict[Value, int] = {}  # What is read after the chain, with its axis.
        self.length: Dim = 0  # Of the first source.
        self.unit = Fraction(1)  # The stride of the coarsest tensor.
        self.is_row_by_row = True

    @property
    def is_static(self) -> bool:
        return isinstance(self.length, int)

    def begin(self, axis: int) -> bool:
        node = self.lifetimes.nodes[self.end]
        found = axes.reading(node, axis)
        lengths = (
            [x.shape[own] for x, own in zip(node.inputs, found.axes, strict=True) if own is not None] if found else []
        )
        if not found or not lengths:
            return False
        self.length = lengths[0]
        return self._join(node, axis, found, Rows(Fraction(1), upper(self.length))) and self._advance()

    def grow(self) -> bool:
        """Takes in the next node. False if the chain must end before it."""
        node = self.lifetimes.nodes[self.end]
        if not node.regions and len(node.outputs) == 1:
            for axis in range(node.output.rank):
                found = axes.reading(node, axis) if node.output.shape[axis] != 1 else None
                if found and (rows := self._known_rows(node, found)) and self._join(node, axis, found, rows):
                    return self._advance()
        return not any(x in self.rows for x in node.reads()) and self._advance()

    def _advance(self) -> bool:
        self.end += 1
        self.results = {x: axis for x, axis in self.results.items() if self.lifetimes.outlives(x, self.end)}
        return True

    def _known_rows(self, node: Node, found: Reading) -> Rows | None:
        """Those of its operands together. None if it has none from here, or they disagree."""
        known = []
        for x, axis in zip(node.inputs, found.axes, strict=True):
            if x in self.rows and self.results[x] != axis:
                return None
            if axis is not None and (rows := self.rows.get(x) or self.sources.get(_Source(x, axis))):
                known.append(rows)
        if len({(rows.stride, rows.size) for rows in known}) != 1:
            return None
        return known[0]._replace(head=max(rows.head for rows in known), tail=max(rows.tail for rows in known))

    def _can_be_source(self, source: _Source, rows: Rows) -> bool:
        length = source.value.shape[source.axis]
        if stored(source.value):
            return False
        return length == rows.size if self.is_static else rows.stride == 1 and same(length, self.length)

    def _join(self, node: Node, axis: int, found: Reading, rows: Rows) -> bool:
        pairs = zip(node.inputs, found.axes, strict=True)
        sources = [_Source(x, own) for x, own in pairs if own is not None and x not in self.rows]
        result = found.window.over(rows, self.is_static)
        unit = max(self.unit, result.stride)
        if unit % self.unit or unit % result.stride or result.size < 2:
            return False
        if not all(self._can_be_source(source, rows) for source in sources):
            return False
        if found.may_trap and (rows.head or rows.tail):
            return False
        self.sources |= dict.fromkeys(sources, Rows(rows.stride, rows.size))
        self.members[node] = axis, found
        self.rows[node.output], self.results[node.output], self.unit = result, axis, unit
        self.is_row_by_row &= found.window == ROW_BY_ROW
        return True

    def _per_unit(self, rows: Rows) -> int:
        return int(self.unit / rows.stride)

    @property
    def reach(self) -> int:
        """In units, how much shorter than the whole a strip is, plus how far the next one may start from it."""
        rows = [self.rows[x] for x in self.results]
        slack = not self.is_static and self.unit > 1  # A dynamic strip may be almost a unit shorter.
        return min(((own.size - own.head - own.tail) // self._per_unit(own) for own in rows), default=0) - slack

    def _strips(self, turns: int) -> tuple[Dim, int, Dim, Dim]:
        """At run time: the number of turns, the units between strips, the start of the last, and the source's rows."""
        step, unit = math.ceil(self.reach / turns), int(self.unit)
        most = upper(self.length) - (self.reach - step) * unit
        last = maximum(ceil_div(self.length - most, unit), 0)
        length = minimum(maximum(self.length - last * unit, min(lower(self.length), most - unit + 1)), most)
        return ceil_div(last, step) + 1, step, last, length

    def _order(self, result: Value, channels_last: bool) -> tuple[int, ...]:
        """Of the axes in which a result is gathered. The right one spares transposing all of it afterwards."""
        goes_on = all(user.op not in (YIELD, ops.RESHAPE) for user in result.users)
        is_image = result.rank > 2 and any(node.op in ops.IMAGE_LAYERS for node in self.members)
        return to_channels_last(result.rank) if channels_last and goes_on and is_image else tuple(range(result.rank))

    def make_loop(self, b: Builder, turns: int, channels_last: bool = False) -> None:
        """Replaces the members by a loop that has at most so many turns."""
        b.anchor, b.origin = self.lifetimes.nodes[self.end - 1].next, next(reversed(self.members)).origin
        count, step, last, length = self._strips(turns)
        is_ragged = self.is_row_by_row and not self.is_static  # The last strip is then shorter, and repeats nothing.

        def turn(index: Dim, *wholes: Value) -> list[Value]:
            start = index * step if is_ragged else minimum(index * step, last)
            own_length = maximum(minimum(self.length - start, step), 1) if is_ragged else length
            b.origin = next(iter(self.members)).origin
            strips = self._compute(b, start, own_length)
            pairs = zip(wholes, orders.items(), strict=True)
            return [self._written(b, whole, x, strips[x], order, start) for whole, (x, order) in pairs]

        orders = {x: self._order(x, channels_last) for x in self.results}
        all_codes = {x: _codes(x) for x in self.results}
        empties = [b.empty((x.shape[axis] for axis in order), all_codes[x].dtype) for x, order in orders.items()]
        wholes = b.loop(ceil_div(self.length, step) if is_ragged else count, empties, turn)
        for (x, order), whole in zip(orders.items(), wholes, strict=True):
            codes, whole = all_codes[x], b.permute(whole, ops.inverse(order))
            x.replace_with(_like(b, x, whole))
            if codes in self.rows:  # A later loop may have reached back for them.
                codes.replace_with(whole)
        for node in self.members:
            node.erase()

    def _compute(self, b: Builder, start: Dim, length: Dim) -> dict[Value, Value]:
        cut: dict[_Source, Value] = {}
        for source, rows in self.sources.items():
            own_length = rows.size - int((self.length - length) / rows.stride) if self.is_static else length
            strip = b.slice(_codes(source.value), source.axis, start * self._per_unit(rows), own_length)
            cut[source] = _like(b, source.value, strip)
        strips: dict[Value, Value] = {}

        def operand(x: Value, axis: int | None) -> Value:
            if axis is not None:
                return strips.get(x) or cut[_Source(x, axis)]
            return b.copy(x.node, *x.node.inputs) if x.node and stored(x) else x  # Or it stays decoded throughout.

        for node, (axis, found) in self.members.items():
            b.origin = node.origin
            operands = list(map(operand, node.inputs, found.axes))
            strips[node.output] = axes.on_strip(b, node, axis, operands, start * self._per_unit(self.rows[node.output]))
        return strips

    def _written(
        self, b: Builder, whole: Value, result: Value, strip: Value, order: tuple[int, ...], start: Dim
    ) -> Value:
        """The wrong rows at its end are written too, since the next strip overwrites them."""
        axis, rows = order.index(self.results[result]), self.rows[result]
        skipped = minimum(start, 1) * rows.head
        strip = b.permute(_codes(strip) if result.op is DEQUANTIZE else strip, order)
        kept = b.slice(strip, axis, skipped, strip.shape[axis] - skipped)
        return b.write_slice(whole, kept, axis, start * self._per_unit(rows) + skipped)
