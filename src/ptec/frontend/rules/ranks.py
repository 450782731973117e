"""Ranks and pseudoinverses, from the singular values that pass a tolerance."""

import torch

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.axes import count_true
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.helpers.windows import pad_axis
from ptec.frontend.rules.spectra import mirrored, singular_factors, singular_values
from ptec.ir import Value
from ptec.ops.builder import Operand


def above_tolerance(b: Importer, x: Value, values: Value, atol: Operand | None, rtol: Operand | None) -> Term:
    """Which singular values of `x` count. Unless a tolerance says otherwise, those above its rounding."""

    def for_each_matrix(tolerance: Operand) -> Term:
        return Term(b, b.unsqueeze(b.scalar(tolerance, DType.float64), -1))

    absolute = for_each_matrix(0 if atol is None else atol)
    if rtol is None:
        rounding = for_each_matrix(shapes.maximum(*x.shape[-2:])) * torch.finfo(ops.to_torch(x.dtype)).eps
        relative = (absolute > 0).choose(0, rounding)
    else:
        relative = for_each_matrix(rtol)
    largest = Term(b, b.slice(pad_axis(b, values, -1, 0, 1), -1, 0, 1))
    return Term(b, values) > absolute.maximum(relative * largest)


@rule("linalg_matrix_rank.atol_rtol_tensor", "linalg_matrix_rank.atol_rtol_float", costly=True)
def matrix_rank(b: Importer, x: Value, *, atol: Operand | None, rtol: Operand | None, hermitian: bool) -> Value:
    values = singular_values(b, mirrored(b, x) if hermitian else x)
    return b.squeeze(count_true(b, above_tolerance(b, x, values, atol, rtol).value, -1), -1)


@rule("linalg_matrix_rank.default", "linalg_matrix_rank.tol_tensor", costly=True)
def older_matrix_rank(b: Importer, x: Value, tolerance: Operand, hermitian: bool) -> Value:
    return matrix_rank(b, x, atol=tolerance, rtol=0, hermitian=hermitian)


@rule("linalg_pinv.atol_rtol_tensor", "linalg_pinv.atol_rtol_float", costly=True)
def pseudoinverse(b: Importer, x: Value, *, atol: Operand | None, rtol: Operand | None, hermitian: bool) -> Value:
    left, values, right = singular_factors(b, mirrored(b, x) if hermitian else x)
    inverses = above_tolerance(b, x, values, atol, rtol).choose(1 / Term(b, values), 0)
    return b.matmul(b.mul(right, b.unsqueeze(inverses.value, -2)), left, transpose_b=True)


@rule("linalg_pinv.default", "linalg_pinv.rcond_tensor", "pinverse", costly=True)
def older_pseudoinverse(b: Importer, x: Value, rcond: Operand, hermitian: bool = False) -> Value:
    return pseudoinverse(b, x, atol=0, rtol=rcond, hermitian=hermitian)
