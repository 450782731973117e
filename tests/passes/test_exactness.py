"""Results that are exact in eager, or that decide something, must come out the very same."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from ptec.errors import PtecWarning
from tests.support import Loaded, check, compiled, exported, instructions

length = Dim("length", min=1, max=64)
SQUARES = torch.arange(1.0, 65) ** 2


def exactly(model, *calls, **options):
    return check(model, *calls, tolerance=0, **options)


def outside_xnnpack(model, *example):
    return set(instructions(compiled(exported(model, example)))) - {"delegate", "executorch_prim::et_view.default"}


@pytest.mark.parametrize("axes", [0, 1, 2, (0, 1), (1, 2), (0, 2), (0, 1, 2)], ids=str)
def test_sums_and_means_of_whole_numbers(axes):
    def model(x):
        return x.sum(axes), x.mean(axes), x.sum(axes).long(), x.mean(axes) >= 1

    calls = [torch.ones(7, n, 41) for n in (41, 1, 47, 55, 64)]
    exactly(model, *calls, torch.randint(9, (7, 49, 41)).float(), dims=[{1: length}])
    exactly(model, calls[0])


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: functional.avg_pool1d(x.flatten(2), 41, 1),
        lambda x: functional.avg_pool2d(x, 7, 1, 3),
        lambda x: functional.avg_pool2d(x, 7, 1, 3, count_include_pad=False),
        lambda x: functional.avg_pool2d(x, 5, 3, ceil_mode=True),
        lambda x: functional.avg_pool2d(x, (7, 5), 1, divisor_override=1),
        lambda x: functional.avg_pool3d(x[None], 3, 1, 1, count_include_pad=False),
        lambda x: functional.adaptive_avg_pool2d(torch.stack([x, x]), 1),
    ],
)
def test_averages_of_windows(pool):
    torch.manual_seed(0)
    calls = [torch.randint(256, (1, 3, n, 11)).float() for n in (9, 7, 41)]
    exactly(pool, *calls, torch.full((1, 3, 14, 11), 255.0), dims=[{2: Dim("height", min=7, max=41)}])


def test_uneven_adaptive_windows_keep_a_constant():
    exactly(lambda x: functional.adaptive_avg_pool1d(x, 3), torch.full((1, 2, 121), 7.0))


def test_an_average_that_only_feeds_a_learned_layer_stays_a_pooling():
    model = nn.Sequential(nn.AvgPool2d(3, 1), nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 2, 1))
    assert not outside_xnnpack(model, torch.randn(1, 3, 9, 9))
    assert outside_xnnpack(model[:3], torch.randn(1, 3, 9, 9)) == {"aten::sum.IntList_out"}


@pytest.mark.parametrize(
    "model",
    [
        torch.sqrt,
        lambda x: (x**0.5).floor(),
        lambda x: (x + 1e-12).sqrt().long(),
        lambda x: (1 / (x + 1e-12).rsqrt()).ceil(),
        lambda x: torch.stack([x.sqrt() * 3, x.sqrt() * 4]).norm(dim=0),
        lambda x: torch.cond(x.sum() > 0, lambda y: (y + 1e-12).sqrt(), lambda y: -y, (x,)).long(),
    ],
)
def test_roots_of_squares(model):
    exactly(model, SQUARES)


def test_a_normalization_keeps_its_root_in_xnnpack():
    assert not outside_xnnpack(lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt(), torch.randn(3, 5))


def test_what_a_loop_carries_is_exact_for_the_next_turn():
    def model(x):
        def step(i, root, count):
            return i + 1, (x + 1e-12).sqrt(), count + root.long()

        return torch.while_loop(lambda i, *_: i < 2, step, (torch.tensor(0), x * 0, x.long() * 0))[2]

    exactly(model, SQUARES)


def test_a_fixed_filter_does_not_absorb_a_fraction():
    def model(mask):
        neighbours = functional.conv1d(mask, torch.ones(1, 1, 10))
        return neighbours * 0.1, functional.conv1d(mask, torch.full((1, 1, 10), 2.0)) + 0.1

    exactly(model, (torch.arange(30) > 9).float().view(1, 1, 30))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_before_it_decides(dtype):
    x = torch.arange(1.0, 250).to(dtype)
    exactly(lambda x: ((x / 7 * 7).long(), x / 3 + 1 > 1 + x * (1 / 3), (x * 200 * 2 / 4).isinf()), x)


@pytest.mark.parametrize("width", [48, 256, 300])
def test_layer_norm_with_a_large_mean(width):
    def model(x):
        return functional.layer_norm(x, x.shape[1:]), functional.group_norm(x[None], 3)

    torch.manual_seed(0)
    calls = [torch.randn(3, n) * 5 + 1013 for n in (width, 8, 400)]
    check(model, calls[0], tolerance=1e-3)
    check(model, *calls, dims=[{1: Dim("n", min=8, max=400)}], tolerance=1e-3)
    check(lambda x: functional.layer_norm(x, x.shape[1:], eps=1e-12), torch.full((2, width), 255.0))


def test_adding_zero_clears_the_sign_where_that_shows():
    def model(x):
        return 1 / (x + 0.0), 1 / (x - -0.0), 1 / (x + -0.0), 1 / (x - 0.0), (x + torch.zeros_like(x)).signbit()

    exactly(model, torch.tensor([-0.0, 0.0, 2.0]))
    assert instructions(compiled(exported(lambda x: x.sin() + 0.0, [torch.ones(2)]))) == ["aten::sin.out"]


def in_a_picture(pool):
    return lambda x: pool(x.view(1, 1, 2, -1), 2)


MAKERS = {
    "infinity": lambda x: x.abs().masked_fill(x == 0, math.inf),
    "largest": lambda x: x.abs().masked_fill(x == 0, torch.finfo().max),
    "pole": lambda x: 1 / x,
    "overflow": lambda x: (x * 60).exp(),
    "logarithm": torch.log,
    "root": torch.sqrt,
    "quotient": lambda x: x / x,
    "padding": lambda x: functional.pad(x, (1, 1), value=math.nan),
}
READERS = [
    torch.sqrt,
    torch.log,
    torch.relu,
    lambda x: (x + 1e-6).rsqrt(),
    lambda x: (-x).exp(),
    lambda x: x.maximum(torch.tensor(0.5)),
    lambda x: x.minimum(x.flip(0)),
    in_a_picture(functional.max_pool2d),
    in_a_picture(functional.avg_pool2d),
]


@pytest.mark.parametrize("maker", MAKERS)
def test_special_values_that_the_graph_makes(maker):
    check(lambda x: [read(MAKERS[maker](x)) for read in READERS], torch.tensor([4.0, 0.0, -2.0, 1.0, 1.0, 0.5, 1, 1]))


@pytest.mark.parametrize(
    "test", [torch.isnan, torch.isfinite, torch.nan_to_num, lambda x: x != x, lambda x: x == math.inf]
)
def test_special_inputs_that_the_graph_tests_for(test):
    def model(x):
        far = functional.linear(x.exp().view(4, 2), weight).relu()
        for _ in range(8):
            far = far * 0.5 + 1
        return [test(far), *(test(read(x)) for read in READERS)]

    weight = torch.rand(3, 2)
    check(model, torch.tensor([4.0, math.nan, 1.0, math.inf, 1.0, 0.5, 1.0, 1.0]))


def test_subnormal_numbers_that_the_graph_makes():
    def model(p, logits):
        return (
            (p + 1e-45).log(),
            p.clamp(min=1e-39).log(),
            p / (p + 1e-40),
            (p.relu() + 1e-38).rsqrt().log(),
            p * 1e-40 > 0,
            logits.exp() * (1 / p),
            logits.softmax(0).log(),
            (logits.sigmoid() * 2).log(),
        )

    check(model, (torch.tensor([0.0, 0.25, 0.75]), torch.tensor([-88.0, 0.0, 2.0])))


def test_a_layer_times_zero_keeps_its_sign():
    weight, kept = torch.randn(4, 3), torch.tensor([1.0, 0.0, 2.0, 0.0])
    check(lambda x: torch.atan2(torch.nn.functional.linear(x, weight) * kept, -torch.ones(4)), torch.randn(9, 3))


def test_a_long_product_that_is_subnormal():
    check(lambda p: (p.prod(-1).log(), p.cumprod(-1).log()), torch.full((1, 40), 0.1))


def test_a_selective_build_without_the_exact_kernel_gets_a_warning():
    program = exported(torch.sqrt, [SQUARES])
    with pytest.warns(PtecWarning, match=r"The sqrt .* Add aten::sqrt.out"):
        method = Loaded(compiled(program, operators=["aten::add.out"]))
    torch.testing.assert_close(method(SQUARES), [SQUARES.sqrt()])


def test_nan_passes_every_product_on_its_way_to_a_test():
    torch.manual_seed(0)
    layers = [nn.Conv2d(4, 3, 3, padding=1), nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(4, 2, 2), nn.Linear(6, 5)]

    def model(x, hidden):
        rows = x[:, 1]
        attended = (rows @ rows.mT).masked_fill(hidden, -math.inf).softmax(-1) @ rows
        results = [*(layer(x).relu() for layer in layers), x @ x.mT, x.sum(-1), attended]
        return [result.nan_to_num(7) for result in results]

    x = torch.randn(1, 4, 6, 6)
    x[0, 0, 1, 2] = math.nan
    check(model, (x, torch.ones(6, 6).triu().bool()))


@pytest.mark.parametrize("taps", [1, 2, 3, 5, 10, 26])
def test_an_infinity_stays_in_its_own_windows(taps):
    def model(x):
        padded = functional.pad(x, (1, 1), value=-math.inf)
        return functional.conv1d(padded, torch.ones(2, 1, taps), groups=2), functional.avg_pool1d(padded, taps, 1)

    check(model, torch.ones(1, 2, 40))


def test_the_magnitude_of_zero_is_positive():
    exactly(lambda x: 1 / x.abs(), torch.tensor([-0.0, 0.0, -2.0]))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_whose_scores_are_all_infinite(causal):
    def model(q, k):
        return functional.scaled_dot_product_attention(q.log(), k, k, is_causal=causal)

    check(model, (torch.tensor([[[0.0], [2.0], [0.0]]]), torch.tensor([[[1.0], [2.0], [3.0]]])))


def test_negation_keeps_the_sign_of_zero():
    exactly(lambda x: 1 / -(x > 0).float(), torch.tensor([-1.0, 2.0]))


def test_an_infinity_is_resized_as_in_eager():
    check(lambda x: functional.interpolate(1 / x, (3, 2), mode="bilinear"), torch.tensor([[[[1.0, 0.0], [2.0, 0.0]]]]))


def test_an_input_that_is_tested_keeps_its_nan_on_every_path():
    check(lambda x: (x.isfinite().all(), x.maximum(x.flip(0)), x.exp()), torch.tensor([1.0, math.nan, 2.0]))


def test_an_infinity_passes_a_fixed_filter():
    taps = torch.tensor([[[0.3, -0.6, 0.3]]])
    check(lambda x: torch.conv1d(x.log(), taps).minimum(torch.ones(1)), torch.tensor([[[1.0, 0.0, 0.0, 2.0, 3.0]]]))


@pytest.mark.parametrize(("width", "value"), [(200, 101325.0), (64, 1013.3), (1000, 101325.0), (50, 0.7)])
def test_a_constant_row_has_no_spread(width, value):
    def model(x):
        return functional.layer_norm(x, [width]), x.std(1), functional.instance_norm(x[None])

    got = Loaded(compiled(exported(model, [torch.ones(2, width)])))(torch.full((2, width), value))
    assert not any(result.any() for result in got)
    exactly(lambda x: model(x)[:2], torch.full((2, width), value))


def test_a_running_sum_that_decides():
    exactly(lambda x: x.cumsum(0).long(), torch.full((100,), 0.1))


def test_a_resized_mask():
    mask = torch.tensor([[[[0.0, 1, 0, 1, 0, 1]] * 2]])
    exactly(lambda m: functional.interpolate(m, scale_factor=1.5, mode="bilinear") > 0.5, mask)


def test_a_large_fixed_matrix_is_not_taken_for_a_learned_one():
    identity = torch.eye(129)
    exactly(lambda x: (x.mean(2) @ identity).long(), torch.ones(1, 129, 41))


def test_an_inverse_root_of_zero_after_a_sum():
    check(lambda x: (x + 0.25).rsqrt(), torch.tensor([-0.25, 3.75]))


def test_infinities_in_state():
    class Store(nn.Module):
        def __init__(self, first):
            super().__init__()
            self.register_buffer("best", torch.full((20_000,), first))

        def forward(self, x):
            before = (self.best + 1).log()
            self.best.copy_(x.masked_fill(x < 0, math.inf))
            return before

    class Read(nn.Module):
        def __init__(self, store):
            super().__init__()
            self.store = store

        def forward(self):
            return (self.store.best + 1).log()

    x = torch.tensor([-1.0])
    check(Store(math.inf), x.abs())
    store = Store(0.0)
    with pytest.warns(PtecWarning, match="share the state"):
        methods = Loaded(compiled({"write": exported(store, [x]), "read": exported(Read(store), [])}))
    methods.run("write", x)
    assert methods.run("read")[0].isinf().all()


def test_a_nan_passes_through_maximum_to_a_comparison():
    x = torch.tensor([1.0, torch.nan, -2.0, torch.nan] * 4)
    check(lambda x: (torch.maximum(x, torch.tensor(0.25)) > -1, torch.minimum(x, x * 2) < 9), x, x.flip(0))


def test_floor_division_gives_zero_the_sign_of_the_quotient():
    x = torch.tensor([-0.7, 0.7, -0.0, 0.0, -3.0, 0.2])
    check(lambda x: ((x // x.round()).reciprocal(), (x // -1.0).reciprocal(), (x // 2.0).reciprocal()), x, -x)
