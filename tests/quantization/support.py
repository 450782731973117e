"""What the tests of quantization share."""

import importlib
import re

import torch

import tests.support  # noqa: F401 (it loads the runtime, which must come first)

importlib.import_module("executorch.kernels.quantized")


def frozen(make, *args, **kwargs):
    torch.manual_seed(0)
    return make(*args, **kwargs).eval().requires_grad_(False)


def assert_close_codes(got, quantized, exact):
    """A value halfway between two codes may round either way, so the measure is the error of quantizing itself."""
    assert got.shape == quantized.shape
    assert (got - quantized).norm() <= 0.2 * (quantized - exact).norm()


def float_share(program, model):
    """The size of the file, as a share of the model's parameters in float32."""
    return len(program.to_bytes()) / sum(4 * parameter.numel() for parameter in model.parameters())


def distance(got, want):
    assert got.shape == want.shape
    return float((got - want).norm() / want.norm())


def stated_error(program):
    return float(re.search(r"a relative error of ([\d.]+)%", str(program))[1]) / 100


def forms(program):
    return {layer.origin.module: layer.form for layer in program._notes["forward"].layers}
