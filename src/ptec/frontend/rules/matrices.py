"""Determinants, inverses and linear systems: LU and Cholesky factors, found in a loop of one step for each column."""

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.arrangements import diagonal, triangle
from ptec.frontend.rules.creation import eye
from ptec.frontend.rules.helpers.axes import forbid, positions
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.helpers.windows import pad_axis
from ptec.frontend.rules.indexing import gather
from ptec.frontend.rules.reductions import product
from ptec.ir import TensorType, Value
from ptec.shapes import Dim


def row_at(x: Term, index: Dim) -> Term:
    return Term(x.b, x.b.slice(x.value, -2, index, 1))


def column_at(x: Term, index: Dim) -> Term:
    return Term(x.b, x.b.slice(x.value, -1, index, 1))


def grid(b: Importer, x: Value) -> tuple[Term, Term]:
    return Term(b, positions(b, x, -2)), Term(b, positions(b, x, -1))


def transposed(b: Importer, x: Value, really: bool = True) -> Value:
    return b.transpose(x, -1, -2) if really else x


def identity(b: Importer, like: Value) -> Value:
    return b.expand(b.cast(eye(b, *like.shape[-2:]), like.dtype), like.shape)


def _swapped(b: Importer, x: Value, step: Dim, partner: Term) -> Value:
    """`x` with the row `step` of each matrix exchanged for another."""
    rows = grid(b, x)[0]
    order = rows.eq(step).choose(partner, rows.eq(partner).choose(step, rows))
    return gather(b, x, -2, b.expand(order.value, x.shape))


def _first_fault(b: Importer, faults: Value) -> Value:
    """LAPACK's `info`: the place of the first fault in each vector, counted from 1, or else 0."""
    size = faults.shape[-1]
    places = pad_axis(b, b.where(faults, b.arange(size, 1), size + 1), -1, 0, 1, size + 1)
    first = Term(b, b.reduce(ops.AMIN, places, [-1], keep=False))
    return (first > size).choose(0, first).value


def _singular_at(b: Importer, factors: Value) -> Value:
    return _first_fault(b, b.elementwise("eq", diagonal(b, factors), 0))


def _lu(b: Importer, x: Value) -> tuple[Value, Value]:
    """Both factors in one matrix, and the row that each step took its pivot from, counted from 1."""
    rows, columns = grid(b, x)
    steps = shapes.minimum(*x.shape[-2:])

    def eliminate(step: Dim, matrix: Value, pivots: Value) -> list[Value]:
        sizes = (rows >= step).choose(abs(column_at(Term(b, matrix), step)), -1).value
        best = b.call("argmax.out", sizes, -2, True, type=TensorType(DType.int64, (*x.shape[:-2], 1, 1)))
        a = Term(b, _swapped(b, matrix, step, Term(b, best)))
        pivot = column_at(row_at(a, step), step)
        ratios = column_at(a, step) / pivot.eq(0).choose(1, pivot)
        below = (columns > step).choose(a - ratios * row_at(a, step), columns.eq(step).choose(ratios, a))
        return [(rows > step).choose(below, a).value, b.write_slice(pivots, b.add(b.squeeze(best, -1), 1), -1, step)]

    factors, pivots = b.loop(steps, [x, b.full((*x.shape[:-2], steps), 0, DType.int64)], eliminate)
    return factors, pivots


def _permutation(b: Importer, factors: Value, pivots: Value) -> Value:
    """The matrix that exchanges rows as the factorization did."""
    partners = Term(b, b.unsqueeze(b.cast(pivots, DType.int64), -1)) - 1
    size = factors.shape[-2]
    start = b.expand(b.unsqueeze(b.arange(size), 1), (*factors.shape[:-1], 1))
    [order] = b.loop(pivots.shape[-1], [start], lambda step, rows: [_swapped(b, rows, step, row_at(partners, step))])
    return b.cast(b.elementwise("eq", order, b.arange(size)), factors.dtype)


def _substitute(b: Importer, matrix: Value, known: Value, upper: bool, unit: bool = False) -> Value:
    """Solves `matrix @ result = known`, reading only one triangle."""
    known = b.expand(known, b.broadcast([matrix.shape[:-2], known.shape[:-2]]) + known.shape[-2:])
    size, rows = matrix.shape[-1], grid(b, known)[0]

    def solve_row(done: Dim, partial: Value) -> list[Value]:
        step = size - 1 - done if upper else done
        x, column = Term(b, partial), column_at(Term(b, matrix), step)
        solved = row_at(x, step) if unit else row_at(x, step) / row_at(column, step)
        is_pending = rows < step if upper else rows > step
        return [is_pending.choose(x - column * solved, rows.eq(step).choose(solved, x)).value]

    return b.loop(size, [known], solve_row)[0]


