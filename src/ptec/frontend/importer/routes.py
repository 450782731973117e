"""The way from a tensor to one of its views, kept short however many views lie between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ptec import ops
from ptec.frontend.importer.complex_pairs import part_type
from ptec.ir import Attributes, Op, TensorType, Value
from ptec.ops import Builder, inverse
from ptec.ops.attributes import Permute, Shaped, Slice
from ptec.shapes import Shape, product

View = Callable[[Value], Value]

_MOST_STEPS = 16


class _Move(NamedTuple):
    """A reshape, a permutation or a slice, which can be undone. `before` is the shape that it starts from."""

    op: Op
    attrs: Attributes
    before: Shape


def _merged(first: _Move, second: _Move) -> tuple[_Move, ...]:
    """The two as fewer moves, if they are of one kind."""
    match first.attrs, second.attrs:
        case Shaped(), Shaped(shape):
            return () if shape == first.before else (first._replace(attrs=second.attrs),)
        case Permute(earlier), Permute(later):
            order = tuple(earlier[axis] for axis in later)
            return () if list(order) == sorted(order) else (first._replace(attrs=Permute(order)),)
        case Slice() as outer, Slice() as inner if outer.axis == inner.axis:
            window = inner._replace(start=outer.start + outer.step * inner.start, step=outer.step * inner.step)
            return (first._replace(attrs=window),)
    return first, second


def _steps_of(b: Builder, view: View, source: TensorType, shape: Shape) -> list[_Move | View]:
    probe = b.empty(source.shape, part_type(source.dtype))
    value = b.respell(view(probe), shape)
    moves: list[_Move | View] = []
    while node := value.made_by(ops.RESHAPE, ops.PERMUTE, ops.SLICE):
        value = node.inputs[0]
        moves.insert(0, _Move(node.op, node.attrs, value.shape))
    return moves if value is probe else [lambda x: b.respell(view(x), shape)]


def _flat(b: Builder, x: Value) -> Value:
    return b.reshape(x, [x.numel])


@dataclass(frozen=True)
class Route:
    """`shape` is that of the tensor that it starts from."""

    shape: Shape
    steps: tuple[_Move | View, ...] = ()

    def extended(self, b: Builder, view: View, source: TensorType, shape: Shape) -> Route:
        """On to the result of `view`, which has this `shape`. The route so far gives a tensor of type `source`."""
        steps = list(self.steps)
        for step in _steps_of(b, view, source, shape):
            last = steps[-1] if steps else None
            if isinstance(last, _Move) and isinstance(step, _Move):
                steps[-1:] = _merged(last, step)
            else:
                steps.append(step)
        route = Route(self.shape, tuple(steps))
        if len(steps) <= _MOST_STEPS:
            return route
        positions = route._positions(b)
        return Route(self.shape, (lambda x: b.take(_flat(b, x), 0, positions),))

    def picked(self, b: Builder, base: Value) -> Value:
        for step in self.steps:
            base = b.apply(step.op, step.attrs, base) if isinstance(step, _Move) else step(base)
        return base

    def replaced(self, b: Builder, base: Value, update: Value) -> Value:
        """`base`, with the elements that the route picks replaced by `update`."""
        moves = [step for step in self.steps if isinstance(step, _Move)]
        if len(moves) == len(self.steps):
            return _undone(b, base, moves, update)
        index = _flat(b, self._positions(b))
        return b.reshape(b.put(_flat(b, base), 0, index, _flat(b, update)), base.shape)

    def _positions(self, b: Builder) -> Value:
        return self.picked(b, b.reshape(b.arange(product(self.shape)), self.shape))


def _undone(b: Builder, base: Value, moves: list[_Move], update: Value) -> Value:
    if not moves:
        return update
    (op, attrs, _), *rest = moves
    inner = _undone(b, b.apply(op, attrs, base), rest, update)
    if isinstance(attrs, Slice):
        return b.write_slice(base, inner, attrs.axis, attrs.start, attrs.step)
    return b.permute(inner, inverse(attrs.order)) if isinstance(attrs, Permute) else b.respell(inner, base.shape)
