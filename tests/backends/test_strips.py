"""Layers that go by overlapping strips give what the whole tensors give, at every size."""

import importlib
import random

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from ptec.pte.model import JumpFalse
from ptec.target.profile import Profile
from tests.fuzz.tiles import strips_everywhere
from tests.support import check

WIDTH = 3


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def random_layer(rng, rank):
    conv, spread, most, mean = (
        getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose", "MaxPool", "AvgPool")
    )
    taps, stride, dilation = rng.choice((1, 2, 3, 5)), rng.choice((1, 1, 2, 3)), rng.choice((1, 1, 2))
    pad, pads = rng.randint(0, taps // 2), (rng.randint(0, 2), rng.randint(0, 2)) * rank

    def keeping(taps, stride=1):
        return conv(WIDTH, WIDTH, taps, stride, taps // 2)

    return rng.choice([
        lambda: conv(WIDTH, WIDTH, taps, stride, pad, dilation, groups=rng.choice((1, WIDTH))),
        lambda: conv(WIDTH, WIDTH, taps, stride, rng.randint(0, 3)),
        lambda: spread(WIDTH, WIDTH, taps, stride, pad, rng.randrange(stride)),
        lambda: most(taps, stride, pad),
        lambda: mean(taps, stride, pad, count_include_pad=rng.random() < 0.5),
        lambda: Lambda(lambda x, a, b: x + b(a(x).relu()), keeping(3), keeping(5)),
        lambda: Lambda(lambda x, a, b: a(x) * b(x).sigmoid(), keeping(3, 2), keeping(1, 2)),
        lambda: Lambda(lambda x, a, b: b(torch.cat([a(x), x], 1)), keeping(3), conv(2 * WIDTH, WIDTH, 1)),
        lambda: Lambda(lambda x: functional.pad(x, pads, value=0.5)),
        lambda: Lambda(lambda x: x[..., 1:-2]),
        lambda: Lambda(lambda x: functional.interpolate(x, scale_factor=2)),
        lambda: Lambda(lambda x: x.softmax(1) - x.mean(1, keepdim=True)),
    ])()  # fmt: skip


def loops(method):
    jumps = enumerate(method.program._executable.methods[0].instructions)
    return sum(isinstance(jump, JumpFalse) and jump.destination < at for at, jump in jumps)


def check_random_stack(seed):
    rng, rank, is_dynamic = random.Random(seed), 1 + seed % 2, seed % 4 > 1
    torch.manual_seed(seed)
    model = nn.Sequential(*(random_layer(rng, rank) for _ in range(rng.randint(2, 3))))
    longest = rng.randint(190, 200)
    lengths = [longest - 1, longest, 120, *rng.sample(range(120, longest), 6)] if is_dynamic else [longest]
    calls = [torch.randn(1, WIDTH, *[120 if seed % 8 == 1 else 60] * (rank - 1), length) for length in lengths]
    dims = ({rank + 1: Dim("length", min=120, max=longest)},) if is_dynamic else None
    with strips_everywhere(rng.randint(2, 7)):
        assert loops(check(model, *calls, dims=dims))


@pytest.mark.parametrize("seed", range(12))
def test_random_stacks(seed):
    check_random_stack(seed)


def test_every_length_from_one_window_to_several_strips():
    model = nn.Sequential(nn.Conv1d(1, 2, 5, 2), nn.ReLU(), nn.MaxPool1d(3, 2, 1), nn.Conv1d(2, 1, 3, padding=1))
    calls = [torch.randn(1, 1, length) for length in (40, *range(5, 100))]
    with strips_everywhere(4):
        assert loops(check(model, *calls, dims=({2: Dim("length", min=5, max=99)},))) == 1


def test_an_infinity_stays_in_its_windows():
    x = torch.randn(1, 1, 64)
    x[..., 31], x[..., 40] = torch.inf, torch.nan
    with strips_everywhere(5):
        check(nn.Sequential(nn.Conv1d(1, 1, 3, padding=1), nn.Conv1d(1, 1, 3, padding=1)), x, backends=["portable"])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.pad(x, (2, 2), mode="reflect").sin(),
        lambda x: x.exp() / x.exp().sum(-1, keepdim=True),
        lambda x: x.sin().softmax(-1).cumsum(-1),
        lambda x: x.sin() + x.cos().flip(-1),
        lambda x: x.sin()[0].T @ x.sin()[0],
        lambda x: x.sin()[..., ::2] + x.sin()[..., :12],
        lambda x: x.sin().reshape(1, 3, 8) * 2 + x.reshape(1, 4, 6).cos().reshape(1, 3, 8),
    ],
    ids=["reflection", "sum", "softmax", "flip", "both axes", "two strides", "reshapes"],
)
def test_what_reads_more_than_a_window_stays_outside(function):
    with strips_everywhere():
        check(function, torch.randn(1, 1, 24))


def test_an_empty_tensor_has_no_strips():
    with strips_everywhere():
        assert not loops(check(lambda x: functional.group_norm(x, 1), torch.randn(0, 4, 3)))


def test_no_division_sees_the_padding_of_a_strip():
    def model(x):
        return 1000 // (functional.pad(x, (1, 0))[..., :-1] + functional.pad(x * 0 + 1, (0, 1))[..., 1:] * first)

    first = torch.tensor([1] + [0] * 23)
    with strips_everywhere():
        check(model, torch.arange(1, 25).reshape(1, 24))


def test_a_block_of_queries_keeps_its_place_in_a_causal_mask():
    def model(q, k):
        return functional.scaled_dot_product_attention(q * 2, k, k, is_causal=True).sin()

    calls = [(torch.randn(1, 2, rows, 4), torch.randn(1, 2, rows, 4)) for rows in (9, 1, 20, 7, 8)]
    with strips_everywhere():
        assert loops(check(model, *calls, dims=({2: Dim("rows", min=1, max=20)},) * 2))


def test_codes_pass_from_one_loop_to_the_next():
    for module in "torch.ao.quantization.fx._decomposed", "executorch.kernels.quantized":
        importlib.import_module(module)

    def model(x):
        grid = 0.01, 0, -128, 127, torch.int8
        codes = torch.ops.quantized_decomposed.quantize_per_tensor(x.softmax(1), *grid)
        return torch.ops.quantized_decomposed.dequantize_per_tensor(codes, *grid).softmax(0)

    with strips_everywhere():
        assert loops(check(model, torch.randn(6, 6))) == 2


def test_large_images_take_turns():
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 1, 3, 2), nn.Flatten(), nn.Linear(225, 2))
    calls, dims = [torch.randn(batch, 1, 34, 34) for batch in (2, 5, 0, 1)], ({0: Dim("batch", max=5)},)
    options = {"dims": dims, "backends": ["xnnpack"]}
    assert not loops(check(model, *calls, **options))
    assert loops(check(model, *calls, **options, _profile=Profile(batch_bytes=1 << 16, least_pixels=200))) == 1
    assert not loops(check(model, *calls, **options, _profile=Profile(batch_bytes=1 << 16, least_pixels=2000)))
