"""Singular values, and the eigenvalues of symmetric matrices, with their vectors: Jacobi's rotations in a loop."""

from ptec import shapes
from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.arrangements import diagonal
from ptec.frontend.rules.helpers.axes import forbid
from ptec.frontend.rules.helpers.signs import mind_signs
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.indexing import gather
from ptec.frontend.rules.matrices import grid, transposed
from ptec.frontend.rules.reflections import column_lengths, householder, require_small, scale_of
from ptec.frontend.rules.rotations import diagonalized, orthogonalized
from ptec.frontend.rules.sorting import stable_sort
from ptec.ir import Value


def _normalized(b: Importer, x: Value) -> tuple[Value, Term]:
    """`x` in float64 with a largest magnitude of 1, and what it was divided by."""
    require_small(x)
    a = Term(b, b.cast(x, DType.float64))
    forbid(b, (a.isnan() | a.isinf()).value, "a matrix to be factored holds an infinity or a NaN")
    scale = scale_of(a, -2, -1)
    return (a / scale).value, scale


def _columns_in(b: Importer, x: Value, order: Value) -> Value:
    return gather(b, x, -1, b.expand(order, x.shape))


def mirrored(b: Importer, x: Value, triangle: str = "L") -> Value:
    """The symmetric matrix that one triangle of `x` stands for."""
    b.guard_same(*x.shape[-2:])
    rows, columns = grid(b, x)
    is_read = rows >= columns if triangle.upper() == "L" else rows <= columns
    return b.where(is_read.value, x, transposed(b, x))


def _is_wide(x: Value) -> bool:
    """Either answer gives right factors. Rotating the shorter side is quicker."""
    return bool(shapes.upper(x.shape[-2]) < shapes.upper(x.shape[-1]))


def singular_values(b: Importer, x: Value) -> Value:
    """In float64."""
    a, scale = _normalized(b, transposed(b, x, _is_wide(x)))
    [columns] = orthogonalized(b, a, with_vectors=False)
    values = stable_sort(b, (column_lengths(Term(b, columns)) * scale).value, x.rank - 1, descending=True)[0]
    return b.slice(b.squeeze(values, -2), -1, 0, shapes.minimum(*x.shape[-2:]))


def singular_factors(b: Importer, x: Value, is_full: bool = False) -> tuple[Value, Value, Value]:
    """U, S and V, in float64."""
    if _is_wide(x):
        return singular_factors(b, transposed(b, x), is_full)[::-1]
    count = shapes.minimum(*x.shape[-2:])
    a, scale = _normalized(b, x)
    columns, right = orthogonalized(b, a, with_vectors=True)
    lengths, order = stable_sort(b, column_lengths(Term(b, columns)).value, x.rank - 1, descending=True)
    columns, right = b.slice(_columns_in(b, columns, order), -1, 0, count), _columns_in(b, right, order)
    # Dividing columns by their lengths would give no vector for a value of zero. Reflections give a whole basis.
    width = x.shape[-2] if is_full else count
    basis, triangle = householder(b, columns, width)
    entries = b.pad(diagonal(b, b.slice(triangle, -2, 0, count)), [(0, width - count)])
    left = (Term(b, b.unsqueeze(entries, -2)) < 0).choose(-Term(b, basis), Term(b, basis))
    values = b.slice(b.squeeze((Term(b, lengths) * scale).value, -2), -1, 0, count)
    return left.value, values, right if is_full else b.slice(right, -1, 0, count)


@rule("linalg_svd", "_linalg_svd", costly=True)
def svd(b: Importer, x: Value, is_full: bool, with_vectors: bool = True, **_: object) -> list[Value]:
    if not with_vectors:
        nothing = b.full([0], 0, x.dtype)
        return [nothing, singular_values(b, x), nothing]
    left, values, right = singular_factors(b, x, is_full)
    mind_signs(b, "singular vectors", 0, 2)
    return [left, values, transposed(b, right)]


@rule("svd", costly=True)
def older_svd(b: Importer, x: Value, is_reduced: bool, with_vectors: bool) -> list[Value]:
    if not with_vectors:
        left, right = (b.full((*x.shape[:-2], size, size), 0, x.dtype) for size in x.shape[-2:])
        return [left, singular_values(b, x), right]
    left, values, right = svd(b, x, not is_reduced)
    return [left, values, transposed(b, right)]


rule("linalg_svdvals", costly=True)(lambda b, x, **_: singular_values(b, x))


@rule("linalg_eigh", "_linalg_eigh", costly=True)
def eigh(b: Importer, x: Value, triangle: str, with_vectors: bool = True) -> list[Value]:
    a, scale = _normalized(b, mirrored(b, x, triangle))
    rotated, *vectors = diagonalized(b, a, with_vectors)
    values, order = stable_sort(b, b.unsqueeze(diagonal(b, rotated), -2), x.rank - 1)
    values = b.squeeze((Term(b, values) * scale).value, -2)
    if not with_vectors:
        return [values, b.full([0], 0, x.dtype)]
    mind_signs(b, "eigenvectors", 1)
    return [values, _columns_in(b, vectors[0], order)]


rule("linalg_eigvalsh", costly=True)(lambda b, x, triangle: eigh(b, x, triangle, with_vectors=False)[0])
