"""Jacobi's methods: plane rotations in a loop, until a matrix is diagonal or its columns are orthogonal.

They work in float64, on matrices whose largest magnitude is 1. A step rotates many disjoint pairs at once.
"""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ptec import ops
from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.rules.arrangements import diagonal
from ptec.frontend.rules.helpers.axes import forbid
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.matrices import grid, transposed
from ptec.frontend.rules.reflections import column_sums, identities
from ptec.ir import Value
from ptec.shapes import Dim

MOST_SWEEPS = 60
_EPSILON = sys.float_info.epsilon
# Far below rounding. Without it, the columns that a singular matrix loses would be rotated until they underflow.
_NEGLIGIBLE = 1e-30


def _partnered(x: Term, partners: Value) -> Term:
    return Term(x.b, x.b.take(x.value, -1, partners))


class _Rotation(NamedTuple):
    """One entry for each column. Partners have the same cosine and opposite sines."""

    partners: Value
    is_needed: Term
    cosine: Term
    sine: Term

    def of_columns(self, x: Value) -> Value:
        columns = Term(self.sine.b, x)
        return (self.cosine * columns - self.sine * _partnered(columns, self.partners)).value


def _rotation(b: Importer, partners: Value, own: Term, shared: Term, is_large: Term) -> _Rotation:
    """The least rotation that makes [[own, shared], [shared, the partner's own]] diagonal, where `is_large`."""
    places = Term(b, b.arange(partners.shape[0]))
    is_needed = is_large & places.ne(Term(b, partners))
    gap, twice = _partnered(own, partners) - own, 2 * shared
    is_lesser = (gap > 0) | (gap.eq(0) & (places < Term(b, partners)))
    tangent = is_lesser.choose(twice, -twice) / (abs(gap) + (gap * gap + twice * twice).sqrt())
    tangent = is_needed.choose(tangent, 0)
    cosine = 1 / (1 + tangent * tangent).sqrt()
    return _Rotation(partners, is_needed, cosine, cosine * tangent)


def _converged(
    b: Importer, x: Value, with_vectors: bool, rotate: Callable[[Value, Value], tuple[Value, _Rotation]]
) -> Sequence[Value]:
    """Sweeps until nothing is rotated. Gives the matrix, and if asked for, the product of the rotations."""
    batch, size = x.shape[:-2], x.shape[-1]
    flags = (*batch, 1, size)

    def step(turn: Dim, moved: Value, matrix: Value, *vectors: Value) -> list[Value]:
        # Columns i and j meet once in a sweep, on the turn i + j.
        partners = b.elementwise("remainder", b.sub(turn + size, b.arange(size)), size)
        matrix, rotation = rotate(matrix, partners)
        return [(Term(b, moved) | rotation.is_needed).value, matrix, *map(rotation.of_columns, vectors)]

    def sweep(count: Value, _: Value, *matrices: Value) -> list[Value]:
        return [b.add(count, 1), *b.loop(size, [b.full(flags, False, DType.bool), *matrices], step)]

    def goes_on(count: Value, moved: Value, *_: Value) -> Value:
        has_moved = Term(b, b.reduce(ops.ANY, moved, range(moved.rank), keep=False))
        return (has_moved & (Term(b, count) < MOST_SWEEPS)).value

    start = [x, identities(b, batch, size, size)] if with_vectors else [x]
    _, moved, *matrices = b.while_loop(
        [b.scalar(0, DType.int64), b.full(flags, True, DType.bool), *start], goes_on, sweep
    )
    forbid(b, moved, f"the factorization of a matrix has not converged in {MOST_SWEEPS} sweeps")
    return matrices


def orthogonalized(b: Importer, x: Value, with_vectors: bool) -> Sequence[Value]:
    """`x @ V`, whose columns are orthogonal, and V if asked for."""
    rounding = (Term(b, b.scalar(x.shape[-2], x.dtype)) + 4) * _EPSILON

    def rotate(matrix: Value, partners: Value) -> tuple[Value, _Rotation]:
        a = Term(b, matrix)
        own, shared = column_sums(a * a), column_sums(a * _partnered(a, partners))
        other = _partnered(own, partners)
        is_large = (abs(shared) > rounding * (own * other).sqrt()) & (own.minimum(other) > _NEGLIGIBLE**2)
        rotation = _rotation(b, partners, own, shared, is_large)
        return rotation.of_columns(matrix), rotation

    return _converged(b, x, with_vectors, rotate)


def diagonalized(b: Importer, x: Value, with_vectors: bool) -> Sequence[Value]:
    """`V.mT @ x @ V`, which is diagonal, and V if asked for. Assumes that `x` is exactly symmetric."""
    rows = grid(b, x)[0]

    def rotate(matrix: Value, partners: Value) -> tuple[Value, _Rotation]:
        is_pair = rows.eq(Term(b, partners))
        own = Term(b, b.unsqueeze(diagonal(b, matrix), -2))
        shared = column_sums(is_pair.choose(Term(b, matrix), 0))
        rounding = _EPSILON * abs(own * _partnered(own, partners)).sqrt()
        rotation = _rotation(b, partners, own, shared, abs(shared) > rounding.maximum(_NEGLIGIBLE))
        turned = rotation.of_columns(transposed(b, rotation.of_columns(matrix)))
        # Rounding would otherwise break the symmetry, and leave a little of what was cleared.
        symmetric = Term(b, b.add(turned, transposed(b, turned))) * 0.5
        return (is_pair & rotation.is_needed).choose(0, symmetric).value, rotation

    return _converged(b, x, with_vectors, rotate)
