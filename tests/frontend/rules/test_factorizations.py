"""QR, singular values and eigenvalues, and what is built on them."""

import warnings

import pytest
import torch
from torch import linalg
from torch.export import Dim

import ptec
from ptec.errors import PtecWarning
from ptec.frontend.rules import rotations
from tests.support import Loaded, check, compiled, exported

pytestmark = pytest.mark.filterwarnings("ignore:.*other signs than eager")

BATCH = {0: Dim("batch", max=16)}
PORTABLE = ["portable"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def awkward(rows, columns, dtype):
    """Random, zero, of rank one and two, with repeated values, with graded columns, and with a zero column."""
    x = torch.randn(8, rows, columns, dtype=dtype)
    x[1], x[2], x[3] = 0, 1, torch.eye(rows, columns)
    x[4] = x[4, :, :2] @ x[0, :2]
    x[5] = torch.matmul(*linalg.svd(x[5], full_matrices=False)[::2])
    x[6] *= torch.logspace(0, -20, columns)
    x[7, :, 0] = 0
    return x


def at_all_scales(x):
    extreme = 1e30 if x.dtype is torch.float32 else 1e250
    return [(x * scale, torch.tensor(scale, dtype=x.dtype)) for scale in (1, extreme, 1 / extreme)]


@pytest.mark.parametrize(
    ("shape", "dtype", "is_full", "tolerance"),
    [((6, 4), torch.float64, True, 1e-13), ((3, 5), torch.float32, False, 1e-5)],
)
def test_singular_factors(shape, dtype, is_full, tolerance):
    def model(x, scale):
        u, s, vh = linalg.svd(x, full_matrices=is_full)
        count = s.shape[-1]
        return s / scale, (u[..., :count] * (s / scale)[:, None]) @ vh[:, :count], u.mT @ u, vh @ vh.mT

    x = awkward(*shape, dtype)
    calls = [*at_all_scales(x), at_all_scales(x[:1])[0]]
    method = check(model, *calls, dims=[BATCH, None], tolerance=tolerance)
    for special in (torch.nan, torch.inf):
        with pytest.raises(RuntimeError):
            method(x.index_fill(1, torch.tensor(0), special), calls[0][1])


@pytest.mark.parametrize(("dtype", "triangle", "tolerance"), [(torch.float64, "L", 1e-13), (torch.float32, "U", 1e-5)])
def test_symmetric_factors_read_one_triangle(dtype, triangle, tolerance):
    def model(x, scale):
        values, v = linalg.eigh(x, triangle)
        return linalg.eigvalsh(x, triangle) / scale, (v * (values / scale)[:, None]) @ v.mT, v.mT @ v

    x = awkward(5, 5, dtype)
    x[5] = (x[5] * torch.tensor([1, 1, 1, -1, -1])) @ x[5].T
    check(model, *at_all_scales(x), at_all_scales(x[:1])[0], dims=[BATCH, None], tolerance=tolerance)


def test_qr_has_eagers_signs():
    def model(x, scale):
        factors = [linalg.qr(x), linalg.qr(x, "complete"), linalg.qr(x.mT, "r")]
        return [(q, r / scale) for q, r in factors]

    x = awkward(5, 3, torch.float64)[[0, 1, 3, 5, 6, 7]]
    x[0, 0, 0] = 0
    check(model, *at_all_scales(x), at_all_scales(-x[:1])[0], dims=[BATCH, None], tolerance=1e-13)


def test_one_file_takes_tall_and_wide_matrices():
    def model(x):
        u, s, v = torch.svd(x)
        return (u * s) @ v.T, u.T @ u, linalg.qr(x)

    calls = [torch.randn(shape) for shape in [(5, 3), (2, 6), (9, 6), (1, 3), (4, 1)]]
    check(model, *calls, dims=[{0: Dim("rows", max=9), 1: Dim("columns", max=6)}], backends=PORTABLE)


def test_ranks_and_pseudoinverses():
    def model(x, tolerance):
        inverses = linalg.pinv(x), linalg.pinv(x[:, :3], rtol=0.3, hermitian=True)
        return inverses, linalg.matrix_rank(x), linalg.matrix_rank(x, tolerance)

    x = awkward(5, 3, torch.float32)
    check(model, (x, torch.rand(8)), (x[4:5], torch.tensor([1.5])), dims=[BATCH, BATCH], backends=PORTABLE)


def test_norms_and_condition_numbers():
    def model(x):
        return linalg.matrix_norm(x, "nuc"), linalg.matrix_norm(x[0], 2), linalg.cond(x), torch.norm(x[0], "nuc")

    check(model, torch.randn(3, 4, 3), torch.randn(1, 4, 3), dims=[BATCH], backends=PORTABLE)


def test_a_file_does_not_grow_with_the_matrix():
    sizes = []
    for size in (4, 32):
        method = check(linalg.svdvals, torch.randn(size, size), backends=PORTABLE)
        sizes.append(len(method.program.to_bytes()))
    assert sizes[1] < sizes[0] + 2048


def test_a_call_that_does_not_converge_fails(monkeypatch):
    monkeypatch.setattr(rotations, "MOST_SWEEPS", 1)
    method = Loaded(compiled(exported(linalg.svdvals, [torch.eye(4)])))
    assert method(torch.eye(4))[0].tolist() == [1] * 4
    with pytest.raises(RuntimeError):
        method(torch.randn(4, 4))


def test_vectors_are_warned_of_only_if_they_are_used():
    def with_fixed_signs(x):
        with torch.no_grad():
            v = linalg.eigh(x).eigenvectors
        return v * v[..., :1, :].sign()

    with pytest.warns(PtecWarning, match=r"eigenvectors.*test_factorizations.py:\d+.*other signs"):
        check(with_fixed_signs, torch.randn(3, 3), backends=PORTABLE)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        check(lambda x: linalg.eigh(x).eigenvalues, torch.randn(3, 3), backends=PORTABLE)


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (linalg.svd, torch.eye(3), r"returns the singular vectors.*sign\(\)"),
        (linalg.eigh, torch.eye(3), r"returns the eigenvectors.*sign\(\)"),
        (linalg.svdvals, torch.eye(129), "may be 129, and the limit is 128"),
        (lambda x: linalg.svdvals(torch.complex(x, x)), torch.eye(3), "linalg_svdvals"),
    ],
)
def test_refusals(model, x, message):
    with pytest.raises(ptec.PtecError, match=message):
        compiled(exported(model, [x]))
