"""Layers with half-precision weights, which are neither cast at every call nor stored as float32."""

import copy

import pytest
import torch
from torch import nn

from tests.quantization.support import float_share, frozen
from tests.support import Loaded, assert_same, compiled, exported, instructions


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(512, 256) / 16)

    def forward(self, x):
        return x @ self.weight


def normalized_convolution():
    layers = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, groups=64))
    nn.init.uniform_(layers[1].weight, -2, 2)
    return layers


LAYERS = {
    "small": (lambda: nn.Linear(128, 256), (3, 128)),
    "large": (lambda: nn.Linear(512, 512), (3, 512)),
    "product": (Transposed, (2, 3, 512)),
    "convolution": (normalized_convolution, (1, 64, 7, 7)),
    "transposed convolution": (lambda: nn.ConvTranspose2d(128, 128, 3, 2), (1, 128, 4, 4)),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", LAYERS)
def test_the_file_keeps_half_precision(name, dtype):
    make, shape = LAYERS[name]
    model, x = frozen(make).to(dtype), torch.randn(shape).to(dtype)
    method = Loaded(compiled(exported(model, [x])))
    assert_same(method(x), [copy.deepcopy(model).float()(x.float()).to(dtype)], 2 * torch.finfo(dtype).eps)
    assert float_share(method.program, model) < 0.56
    # XNNPACK cannot convert the bfloat16 input and output.
    kernels = [name for name in instructions(method.program) if name != "delegate"]
    assert kernels == ([] if dtype is torch.float16 else ["aten::_to_copy.out"] * 2)


@pytest.mark.parametrize("magnitude", [1e-9, 1e9])
def test_weights_that_float16_cannot_hold_are_widened(magnitude):
    model, x = frozen(nn.Linear, 64, 64, bias=False).bfloat16(), torch.randn(3, 64).bfloat16()
    model.weight[5] *= magnitude
    [got] = Loaded(compiled(exported(model, [x])))(x)
    torch.testing.assert_close(got, (x.float() @ model.weight.float().T).bfloat16(), rtol=2**-7, atol=0)
