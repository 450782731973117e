"""Branches that were captured from Python. Their sides may write to any tensor from outside, through any view."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.frontend.importer.aliasing import Boxed, Variable
from ptec.frontend.importer.bodies import inlined, values_of
from ptec.frontend.importer.progress import Side
from ptec.frontend.importer.walker import Walker, higher_order
from ptec.ir import Block, Value
from ptec.ops import Builder
from ptec.shapes import Condition, Expr, Scalar


class Outer:
    """The tensors that a region can write, as they were before it."""

    def __init__(self, b: Builder, operands: Sequence[Any]) -> None:
        values_of(operands)  # A view that is out of date is read here, where all later code can use the result.
        self._b = b
        self._before = {x.root: x.root.read() for x in operands if isinstance(x, Variable)}
        self._versions = {root: root.version for root in self._before}

    def before(self, root: Variable) -> Value:
        return self._before[root]

    def taken_back(self) -> dict[Variable, Value]:
        """What the region that is still open has written."""
        written = {root: root.read() for root, version in self._versions.items() if root.version != version}
        for root in written:
            root.rewind(self._before[root])
            self._versions[root] = root.version
        return written


def number_in(value: Value) -> Scalar | None:
    """The integer or the condition that a tensor was made from."""
    if value.rank or value.dtype not in (DType.int64, DType.bool):
        return None
    if value.is_constant:
        return value.weight.scalar  # type: ignore[no-any-return]
    node = value.made_by(ops.SCALAR)
    is_as_made = node is not None and (shapes.kind_of(node.attrs.value) is bool) == (value.dtype is DType.bool)
    return node.attrs.value if node and is_as_made and shapes.kind_of(node.attrs.value) is not float else None


def as_variable(value: Value) -> Variable:
    number = number_in(value)
    return Variable(value) if number is None else Boxed(value, number)


def guards_in(block: Block) -> tuple[Condition, ...]:
    return tuple(guard.attrs.condition for node in block if (guard := node.matching(ops.GUARD)))


def _merged(b: Builder, output: Value, results: Sequence[Value], sides: Sequence[Side]) -> Variable:
    """Notes in `sides` what each new symbol is there."""
    for axis, size in enumerate(output.shape):
        if output.node and isinstance(size, Expr) and size in output.node.binds:
            for side, result in zip(sides, results, strict=True):
                side.values[size] = result.shape[axis]
    numbers = [number for number in map(number_in, results) if number is not None]
    if len(numbers) < len(results):
        return Variable(output)
    symbol: Any = b.item(output, min(map(shapes.lower, numbers)), max(map(shapes.upper, numbers)))
    for side, number in zip(sides, numbers, strict=True):
        side.values[symbol] = number
    return Boxed(output, symbol)


@higher_order("python_cond")
def _branch(
    walker: Walker, _notes: Any, condition: Any, then: fx.GraphModule, other: fx.GraphModule, operands: Any
) -> Any:
    b = walker.b
    if isinstance(condition, bool):
        return list(map(as_variable, inlined(walker, then if condition else other, operands)))
    outer, regions = Outer(b, operands), (Block(), Block())
    results, writes = [], []
    for region, graph in zip(regions, (then, other), strict=True):
        with b.inside(region):
            results.append(inlined(walker, graph, operands))
            writes.append(outer.taken_back())
    written = list(writes[0] | writes[1])
    for region, own, values in zip(regions, writes, results, strict=True):
        region.end.set_inputs([*(own.get(root) or outer.before(root) for root in written), *values])
    outputs = b.joined(condition, regions)
    for root, value in zip(written, outputs, strict=False):
        root.write(b, value)
    conditions = condition, shapes.negate(condition)
    sides = tuple(Side((taken, *guards_in(region)), {}) for taken, region in zip(conditions, regions, strict=True))
    merged = [_merged(b, output, pair, sides) for output, *pair in zip(outputs[len(written) :], *results, strict=True)]
    walker.definitions |= dict.fromkeys(sides[0].values, sides)
    return merged
