"""QR factors, by one Householder reflection for each column, with LAPACK's signs."""

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.arrangements import triangle
from ptec.frontend.rules.creation import eye
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.helpers.windows import pad_axis
from ptec.frontend.rules.matrices import column_at, grid, row_at
from ptec.ir import Value
from ptec.shapes import Dim

LONGEST_SHORT_SIDE = 128


def require_small(x: Value) -> None:
    bound = min(map(shapes.upper, x.shape[-2:]))
    if bound > LONGEST_SHORT_SIDE:
        raise UnsupportedError(
            f"the shorter side of its matrix may be {bound}, and the limit is {LONGEST_SHORT_SIDE}; "
            "lower the bound of that side, or factor the matrix outside the model"
        )


def scale_of(x: Term, *axes: int) -> Term:
    """The largest magnitude, or 1 if all are zero. Divided by it, numbers can be squared whatever their size."""
    b, sizes = x.b, abs(x).value
    for axis in axes:
        if shapes.lower(sizes.shape[axis]) < 1:
            sizes = pad_axis(b, sizes, axis, 0, 1)
    largest = Term(b, b.reduce(ops.AMAX, sizes, axes))
    return largest.eq(0).choose(1, largest)


def column_sums(x: Term) -> Term:
    return Term(x.b, x.b.reduce(ops.SUM, x.value, [-2]))


def column_lengths(x: Term) -> Term:
    scale = scale_of(x, -2)
    scaled = x / scale
    return column_sums(scaled * scaled).sqrt() * scale


def identities(b: Importer, batch: shapes.Shape, rows: Dim, columns: Dim) -> Value:
    return b.expand(b.cast(eye(b, rows, columns), DType.float64), (*batch, rows, columns))


def _normal(b: Importer, x: Value, step: Dim) -> Term:
    """The unit normal of the mirror that clears a column below the diagonal. It is zero if that is clear already."""
    rows = grid(b, x)[0]
    column = (rows >= step).choose(column_at(Term(b, x), step), 0)
    is_clear = column_sums(abs((rows > step).choose(column, 0))).eq(0)
    column = column / scale_of(column, -2)
    head, length = row_at(column, step), column_sums(column * column).sqrt()
    normal = rows.eq(step).choose(head + (head < 0).choose(-length, length), column)
    return is_clear.choose(0, normal / column_sums(normal * normal).sqrt())


def _reflected(b: Importer, x: Value, normal: Term, step: Dim) -> Value:
    """Only the corner from `step` on changes, so a NaN spreads no further than in LAPACK."""
    a, (rows, columns) = Term(b, x), grid(b, x)
    is_inside = (rows >= step) & (columns >= step)
    image = a - normal * (2 * column_sums(is_inside.choose(normal * a, 0)))
    return is_inside.choose(image, a).value


def householder(b: Importer, x: Value, width: Dim) -> tuple[Value, Value]:
    """The first `width` columns of Q, and as many rows of R, of float64 matrices."""
    batch, height, steps = x.shape[:-2], x.shape[-2], shapes.minimum(*x.shape[-2:])

    def clear_column(step: Dim, matrix: Value, normals: Value) -> list[Value]:
        normal = _normal(b, matrix, step)
        return [_reflected(b, matrix, normal, step), b.write_slice(normals, normal.value, -1, step)]

    cleared, normals = b.loop(steps, [x, b.full((*batch, height, steps), 0, x.dtype)], clear_column)

    def reflect_back(done: Dim, q: Value) -> list[Value]:
        step = steps - 1 - done
        return [_reflected(b, q, column_at(Term(b, normals), step), step)]

    [q] = b.loop(steps, [identities(b, batch, height, width)], reflect_back)
    return q, triangle(b, b.slice(cleared, -2, 0, width), 0, upper=True)


@rule("linalg_qr", costly=True)
def qr(b: Importer, x: Value, mode: str) -> list[Value]:
    require_small(x)
    width = x.shape[-2] if mode == "complete" else shapes.minimum(*x.shape[-2:])
    q, r = householder(b, b.cast(x, DType.float64), width)
    return [b.full([0], 0, x.dtype) if mode == "r" else q, r]
