"""The exponential of a matrix: a series for a fraction of it, squared as often as it was halved."""

from typing import cast

from ptec import ops
from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.axes import flat
from ptec.frontend.rules.helpers.terms import Term
from ptec.ir import Value
from ptec.shapes import Dim

_TERMS = 18  # Enough for float64 while the norm is at most 1.
_MOST_HALVINGS = 1024


@rule("linalg_matrix_exp", "matrix_exp", costly=True)
def matrix_exp(b: Importer, x: Value) -> Value:
    if x.shape[-1] == 0:
        return x
    x = b.cast(x, DType.float64)
    places = b.arange(x.shape[-1])
    identity = b.expand(b.cast(b.elementwise("eq", places, b.unsqueeze(places, 1)), x.dtype), x.shape)
    norms = Term(b, b.reduce(ops.SUM, b.elementwise("abs", x), [-2, -1]))
    halvings = ((norms > 1) & ~norms.isinf()).choose(norms.log2().floor() + 1, 0)
    fraction = b.mul(x, (0.5**halvings).value)

    def add_term(turn: Dim, total: Value) -> list[Value]:
        return [b.add(identity, b.div(b.matmul(fraction, total), _TERMS - turn))]

    def square(turn: Dim, power: Value) -> list[Value]:
        return [b.where((halvings > turn).value, b.matmul(power, power), power)]

    most = b.reduce(ops.AMAX, b.pad(flat(b, halvings.to(DType.int64).value), [(0, 1)]), [0])
    return b.loop(cast(Dim, b.item(most, 0, _MOST_HALVINGS)), b.loop(_TERMS, [identity], add_term), square)[0]
