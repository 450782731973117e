"""The shortest least-squares solution of a linear system, from its singular values."""

from ptec import shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.axes import count_true
from ptec.frontend.rules.helpers.signs import readers_of
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.matrices import transposed
from ptec.frontend.rules.ranks import above_tolerance
from ptec.frontend.rules.spectra import singular_factors
from ptec.ir import Value


@rule("linalg_lstsq", costly=True)
def least_squares(b: Importer, a: Value, known: Value, rcond: float | None, *, driver: str | None) -> list[Value]:
    is_by_values = driver in ("gelsd", "gelss")
    if driver == "gels" or (rcond is not None and not is_by_values):
        raise UnsupportedError('it finds the rank from singular values, and this driver does not; pass driver="gelsd"')
    if rcond is not None and not 0 < rcond < 1:
        raise UnsupportedError("LAPACK's drivers disagree on an rcond that is not between 0 and 1; leave it out")
    if is_by_values and readers_of(b, 1):
        raise UnsupportedError("the size of its residuals depends on data; compute them from `A @ solution - B`")
    is_vector = known.rank == 1 or shapes.same_shape(known.shape, a.shape[:-1])
    known = b.cast(b.unsqueeze(known, -1) if is_vector else known, DType.float64)
    left, values, right = singular_factors(b, a)
    is_kept = above_tolerance(b, a, values, None, rcond)
    inverses = b.unsqueeze(is_kept.choose(1 / Term(b, values), 0).value, -1)
    solution = b.matmul(right, b.mul(inverses, b.matmul(transposed(b, left), known)))
    rank, nothing = b.squeeze(count_true(b, is_kept.value, -1), -1), b.full([0], 0, a.dtype)
    return [b.squeeze(solution, -1) if is_vector else solution, nothing, rank, values if is_by_values else nothing]
