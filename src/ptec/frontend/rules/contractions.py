"""einsum and its relatives, as matrix products of two operands at a time."""

import math
from collections.abc import Hashable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from ptec import ops, shapes
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.arrangements import diagonal
from ptec.ir import Value
from ptec.shapes import Dim

Labels = Sequence[Hashable]
_FEW_POINTS = 25  # Eager finds Euclidean distances by a matrix product only among more points.


class _Operand(NamedTuple):
    """A tensor with a label of its own for each axis. Axes of size 1, which broadcast, are left out."""

    value: Value
    labels: list[Hashable]

    @property
    def sizes(self) -> dict[Hashable, Dim]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def arranged(self, b: Importer, *groups: Labels) -> Value:
        """With one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        shape = [shapes.product(self.sizes.get(label, 1) for label in group) for group in groups]
        return b.reshape(b.permute(self.value, order), shape)

    def summed(self, b: Importer, kept: set[Hashable]) -> "_Operand":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Operand(b.reduce(ops.SUM, self.value, axes, keep=False), [n for n in self.labels if n in kept])


def _singly(labels: Labels) -> list[Labels]:
    return [[label] for label in labels]


def _labelled(b: Importer, x: Value, given: Labels) -> _Operand:
    labels = [label for label, size in zip(given, x.shape, strict=True) if size != 1]
    x = b.reshape(x, (size for size in x.shape if size != 1))
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        x = diagonal(b, x, 0, first, second)
        labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + repeated[:1]
    return _Operand(x, labels)


def _multiply(b: Importer, x: _Operand, y: _Operand, kept: set[Hashable]) -> _Operand:
    if x.value.is_constant and not y.value.is_constant:
        x, y = y, x  # Weights are packed only as the right operand.
    x, y = x.summed(b, kept | set(y.labels)), y.summed(b, kept | set(x.labels))
    shared = [label for label in x.labels if label in y.labels]
    batch = [label for label in shared if label in kept]
    inner = [label for label in shared if label not in kept]
    rows, columns = ([label for label in own.labels if label not in shared] for own in (x, y))
    labels = batch + rows + columns
    if not inner:
        return _Operand(b.mul(x.arranged(b, *_singly(labels)), y.arranged(b, *_singly(labels))), labels)
    if batch:
        left, right = x.arranged(b, *_singly(batch), rows, inner), y.arranged(b, *_singly(batch), columns, inner)
        product = b.matmul(left, right, transpose_b=True)
    else:
        product = b.linear(x.arranged(b, *(_singly(rows) or [[]]), inner), y.arranged(b, columns, inner))
    sizes = y.sizes | x.sizes
    return _Operand(b.reshape(product, (sizes[label] for label in labels)), labels)


def contract(b: Importer, tensors: Sequence[Value], inputs: Sequence[Labels], output: Labels) -> Value:
    """Sums the product of `tensors` over the labels not in `output`. The pair with the smallest result goes first."""
    pairs = list(zip(tensors, inputs, strict=True))
    full: dict[Hashable, Dim] = {}
    for x, labels in pairs:
        for label, size in zip(labels, x.shape, strict=True):
            full[label] = max(full.get(label, size), size, key=shapes.upper)
    pairs = [(b.with_ones(x, tuple(map(full.__getitem__, labels))), labels) for x, labels in pairs]
    operands = [_labelled(b, b.cast(x, b.dtype), labels) for x, labels in pairs]

    def needed_after(pair: tuple[int, int]) -> set[Hashable]:
        return {*output, *(label for at, other in enumerate(operands) if at not in pair for label in other.labels)}

    def result_size(pair: tuple[int, int]) -> float:
        sizes, kept = operands[pair[0]].sizes | operands[pair[1]].sizes, needed_after(pair)
        return math.prod(shapes.upper(size) for label, size in sizes.items() if label in kept)

    while len(operands) > 1:
        first, second = min(combinations(range(len(operands)), 2), key=result_size)
        operands[first] = _multiply(b, operands[first], operands[second], needed_after((first, second)))
        del operands[second]
    return operands[0].summed(b, set(output)).arranged(b, *_singly(output))


def _labels(term: str, rank: int) -> list[Hashable]:
    """The axes under an ellipsis are numbered from its end, since that is how they broadcast."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


