"""Graphs that XNNPACK rewrites by itself while it loads them."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tests.support import check, instructions

LAYERS = {
    "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4),
    "transposed": lambda: nn.ConvTranspose2d(4, 4, 3, 2, padding=1),
    "max": lambda: nn.MaxPool2d(3, 1, 1),
    "average": lambda: nn.AvgPool2d(2, 1),
    "linear": lambda: nn.Linear(6, 6),
    "sum": lambda: lambda x: x + x.tanh(),
}
CLAMPS = [
    lambda x: x.relu().clamp(min=1e-6),
    lambda x: functional.relu6(x.clamp(-1, 0.5)).clamp(0.1, 0.4),
    lambda x: x.clamp(max=-0.1).relu(),
    lambda x: x.clamp(-math.inf, math.inf).clamp(0.25, 1),
    lambda x: x.relu().transpose(2, 3).clamp(0.25, 1),
]


def rounded(x, scale=1 / 32):
    grid = scale, 0, -128, 127, torch.int8
    return torch.ops.quantized_decomposed.dequantize_per_tensor(
        torch.ops.quantized_decomposed.quantize_per_tensor(x, *grid), *grid
    )


@pytest.fixture(autouse=True)
def seeded():
    import torch.ao.quantization.fx._decomposed

    torch.manual_seed(0)


@pytest.mark.parametrize("name", LAYERS)
def test_clamps_in_a_row(name):
    layers = [LAYERS[name]() for _ in CLAMPS]

    def model(*xs):
        return [clamp(layer(x)) for clamp, layer, x in zip(CLAMPS, layers, xs, strict=True)]

    check(model, tuple(torch.randn(5, 1, 4, 6, 6)))


@pytest.mark.parametrize("layer", ["conv", "max"])
def test_a_clamp_after_an_integer_layer(layer):
    codes, bias = torch.randint(-20, 20, (4, 4, 3, 3), dtype=torch.int8), torch.zeros(4)

    def model(x):
        weight = torch.ops.quantized_decomposed.dequantize_per_tensor(codes, 1 / 128, 0, -127, 127, torch.int8)
        x = rounded(x)
        x = functional.conv2d(x, weight, bias, padding=1) if layer == "conv" else functional.max_pool2d(x, 3, 1, 1)
        return rounded(rounded(x.clamp(0.25, 2)).clamp(0.5, 1))

    program = check(model, torch.randn(1, 4, 6, 6), backends=["xnnpack"], tolerance=1 / 30).program
    assert instructions(program) == ["delegate"]


def test_a_long_chain_of_functions_on_codes():
    def model(x):
        x = rounded(x)
        for function in [torch.abs, torch.neg] * 6:
            x = rounded(function(x))
        return x

    assert instructions(check(model, torch.randn(40), backends=["xnnpack"]).program) == ["delegate"]


def test_reshapes_of_codes_in_a_row():
    check(lambda x: rounded(rounded(rounded(x).view(4, 6)).view(2, 12)).tanh(), torch.randn(24), backends=["xnnpack"])


def test_padding_before_a_convolution():
    weight = torch.randn(4, 1, 3, 3)

    def model(x):
        padded = [functional.pad(x.tanh(), (0, 0, 2, 1, 0, 3), value=value) for value in (0.0, 1.0)]
        return [functional.conv2d(part.permute(0, 3, 1, 2), weight, stride=2, groups=4) for part in padded]

    check(model, *(torch.randn(1, n, 5, 4) for n in (6, 3, 9)), dims=[{1: Dim("n", min=3, max=9)}])


def test_transposed_operands_and_squares():
    def model(x, y):
        squares = x * x
        return x @ y.tanh().transpose(0, 1), (x[0] @ y[:, 0].sin()).relu(), squares.mean((0, 1)), squares + 1

    calls = [(torch.randn(2, 4, n), torch.randn(n, 2, 3)) for n in (5, 1, 8)]
    n = Dim("n", min=1, max=8)
    check(model, *calls, dims=[{2: n}, {0: n}])
