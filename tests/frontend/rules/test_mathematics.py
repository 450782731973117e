"""Formulas, reductions, losses, products, linear systems, element types and random numbers."""

import math

import pytest
import torch
from torch import linalg, special
from torch.export import Dim
from torch.nn import functional

import ptec
from tests.support import BACKENDS, Loaded, check, compiled, exported, instructions

ROWS = {0: Dim("n", min=1, max=40)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close_each(model, *inputs, rtol, atol=0.0):
    """Relative to each element, so that a large one hides no error in a small one."""
    for backend in BACKENDS:
        got = Loaded(compiled(exported(model, inputs), backend=backend))(*inputs)
        torch.testing.assert_close(got, list(model(*inputs)), rtol=rtol, atol=atol, equal_nan=True)


def test_functions_of_two_on_extreme_values():
    def model(x, y):
        x = x[:, None]
        return x.hypot(y), x.copysign(y), x.fmax(y), x.fmin(y), x.logaddexp(y), x.signbit(), x.sign(), *x.frexp()

    values = torch.tensor([0.0, -0.0, 1e-30, -3.0, 4.0, 1e30, math.inf, -math.inf])
    assert_close_each(model, values, values, rtol=1e-5)
    holed = torch.tensor([1.0, math.nan, -2.0])
    check(lambda x: (x[:, None].fmax(x), x[:, None].fmin(x), x.sign(), x.isfinite()), holed)


def test_activations_keep_their_tails():
    def model(x):
        return (
            functional.softplus(x),
            functional.softplus(x, 2, 1),
            functional.logsigmoid(x),
            functional.mish(x),
            x.exp2(),
        )

    # XNNPACK's exp gives 0 in place of a subnormal number.
    assert_close_each(model, torch.linspace(-60, 60, 97), rtol=1e-5, atol=torch.finfo().tiny)


def test_special_functions():
    def model(x, p):
        errors = x.erfc(), special.erfcx(x), special.log_ndtr(x), (p * 2 - 1).erfinv(), special.ndtri(p)
        return *errors, x.lgamma(), x.digamma(), x.polygamma(1), x.i0(), special.i1e(x)

    p = torch.tensor([0, 1e-30, 1e-9, 0.01, 0.4, 0.5, 0.500001, 0.9, 1, 1.5], dtype=torch.float64)
    assert_close_each(model, torch.linspace(-20.3, 24.1, 120, dtype=torch.float64), p, rtol=1e-8, atol=1e-300)


def test_rounding_and_division_are_exact():
    def model(x):
        return (x / 41).floor(), x.div(41, rounding_mode="trunc"), (x / 7).round(decimals=2), x.round(decimals=-1)

    check(model, torch.arange(-20.0, 20) * 41, tolerance=1e-7)


def test_integer_arithmetic():
    def model(x, y):
        return x % y, x // y, x.div(y, rounding_mode="trunc"), x.gcd(y), x.sum(0), x.fmod(y), x**y, x << y, x >> y

    check(model, (torch.tensor([7, -7, 2**60 + 1, 0, -1, 3, -1]), torch.tensor([-2, 2, 3, 5, -19, 39, 70])))


def test_floored_division_by_zero():
    check(lambda x: x // x.flip(0), torch.tensor([1.0, 0.0, -3.0, 0.7, 0.0, 0.0]))


def test_functions_of_sizes_and_of_items():
    def model(x):
        n = x.shape[0]
        return x * n**-0.5, x / torch.sym_sqrt(n), x + (n & 6), x.lerp(x * 2, x[0].item())

    check(model, torch.randn(7), torch.randn(40), torch.randn(1), dims=[ROWS])


def test_dropout_of_attention_weights_is_refused():
    with pytest.raises(ptec.PtecError, match=r"model\.eval\(\)"):
        compiled(exported(lambda x: functional.dropout(x.softmax(-1), 0.1), (torch.ones(2, 3),)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_reductions(dtype):
    def model(x):
        spreads = torch.var_mean(x, 0, correction=0), x.std(1), torch.std_mean(x), x.aminmax(dim=0), x.tanh().prod(0)
        norms = [linalg.vector_norm(x, order, 0) for order in (0, 1, 2, 3, math.inf)]
        return spreads, norms, x.logsumexp(0), x.log_softmax(0), functional.normalize(x)

    tolerance = {torch.float32: 1e-5, torch.float64: 1e-12, torch.float16: 2e-3}[dtype]
    check(model, *(torch.randn(n, 5, dtype=dtype) + 9 for n in (7, 40, 1)), dims=[ROWS], tolerance=tolerance)


def test_logsumexp_of_infinities():
    check(lambda x: x.logsumexp(1), torch.tensor([[-math.inf, -math.inf], [math.inf, 1], [-math.inf, 900]]))


def test_statistics_leave_the_delegate_only_for_their_exact_roots():
    def model(x):
        return x.var(1), x.std(1), x.norm(dim=1), functional.softplus(x)

    program = check(model, torch.randn(4, 8), backends=["xnnpack"]).program
    assert set(instructions(program)) == {"delegate", "aten::sqrt.out"}


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_losses(reduction):
    def model(x, classes, weight):
        shares, options = x.flip(1).softmax(1), {"reduction": reduction}
        return (
            functional.cross_entropy(x, classes, weight, ignore_index=1, label_smoothing=0.1, **options),
            functional.cross_entropy(x, shares, weight, label_smoothing=0.2, **options),
            functional.nll_loss(x, classes, **options),
            functional.binary_cross_entropy_with_logits(x * 30, shares, pos_weight=weight, **options),
            functional.smooth_l1_loss(x, shares, **options),
        )

    calls = [(torch.randn(n, 4), torch.randint(4, (n,)), torch.rand(4)) for n in (7, 40, 1)]
    check(model, *calls, dims=[ROWS, ROWS, None])


def test_einsum_and_its_relatives():
    def model(x, y, square):
        equations = ["bij,bkj->bik", "...j,...j", "bij,ckj->", "bij,bkl->lbi", "b...,b...->..."]
        products = [torch.einsum(equation, x, y) for equation in equations]
        triple = torch.einsum("bij,jj,bik->kb", x, square, y), functional.bilinear(x, y, square.expand(2, 4, 4))
        return products, triple, torch.tensordot(x, y, ([0, 2], [0, 2])), square[0].addbmm(x.mT, y)

    calls = [(torch.randn(n, 3, 4), torch.randn(n, 3, 4), torch.randn(4, 4)) for n in (7, 40, 1)]
    check(model, *calls, dims=[ROWS, ROWS, None])


def test_a_mixture_of_experts():
    from transformers import MixtralConfig, MixtralModel

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=8, num_hidden_layers=1, num_local_experts=4, initializer_range=0.5, **sizes)
    experts = MixtralModel(config).layers[0].mlp
    check(experts, *(torch.randn(1, n, 16) for n in (7, 40, 1)), dims=[{1: ROWS[0]}])


def test_a_norm_of_negative_order_is_zero_at_zero():
    check(lambda x: [linalg.vector_norm(x, order) for order in (-0.5, -2)], torch.tensor([0.0, 2.0]))


def test_distances():
    def model(x, y):
        return torch.cdist(x, y), torch.cdist(x, y[:5]), torch.cdist(x, y, p=1)

    check(model, *((torch.randn(n, 3), torch.randn(30, 3)) for n in (7, 20, 1)), dims=[{0: Dim("n", max=20)}, None])


def test_linear_systems():
    def model(a, known):
        definite = a @ a.mT + torch.eye(4)
        solved = linalg.solve(a, known), linalg.solve_triangular(definite, known, upper=True), a.inverse()
        return solved, a.det(), a.slogdet(), linalg.cholesky(definite), linalg.lu(a)

    calls = [(torch.randn(n, 4, 4) + 4 * torch.eye(4).flip(0), torch.randn(n, 4, 2)) for n in (3, 9, 1)]
    method = check(model, *calls, dims=[ROWS, ROWS])
    with pytest.raises(RuntimeError):
        method(torch.ones(1, 4, 4), torch.ones(1, 4, 2))


def test_a_factorization_without_a_rule_is_refused_by_name():
    with pytest.raises(ptec.PtecError, match="linalg_ldl_factor"):
        compiled(exported(linalg.ldl_factor, (torch.randn(3, 3),)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float64])
def test_promotion(dtype):
    def model(x, whole, lone):
        mixed = (
            x + whole,
            x * lone,
            x * 2,
            x + 0.5,
            x / whole,
            x > lone,
            x <= x[:, None],
            x.where(x > 1, whole),
            x.maximum(whole),
        )
        return mixed, x.sum(), x.cumsum(0), x.sqrt(), torch.cat([x, whole])

    inputs = torch.tensor([0, 1, 3]).to(dtype), torch.tensor([4, 1, -2], dtype=torch.int16), torch.tensor(1.5).double()
    check(model, inputs, tolerance=1e-2 if dtype is torch.bfloat16 else 1e-6)


def test_zero_dimensional_and_empty_tensors():
    def model(lone, empty):
        ordered = lone.sort(), lone.median(0), lone.cummax(0), lone.topk(1), empty.sort(0), empty.cumprod(0)
        return (
            ordered,
            lone.cumsum(0),
            lone.log_softmax(0),
            empty.sum(0),
            empty.prod(0),
            empty.logsumexp(0),
            empty + lone,
        )

    check(model, (torch.tensor(2.0), torch.zeros(0, 3)))


def test_rank_above_six():
    def model(x):
        return (x + x.mean(3, keepdim=True)).permute(7, 0, 6, 1, 5, 2, 4, 3).softmax(2), x.sort(1), x.var((0, 7))

    check(model, torch.randn(2, 3, 2, 2, 2, 2, 2, 3))


def test_random_numbers_have_their_distributions():
    count = 20_000

    def model(x, weights):
        reals = torch.rand_like(x), torch.normal(x + 3, 2.0), x.clone().uniform_(-1, 5), x.clone().exponential_(2)
        whole = torch.randint(2, 6, (count,)), torch.bernoulli(x + 0.3), weights.multinomial(count, replacement=True)
        return *reals, *whole, functional.dropout(x + 1, 0.5), weights.expand(count, 3).multinomial(2)[:, 1]

    inputs = torch.zeros(count), torch.tensor([1.0, 0.0, 3.0])
    for ours, theirs in zip(Loaded(compiled(exported(model, inputs)))(*inputs), model(*inputs), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        # The kernels cannot be seeded, and this is ten standard errors.
        margin = 0.1 * theirs.double().std().item()
        torch.testing.assert_close(torch.std_mean(ours.double()), torch.std_mean(theirs.double()), rtol=0, atol=margin)


def test_each_draw_is_new():
    method = Loaded(compiled(exported(lambda x: (x + torch.randperm(50), x + torch.randperm(50)), (torch.zeros(50),))))
    draws = [*method(torch.zeros(50)), *method(torch.zeros(50))]
    assert all(sorted(draw.tolist()) == list(range(50)) for draw in draws)
    assert len({tuple(draw.tolist()) for draw in draws}) == 4