@rule("einsum")
def einsum(b: Importer, equation: str, tensors: Sequence[Value], **_: Any) -> Value:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    inputs = [_labels(term, x.rank) for term, x in zip(terms.split(","), tensors, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    return contract(b, tensors, inputs, _labels(result, len(b.result_types[0].shape)))


@rule("tensordot")
def tensordot(b: Importer, x: Value, y: Value, ours: Sequence[int], theirs: Sequence[int]) -> Value:
    paired = {their % y.rank: our % x.rank for our, their in zip(ours, theirs, strict=True)}
    left = list(range(x.rank))
    right = [paired.get(axis, x.rank + axis) for axis in range(y.rank)]
    return contract(b, [x, y], [left, right], [label for label in left + right if label not in paired.values()])


@rule("_trilinear")
def trilinear(b: Importer, *arguments: Any) -> Value:
    tensors, missing, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = tensors[0].rank + len(missing[0])
    *inputs, output = (
        [n for n in range(rank) if n not in axes and n - rank not in axes] for axes in (*missing, summed)
    )
    return contract(b, tensors, inputs, output)


@rule("bilinear")
def bilinear(b: Importer, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    result = einsum(b, "...i,oij,...j->...o", [x, weight, y])
    return b.add(result, bias) if bias else result


@rule("addbmm")
def addbmm(b: Importer, addend: Value, x: Value, y: Value, *, beta: Any, alpha: Any) -> Value:
    result = b.mul(einsum(b, "bik,bkj->ij", [x, y]), alpha)
    return result if beta == 0 else b.add(result, b.mul(addend, beta))


@rule("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_product(
    b: Importer, x: Value, weights: Value, ends: Value | None, bias: Value | None = None, *_: Any
) -> Any:
    """As in a mixture of experts, each run of rows has its own matrix. Each is a layer, so that it is packed once."""
    groups = weights.shape[0]
    if (x.rank, weights.rank) != (2, 3) or ends is None or bias or not isinstance(groups, int):
        return NotImplemented
    result, most = b.full((x.shape[0], weights.shape[2]), 0, x.dtype), shapes.upper(x.shape[0])
    start: Any = 0
    for group in range(groups):
        end: Any = b.item(b.select(ends, 0, group), 0, most)
        count = b.assume(end - start, 0, most)
        b.guard(shapes.less_equal(end, x.shape[0]), "a group of rows ends past the last row")
        product = b.matmul(b.slice(x, 0, start, count), b.select(weights, 0, group))
        result, start = b.write_slice(result, product, 0, start), end
    return result


@rule("cdist", "_cdist_forward")
def cdist(b: Importer, x: Value, y: Value, p: float, mode: int | None) -> Value:
    batch = b.broadcast([x.shape[:-2], y.shape[:-2]])

    def by_differences() -> list[Value]:
        type = x.type._replace(shape=(*batch, x.shape[-2], y.shape[-2]))
        return [b.call("_cdist_forward.out", x, y, p, 2, type=type)]

    def by_product() -> list[Value]:
        left, right = (b.reduce(ops.SUM, b.mul(points, points), [-1]) for points in (x, y))
        squares = b.sub(b.add(left, b.transpose(right, -1, -2)), b.mul(b.matmul(x, y, transpose_b=True), 2))
        return [b.elementwise("sqrt", b.clamp(squares, 0, None))]

    if p != 2 or mode == 2:
        return by_differences()[0]
    are_many = mode == 1 or shapes.less(_FEW_POINTS, shapes.maximum(x.shape[-2], y.shape[-2]))
    return b.branch(are_many, by_product, by_differences)[0]
