"""The vocabulary that lowering rules are written in. Axes may be negative, and numbers stand for 0-d tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

from ptec.dtypes import DType
from ptec.ir import Op, TensorType, Value
from ptec.ops import elementwise, layers, movement
from ptec.ops.insertion import Inserter
from ptec.ops.movement import with_dim
from ptec.shapes import Dim, Scalar, Shape, any_of, equal, lower, product, same, same_shape, upper

Operand = Value | Scalar


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


class Builder(Inserter):
    # Creation

    def scalar(self, value: Operand, dtype: DType) -> Value:
        if isinstance(value, Value):
            return self.cast(value, dtype)
        return self.build(movement.SCALAR, value=value, dtype=dtype)

    def full(self, shape: Iterable[Dim], value: Operand, dtype: DType) -> Value:
        return self.expand(self.scalar(value, dtype), shape)

    def empty(self, shape: Iterable[Dim], dtype: DType) -> Value:
        return self.build(movement.EMPTY, type=TensorType(dtype, tuple(shape)))

    def arange(self, length: Dim, start: Dim = 0) -> Value:
        return self.build(movement.ARANGE, start=start, length=length)

    # Movement

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        shape = tuple(shape)
        self.guard_same(x.numel, product(shape))
        return self.respell(x, shape)

    def unsqueeze(self, x: Value, axis: int) -> Value:
        axis %= x.rank + 1
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Value, *axes: int) -> Value:
        dropped = {axis % x.rank for axis in axes}
        return self.reshape(x, (dim for axis, dim in enumerate(x.shape) if axis not in dropped))

    def with_rank(self, x: Value, rank: int) -> Value:
        """`x` with leading axes of size 1 added."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def conform(self, x: Value, shape: Sequence[Dim]) -> Value:
        """`x` with its sizes spelled as in `shape`, which the call is checked to match."""
        for ours, theirs in zip(x.shape, shape, strict=True):
            self.guard_same(ours, theirs)
        return self.respell(x, shape)

    def respell(self, x: Value, shape: Sequence[Dim]) -> Value:
        """`x` with a shape that is already known to have as many elements."""
        return x if x.shape == tuple(shape) else self.build(movement.RESHAPE, x, shape=tuple(shape))

    def expand(self, x: Value, shape: Iterable[Dim]) -> Value:
        shape = tuple(shape)
        x = self.with_ones(self.with_rank(x, len(shape)), shape)
        x = self.conform(x, [1 if ours == 1 else theirs for ours, theirs in zip(x.shape, shape, strict=True)])
        return x if x.shape == shape else self.build(movement.EXPAND, x, shape=shape)

    def permute(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(axis % x.rank for axis in order)
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, (x.shape[axis] for axis in order))
        return self.build(movement.PERMUTE, x, order=order)

    def transpose(self, x: Value, a: int, b: int) -> Value:
        order = list(range(x.rank))
        order[a], order[b] = order[b], order[a]
        return self.permute(x, order)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        order.insert(destination % x.rank, order.pop(source))
        return self.permute(x, order)

    def slice(self, x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
        """The caller sees to it that the window lies inside `x`."""
        if start == 0 and same(length, x.shape[axis]):
            return x
        step = 1 if length in (0, 1) else step
        return self.build(movement.SLICE, x, axis=axis % x.rank, start=start, length=length, step=step)

    def select(self, x: Value, axis: int, index: Dim) -> Value:
        return self.squeeze(self.slice(x, axis, index, 1), axis)

    def split(self, x: Value, axis: int, parts: int) -> list[Value]:
        """Equal parts."""
        size = x.shape[axis] // parts
        return [self.slice(x, axis, part * size, size) for part in range(parts)]

    def write_slice(self, x: Value, update: Value, axis: int, start: Dim, step: int = 1) -> Value:
        """`x` with a window replaced. It is done in place if `x` is not needed afterwards."""
        update = self.conform(update, with_dim(x.shape, axis % x.rank, update.shape[axis]))
        if start == 0 and same_shape(x.shape, update.shape):
            return update
        return self.build(movement.WRITE_SLICE, x, update, axis=axis % x.rank, start=start, step=step)

    def concat(self, xs: Sequence[Value], axis: int) -> Value:
        axis %= xs[0].rank
        xs = [self.conform(x, with_dim(xs[0].shape, axis, x.shape[axis])) for x in xs]
        xs = [x for x in xs if x.shape[axis] != 0] or xs[:1]
        return xs[0] if len(xs) == 1 else self.build(movement.CONCAT, *xs, axis=axis)

    def stack(self, xs: Sequence[Value], axis: int) -> Value:
        return self.concat([self.unsqueeze(x, axis) for x in xs], axis)

    def pad(self, x: Value, pads: Sequence[tuple[Dim, Dim]], value: Scalar = 0) -> Value:
        """Pads the last `len(pads)` axes, by amounts that are not negative."""
        if all(pair == (0, 0) for pair in pads):
            return x
        return self.build(movement.PAD, x, pads=((0, 0),) * (x.rank - len(pads)) + tuple(pads), value=value)

    def take(self, x: Value, axis: int, index: Value) -> Value:
        """Replaces `axis` by the axes of `index`, whose elements are not negative."""
        axis %= x.rank
        taken = self.build(movement.TAKE, x, self.reshape(index, [index.numel]), axis=axis)
        return self.reshape(taken, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))

    def put(self, x: Value, axis: int, index: Value, update: Value) -> Value:
        """The inverse of `take`, for a vector of indices. It is done in place if `x` is not needed afterwards."""
        update = self.expand(update, with_dim(x.shape, axis % x.rank, index.shape[0]))
        return self.build(movement.PUT, x, index, update, axis=axis % x.rank)

    # Arithmetic

    def cast(self, x: Value, dtype: DType, implicit: bool = False) -> Value:
        return x if x.dtype is dtype else self.build(elementwise.CAST, x, dtype=dtype, implicit=implicit)

    def elementwise(self, op: Op | str, *operands: Operand, **attrs: Any) -> Value:
        """Any operation in `elementwise.BY_NAME`. Numbers take the type of the last tensor."""
        op = elementwise.BY_NAME[op] if isinstance(op, str) else op
        dtype = [x.dtype for x in operands if isinstance(x, Value)][-1]
        xs = [x if isinstance(x, Value) else self.scalar(x, dtype) for x in operands]
        assert all(x.dtype is dtype for x in xs[op is elementwise.WHERE :]), f"{op} of {xs}"
        shape = elementwise.broadcast_shape(*(x.shape for x in xs))
        xs = [self._stretched(self.with_ones(x, shape), shape) for x in xs]
        self.broadcast([x.shape for x in xs])
        return self.build(op, *xs, **attrs)

    def with_ones(self, x: Value, shape: Shape) -> Value:
        """`x` with a plain 1 for each size that stands for one. If that is 0 instead, the result is empty too."""
        for axis in range(-x.rank, 0):
            ours, theirs = x.shape[axis], shape[axis]
            if elementwise.stands_for_one(ours, theirs):
                self.guard(any_of(equal(ours, 1), equal(theirs, 0)), "an empty axis cannot be broadcast")
                x = self.pad(x, [(0, 1 - ours), *[(0, 0)] * (-axis - 1)])
                x = self.respell(x, with_dim(x.shape, x.rank + axis, 1))
        return x

    def _stretched(self, x: Value, shape: Shape) -> Value:
        """Export takes a size such as min(2, n) for fixed. On a call where it is 1 instead, eager broadcasts it."""
        for axis in range(-x.rank, 0):
            ours, theirs = x.shape[axis], shape[axis]
            if isinstance(theirs, int) and lower(ours) <= 1 < upper(ours) == theirs:
                self.guard(any_of(equal(ours, 1), equal(ours, theirs)), f"the sizes {ours} and {theirs} must be equal")
                x = self.take(x, axis, self.elementwise("minimum", self.arange(theirs), ours - 1))
        return x

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        """The shape that all of `shapes` are checked to broadcast to. `expand` takes each tensor there."""
        result = elementwise.broadcast_shape(*shapes)
        for shape in shapes:
            for ours, theirs in zip(reversed(shape), reversed(result), strict=False):
                if ours != 1 and not elementwise.stands_for_one(ours, theirs):
                    self.guard_same(ours, theirs)
        return result

    def add(self, a: Operand, b: Operand) -> Value:
        return self.elementwise(elementwise.ADD, a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.elementwise(elementwise.SUB, a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.elementwise(elementwise.MUL, a, b)

    def div(self, a: Operand, b: Operand) -> Value:
        return self.elementwise(elementwise.DIV, a, b)

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        """At least one of `a` and `b` is a tensor."""
        return self.elementwise(elementwise.WHERE, condition, a, b)

    def clamp(self, x: Value, lo: float | None, hi: float | None) -> Value:
        return self.build(elementwise.CLAMP, x, lo=lo, hi=hi)

    # Reductions and layers

    def reduce(self, op: Op, x: Value, axes: Iterable[int], keep: bool = True) -> Value:
        axes = sorted({axis % x.rank for axis in axes}) if x.rank else []
        needed = tuple(axis for axis in axes if x.shape[axis] != 1)
        reduced = self.build(op, x, axes=needed) if needed else x
        return reduced if keep else self.squeeze(reduced, *axes)

    def centred(self, x: Value, axes: Sequence[int]) -> Value:
        """`x` less its mean. The second step takes away what the first rounded, so a constant row gives zeros."""
        for _ in range(2):
            x = self.sub(x, self.reduce(layers.MEAN, x, axes))
        return x

    def softmax(self, x: Value, axis: int) -> Value:
        return self.build(layers.SOFTMAX, x, axis=axis % x.rank)

    def _never_empty(self, a: Value, b: Value, axis: int) -> tuple[Value, Value]:
        """A sum of no products is zero, but kernels then write nothing. So one product of zeros is added."""
        if not self.function.may_be_zero(a.shape[-1]) or a.shape[-1] in a.shape[:-1]:
            return a, b
        return self.pad(a, [(0, 1)]), self.pad(b, [(0, 1), (0, 0)][:-axis])

    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        self.guard_same(x.shape[-1], weight.shape[1])
        x, weight = self._never_empty(x, weight, -1)
        return self.build(layers.LINEAR, x, weight, *([bias] if bias else []))

    def matmul(self, a: Value, b: Value, transpose_b: bool = False) -> Value:
        """Of operands with at least two axes each."""
        rank = max(a.rank, b.rank)
        if all(dim == 1 for dim in b.shape[:-2]) and (rank == 2 or b.is_constant):
            matrix = self.reshape(b, b.shape[-2:])
            return self.linear(self.with_rank(a, rank), matrix if transpose_b else self.transpose(matrix, 0, 1))
        self.guard_same(a.shape[-1], b.shape[-1 if transpose_b else -2])
        batch = elementwise.broadcast_shape(a.shape[:-2], b.shape[:-2])
        a, b = (self._stretched(self.with_ones(x, batch + x.shape[-2:]), batch + x.shape[-2:]) for x in (a, b))
        self.broadcast([a.shape[:-2], b.shape[:-2]])
        a, b = self._never_empty(a, b, -1 if transpose_b else -2)
        return self.build(layers.MATMUL, self.with_rank(a, rank), self.with_rank(b, rank), transpose_b=transpose_b)

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        masks: layers.Masks,
        scale: float,
        causal: Dim | None = None,
        safe: bool = False,
    ) -> Value:
        """See `layers.ATTENTION`. The batch of `k` and `v` broadcasts, and so may their heads."""
        heads = elementwise.broadcast_shape(k.shape[1:2], v.shape[1:2])
        k = self.expand(k, (q.shape[0], *heads, k.shape[2], q.shape[3]))
        v = self.expand(v, (*k.shape[:3], v.shape[3]))
        scores = (*q.shape[:3], k.shape[2])
        given = {name: self.with_ones(mask, scores) for name, mask in masks.given.items()}
        self.broadcast([scores, *(mask.shape for mask in given.values())])
        operands = (q, k, v, *given.values())
        return self.build(layers.ATTENTION, *operands, scale=float(scale), masks=tuple(given), causal=causal, safe=safe)
