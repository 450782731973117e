"""Lifting a layer that a loop applies to one row of a tensor at each turn into one product before the loop.

A product of one row reads all of its weights for that row, so a cell that a Python loop steps would spend half of its
time on its input. This assumes, and tests, that:

- the row is cut from a tensor that the loop does not change, and that the loop makes a turn for about every second row;
- each operation from the row to the product treats rows apart, and cannot fail on a row that the loop never reads;
- the results take little memory beside the tensor itself.

The body still takes its row by the same index, after the same guards.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ptec import ops, shapes
from ptec.ir import Node, Trait, Value
from ptec.ops import Builder
from ptec.ops.weight import to_torch
from ptec.shapes import Dim, symbols_in

_MOST_GROWTH = 8  # A lifted result may be this many times the tensor that it comes from,
_FREE_BYTES = 1 << 22  # or this large.
_SPARE_ROWS = 4  # For a loop that leaves out the first or last rows, which may be all of them.


class _Rows(NamedTuple):
    """A value of the body is `whole[at]`."""

    whole: Value
    at: Dim
    most_bytes: int


class _Lifting:
    def __init__(self, b: Builder, loop: Node) -> None:
        self._loop, [self._body] = loop, loop.regions
        self._before, self._within = (Builder(b.function, b.target) for _ in range(2))
        self._before.anchor = loop
        nodes = list(loop.nested())
        self._own = {*self._body.parameters, *(value for node in nodes for value in node.outputs)}
        self._symbols = {symbol for node in nodes for symbol in node.binds}
        self._rows: dict[Value, _Rows] = {}

    def _is_fixed(self, value: Value) -> bool:
        return value not in self._own and value.type.is_static

    def _cut(self, node: Node) -> _Rows | None:
        cut, loop, b = node.matching(ops.SLICE), self._loop.matching(ops.LOOP), self._before
        if not cut or not loop or cut.attrs.length != 1 or (source := node.inputs[0]) in self._own:
            return None
        axis, at = cut.attrs.axis, cut.attrs.start
        reads_most = shapes.upper(source.shape[axis] - 2 * loop.attrs.turns) <= _SPARE_ROWS
        if not reads_most or loop.binds[0] not in symbols_in([at]):
            return None
        whole = b.unsqueeze(b.move_axis(source, axis, 0), axis + 1)
        return _Rows(whole, at, max(_FREE_BYTES, _MOST_GROWTH * source.type.max_bytes))

    def _whole(self, node: Node, row: Value) -> Value | None:
        b, whole = self._before, self._rows[row].whole
        others = [x for x in node.inputs if x is not row]
        if node.op is ops.RESHAPE and shapes.same(row.numel, node.output.numel):
            return b.respell(whole, (whole.shape[0], *node.output.shape))
        if not all(map(self._is_fixed, others)):
            return None
        is_layer = node.op in (ops.LINEAR, ops.LAYER_NORM) and node.inputs[0] is row and isinstance(row.shape[-1], int)
        is_by_element = node.op.traits is Trait.ELEMENTWISE and all(_spreads_over(x, row) for x in others)
        return b.copy(node, *(whole if x is row else x for x in node.inputs)) if is_layer or is_by_element else None

    def _follow(self, node: Node) -> _Rows | None:
        if len(node.outputs) != 1 or not to_torch(node.output.dtype).is_floating_point:
            return None
        if symbols_in([node.output.shape]) & self._symbols or not node.inputs:
            return None
        if (row := next((x for x in node.inputs if x in self._rows), None)) is None:
            return self._cut(node)
        rows = self._rows[row]
        is_small = node.output.type.max_bytes * rows.whole.type.bounds[0] <= rows.most_bytes
        whole = self._whole(node, row) if is_small and not node.mentions() & self._symbols else None
        return rows._replace(whole=whole) if whole else None

    def _row_of(self, rows: _Rows) -> Value:
        return self._within.select(rows.whole, 0, rows.at)

    def _split(self, node: Node) -> Value | None:
        """`linear(cat([row, state]))`, as a sum of two products, of which one is lifted."""
        (x, weight, *bias), b = node.inputs, self._within
        joined = x.made_by(ops.CONCAT)
        if not joined or joined.attrs.axis != x.rank - 1 or not weight.is_constant or x.dtype.itemsize < 4:
            return None  # Half precision would round each of the two.
        parts = joined.inputs
        at = next((at for at in (0, len(parts) - 1) if parts[at] in self._rows), None)
        width, total = parts[at or 0].shape[-1], x.shape[-1]
        if at is None or not isinstance(width, int) or not isinstance(total, int):
            return None
        own = b.linear(parts[at], b.slice(weight, 1, total - width if at else 0, width), *bias)
        if own.node is None:
            return None
        rows = self._follow(own.node)
        own.node.erase()
        if rows is None:
            return None
        rest = b.concat(parts[:-1] if at else parts[1:], -1)
        return b.add(self._row_of(rows), b.linear(rest, b.slice(weight, 1, 0 if at else width, total - width)))

    def run(self) -> None:
        for node in list(self._body):
            self._within.anchor = node
            self._before.origin = self._within.origin = node.origin
            rows, is_product = self._follow(node), node.op is ops.LINEAR
            value = (self._row_of(rows) if rows else self._split(node)) if is_product else None
            if value:
                self._own.add(value)
                node.output.replace_with(value)
                node.erase()
            if rows:
                self._rows[value or node.output] = rows


def _spreads_over(x: Value, row: Value) -> bool:
    return x.rank <= row.rank and all(
        ours in (1, its) for ours, its in zip(x.shape[::-1], row.shape[::-1], strict=False)
    )


def loop_with_lifted_products(
    b: Builder, count: Dim, carried: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """As `b.loop`."""
    earlier = b.anchor.previous
    results, node = b.loop(count, carried, body), b.anchor.previous
    while node is not earlier and node.op is not ops.LOOP:
        node = node.previous
    if node is not earlier:
        _Lifting(b, node).run()
    return results
