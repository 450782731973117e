"""Loops that were captured from Python.

The runtime plans its memory ahead, so a tensor whose size changes from turn to turn is carried in one of its largest
size, beside its sizes. Trials of the body find that size.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import fx

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.errors import ShapeError, UnsupportedError
from ptec.frontend.graphs import SMALL_FACTOR, mutates
from ptec.frontend.importer.aliasing import Boxed, Variable
from ptec.frontend.importer.bodies import inlined, trial, values_of
from ptec.frontend.importer.lifting import loop_with_lifted_products
from ptec.frontend.importer.progress import WIDE, Quantity, Side, Turn, gain
from ptec.frontend.importer.python_branches import Outer, as_variable, guards_in, number_in
from ptec.frontend.importer.walker import Walker, higher_order
from ptec.ir import Block, Value
from ptec.ops.calls import KernelCall
from ptec.shapes import Dim, Expr

_GOES_ON, _INDEX = 0, 1  # The positions of the first two carried values.
_MOST_TRIALS = 8
_SELECTING = ("aten::nonzero", "aten::masked_select")  # They give at most as many elements as they take.


class _Loop:
    def __init__(self, walker: Walker, notes: Any, body: fx.GraphModule, first: Any, operands: Any) -> None:
        self._walker, self._b, self._body, self._operands = walker, walker.b, body, operands
        self._line, self._is_counted = notes["line"], notes["is_counted"]
        self._first: list[Value] = values_of(first)
        self._outer = Outer(walker.b, operands)
        self._written: list[Variable] = []
        self._count: Any = number_in(operands[0].read()) if notes["has_count"] else None
        self._turns: float = math.inf if self._count is None else max(shapes.upper(self._count), 0)
        self._quantities = list(self._found_in(notes["varying"]))
        self._gains: dict[int, int] = {}  # Of the integers that have no bound, by position.

    def _found_in(self, varying: list[list[int]]) -> Iterator[Quantity]:
        for position, (value, axes) in enumerate(zip(self._first, varying, strict=True)):
            yield from (Quantity(position, axis, value.shape[axis]) for axis in axes)
            number: Any = number_in(value)
            if number is not None and value.dtype is DType.int64:
                yield (quantity := Quantity(position, None, number))
                if position == _INDEX and self._turns < math.inf:
                    quantity.down.bound, quantity.up.bound = 0, max(self._turns - 1, 0)

    def _of(self, position: int) -> list[Quantity]:
        return [quantity for quantity in self._quantities if quantity.position == position]

    def _sizes(self, position: int) -> list[Quantity]:
        return [quantity for quantity in self._of(position) if quantity.axis is not None]

    # Finding the bounds

    def _stand_in(self, position: int, symbols: dict[Quantity, Expr]) -> Variable:
        b, first = self._b, self._first[position]
        sizes = {quantity.axis: symbols[quantity] for quantity in self._of(position)}
        if None in sizes:
            return Boxed(b.scalar(sizes[None], DType.int64), sizes[None])
        return Variable(b.empty([sizes.get(axis, size) for axis, size in enumerate(first.shape)], first.dtype))

    def _definitions(self, block: Block, given: Iterable[Expr]) -> dict[Expr, tuple[Side, ...]]:
        found: dict[Expr, tuple[Side, ...]] = {}
        for node in block.walk():
            for symbol in node.binds:
                if bind := node.matching(ops.BIND):
                    value = bind.attrs.value
                    if not shapes.symbols_in([value]).isdisjoint([*given, *found]):
                        found[symbol] = (Side((_within(value, symbol.lo, symbol.hi),), {symbol: value}),)
                elif isinstance(node.attrs, KernelCall) and node.attrs.kernel.name.startswith(_SELECTING):
                    left_out = self._b.new_symbol("d", 0, symbol.hi)
                    found[symbol] = (Side((), {symbol: node.inputs[0].numel - left_out}),)
                elif symbol in self._walker.definitions:
                    found[symbol] = self._walker.definitions[symbol]
        return found

    def _try(self) -> None:
        walker, b = self._walker, self._b
        before = {quantity: b.new_symbol("v", *quantity.tried) for quantity in self._quantities}
        was_trying, walker.is_trying = walker.is_trying, True
        try:
            with trial(b) as block:
                given = [self._stand_in(position, before) for position in range(len(self._first))]
                results = inlined(walker, self._body, [*given, *self._operands])
                self._written += [root for root in self._outer.taken_back() if root not in self._written]
                after = {
                    q: number_in(results[q.position]) if q.axis is None else results[q.position].shape[q.axis]
                    for q in before
                }
                goes_on: Any = number_in(results[_GOES_ON])
                turn = Turn(
                    True if goes_on is None else goes_on, guards_in(block), self._definitions(block, before.values())
                )
        finally:
            walker.is_trying = was_trying
        self._quantities = [quantity for quantity in self._quantities if after[quantity] is not None]
        self._learn([(quantity, before[quantity], after[quantity]) for quantity in self._quantities], turn)

    def _learn(self, steps: list[tuple[Quantity, Expr, Any]], turn: Turn) -> None:
        if not self._is_counted:
            self._turns = min([self._turns, *(quantity.most_turns(a, b, turn) for quantity, a, b in steps)])
        for quantity, before, after in steps:
            quantity.learn(before, after, turn, self._turns)
        free = [step for step in steps if step[0].axis is None and not step[0].is_known]
        unbounded = {before for _, before, _ in free}
        self._gains = {quantity.position: gain(after, turn, unbounded) for quantity, _, after in free}

    def _find_bounds(self) -> None:
        def knowledge() -> list[Any]:
            return [self._turns, *(quantity.tried for quantity in self._quantities)]

        if mutates(self._body) or not all(quantity.is_known for quantity in self._quantities):
            for _ in range(_MOST_TRIALS):
                known = knowledge()
                self._try()
                if known == knowledge() or all(quantity.is_known for quantity in self._quantities):
                    break
        for quantity in (q for q in self._quantities if q.axis is not None and q.up.bound is None):
            if not self._walker.is_trying:
                raise ShapeError(
                    f"The loop at {self._line} grows a tensor or a list, and has no bound that ptec can find. "
                    "ExecuTorch plans its memory ahead, so give it one: loop with `for _ in range(1000)` and `break`, "
                    "or assert the size within the loop, as in `assert len(items) <= 1000`."
                )
            quantity.up.bound = WIDE << 8  # The loop around this one may yet bound it.

    # Building the loop

    def _boxed_sizes(self, position: int, value: Value) -> list[Value]:
        sizes = [(value.shape[q.axis], q.range[1]) for q in self._sizes(position) if q.axis is not None]
        for size, most in sizes:
            self._b.guard(shapes.less_equal(size, most), f"a tensor that the loop grows must stay within {most} items")
        return [self._b.scalar(size, DType.int64) for size, _ in sizes]

    def _room(self, position: int) -> list[Dim]:
        most = {quantity.axis: int(quantity.range[1]) for quantity in self._sizes(position)}
        return [most.get(axis, size) for axis, size in enumerate(self._first[position].shape)]

    def _stored(self, position: int, value: Value, earlier: tuple[Value, Value] | None) -> Value:
        """`earlier` is what the turn was given, and the tensor that holds it."""
        b, room, axes = self._b, self._room(position), [quantity.axis for quantity in self._sizes(position)]
        value = b.conform(value, [value.shape[axis] if axis in axes else size for axis, size in enumerate(room)])
        if len(axes) == 1 and (axis := axes[0]) is not None:
            if earlier is None:
                empty = b.empty(room, value.dtype)
                return empty if value.shape[axis] == 0 else b.write_slice(empty, value, axis, 0)
            grown = value.made_by(ops.CONCAT)
            if grown and grown.attrs.axis == axis and grown.inputs[0] is earlier[0]:
                return b.write_slice(earlier[1], b.concat(grown.inputs[1:], axis), axis, earlier[0].shape[axis])
        pads = [(0, shapes.maximum(most - size, 0)) for most, size in zip(room, value.shape, strict=True)]
        return b.respell(b.pad(value, pads), room)

    def _packed(self, values: Sequence[Value], earlier: Sequence[tuple[Value, Value] | None]) -> list[Value]:
        packed = []
        for position in self._positions:
            sizes = self._boxed_sizes(position, values[position])
            packed += [self._stored(position, values[position], earlier[position]), *sizes]
        return packed

    @property
    def _positions(self) -> range:
        """A counted loop keeps its own flag and index."""
        return range(_INDEX + 1 if self._is_counted else 0, len(self._first))

    def _unpacked(self, position: int, carried: Iterator[Value], is_last: bool) -> tuple[Variable, Value]:
        b, stored = self._b, next(carried)
        value = stored
        for quantity in self._of(position):
            if quantity.axis is None:
                lo, hi = quantity.range
                number = b.item(stored, lo, hi + (is_last and position == _INDEX))
                if not is_last:
                    self._guard_growth(position, number)
                return Boxed(stored, number), stored
            size: Any = b.item(next(carried), *quantity.range)
            value = b.slice(value, quantity.axis, 0, size)
        return Variable(value), stored

    def _guard_growth(self, position: int, number: Any) -> None:
        if (factor := min(self._gains.get(position, 0), SMALL_FACTOR)) > 1:
            most = (2**63 - 1) // factor
            self._b.guard(_within(number, -most, most), f"an integer passes 64 bits in the loop at {self._line}")

    def _turn(self, index: Dim | None, *carried: Value) -> list[Value]:
        b, remaining = self._b, iter(carried)
        for root in self._written:
            root.write(b, next(remaining))
        own = (
            []
            if index is None
            else [as_variable(b.scalar(x, dtype)) for x, dtype in ((True, DType.bool), (index, DType.int64))]
        )
        pairs = [self._unpacked(position, remaining, is_last=False) for position in self._positions]
        earlier = [None] * len(own) + [(variable.read(), stored) for variable, stored in pairs]
        results = inlined(self._walker, self._body, [*own, *(variable for variable, _ in pairs), *self._operands])
        written = self._outer.taken_back()
        if written.keys() - self._written:
            raise UnsupportedError("its body changes a tensor only at sizes that no trial has")
        return [*(written[root] for root in self._written), *self._packed(results, earlier)]

    def run(self) -> list[Variable]:
        b = self._b
        if number_in(self._first[_GOES_ON]) is False or self._turns == 0:
            return list(map(as_variable, self._first))
        self._find_bounds()
        first = [*map(self._outer.before, self._written), *self._packed(self._first, [None] * len(self._first))]
        if self._is_counted:
            last = loop_with_lifted_products(b, self._count, first, self._turn)
        else:
            flag = len(self._written)
            last = b.while_loop(first, lambda *carried: carried[flag], lambda *carried: self._turn(None, *carried))
        remaining = iter(last)
        for root in self._written:
            root.write(b, next(remaining))
        unused = list(map(Variable, self._first[: self._positions.start]))
        return unused + [self._unpacked(position, remaining, is_last=True)[0] for position in self._positions]


def _within(value: Any, lo: float, hi: float) -> Any:
    ends = [(lo, value)] * math.isfinite(lo) + [(value, hi)] * math.isfinite(hi)
    return shapes.all_of(*(shapes.less_equal(a, b) for a, b in ends))


@higher_order("python_while_loop")
def _loop(walker: Walker, notes: Any, _test: Any, body: fx.GraphModule, first: Any, operands: Any) -> Any:
    return _Loop(walker, notes, body, first, operands).run()