@rule("linalg_solve_triangular", costly=True)
def solve_triangular(b: Importer, a: Value, known: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    a, known = (transposed(b, x, not left) for x in (a, known))
    return transposed(b, _substitute(b, a, known, upper == left, unitriangular), not left)


@rule("triangular_solve", costly=True)
def triangular_solve(b: Importer, known: Value, a: Value, upper: bool, transpose: bool, unit: bool) -> list[Value]:
    result = _substitute(b, transposed(b, a, transpose), known, upper != transpose, unit)
    return [result, b.expand(a, result.shape[:-2] + a.shape[-2:])]


@rule("linalg_lu_factor_ex", costly=True)
def lu_factor(b: Importer, x: Value, *, pivot: bool = True, check_errors: bool = False) -> list[Value]:
    if not pivot:
        raise UnsupportedError("it is supported only with pivoting")
    factors, pivots = _lu(b, x)
    info = _singular_at(b, factors)
    if check_errors:
        check_factorization(b, info, "An LU factorization")
    return [factors, pivots, info]


@rule("lu_unpack", costly=True)
def lu_unpack(b: Importer, factors: Value, pivots: Value, data: bool = True, order: bool = True) -> list[Value]:
    steps, nothing = shapes.minimum(*factors.shape[-2:]), b.full([0], 0, factors.dtype)
    left = b.slice(factors, -1, 0, steps)
    lower = b.add(triangle(b, left, -1, upper=False), identity(b, left))
    triangles = [lower, triangle(b, b.slice(factors, -2, 0, steps), 0, upper=True)] if data else [nothing, nothing]
    return [transposed(b, _permutation(b, factors, pivots)) if order else nothing, *triangles]


@rule("linalg_lu", costly=True)
def lu(b: Importer, x: Value, *, pivot: bool) -> list[Value]:
    factors, pivots, _ = lu_factor(b, x, pivot=pivot)
    return lu_unpack(b, factors, pivots)


@rule("linalg_lu_solve", costly=True)
def lu_solve(b: Importer, factors: Value, pivots: Value, known: Value, *, left: bool, adjoint: bool = False) -> Value:
    exchange, x = _permutation(b, factors, pivots), transposed(b, known, not left)
    if left != adjoint:
        x = _substitute(b, factors, _substitute(b, factors, b.matmul(exchange, x), upper=False, unit=True), upper=True)
    else:
        factors = transposed(b, factors)
        x = _substitute(b, factors, _substitute(b, factors, x, upper=False), upper=True, unit=True)
        x = b.matmul(transposed(b, exchange), x)
    return transposed(b, x, not left)


@rule("_linalg_solve_ex", costly=True)
def solve(b: Importer, a: Value, known: Value, *, left: bool, check_errors: bool) -> list[Value]:
    factors, pivots, info = lu_factor(b, a, check_errors=check_errors)
    is_vector = known.rank == 1 or shapes.same_shape(known.shape, a.shape[:-1])
    result = lu_solve(b, factors, pivots, b.unsqueeze(known, -1) if is_vector else known, left=left)
    return [b.squeeze(result, -1) if is_vector else result, factors, pivots, info]


@rule("linalg_inv_ex", costly=True)
def invert(b: Importer, a: Value, *, check_errors: bool) -> list[Value]:
    factors, pivots, info = lu_factor(b, a, check_errors=check_errors)
    return [lu_solve(b, factors, pivots, identity(b, a), left=True), info]


def _signed_product(b: Importer, entries: Value, pivots: Value) -> Value:
    """The product of a diagonal, negated for each exchange of rows."""
    is_exchanged = b.elementwise("ne", pivots, b.arange(pivots.shape[-1], 1))
    return product(b, b.where(is_exchanged, b.elementwise("neg", entries), entries), [-1])


@rule("_linalg_det", costly=True)
def determinant(b: Importer, a: Value) -> list[Value]:
    factors, pivots = _lu(b, a)
    return [_signed_product(b, diagonal(b, factors), pivots), factors, pivots]


@rule("_linalg_slogdet", costly=True)
def log_determinant(b: Importer, a: Value) -> list[Value]:
    factors, pivots = _lu(b, a)
    entries = Term(b, diagonal(b, factors))
    logarithm = b.reduce(ops.SUM, abs(entries).log().value, [-1], keep=False)
    return [_signed_product(b, entries.sign().value, pivots), logarithm, factors, pivots]


@rule("linalg_cholesky_ex", costly=True)
def cholesky(b: Importer, x: Value, *, upper: bool, check_errors: bool) -> list[Value]:
    columns = grid(b, x)[1]

    def eliminate(step: Dim, matrix: Value) -> list[Value]:
        a = Term(b, matrix)
        column = column_at(a, step) / row_at(column_at(a, step), step).sqrt()
        rest = a - column * Term(b, transposed(b, column.value))
        return [(columns > step).choose(rest, columns.eq(step).choose(column, a)).value]

    lower = triangle(b, b.loop(x.shape[-1], [transposed(b, x, upper)], eliminate)[0], 0, upper=False)
    info = _first_fault(b, (~(Term(b, diagonal(b, lower)) > 0)).value)
    if check_errors:
        check_factorization(b, info, "A Cholesky factorization")
    return [transposed(b, lower, upper), info]


rule("cholesky", costly=True)(lambda b, x, upper: cholesky(b, x, upper=upper, check_errors=True)[0])


@rule("cholesky_solve", costly=True)
def cholesky_solve(b: Importer, known: Value, factor: Value, upper: bool) -> Value:
    lower = transposed(b, factor, upper)
    return _substitute(b, transposed(b, lower), _substitute(b, lower, known, upper=False), upper=True)


rule("cholesky_inverse", costly=True)(lambda b, factor, upper: cholesky_solve(b, identity(b, factor), factor, upper))


@rule("_linalg_check_errors", exact=True)
def check_factorization(b: Importer, info: Value, name: str, **_: bool) -> None:
    forbid(b, b.cast(info, DType.bool), f"{name} is given a matrix that is singular or not positive definite")
