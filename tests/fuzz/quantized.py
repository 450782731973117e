"""Steps with quantized weights and activations. Their values lie on the grids, so no rounding is left to chance."""

import importlib

import torch

import tests.support  # noqa: F401 (it loads the runtime, which must come before its quantized kernels)
from tests.fuzz.steps import Makers

importlib.import_module("executorch.kernels.quantized")
importlib.import_module("torch.ao.quantization.fx._decomposed")

MAKERS = Makers()
step = MAKERS.step

_INT8 = "-128, 127, torch.int8"


def _codes(shape):
    return torch.randint(-3, 4, shape, dtype=torch.int8)


def _scales(shape):
    return torch.randint(1, 3, shape).float()


def _even(shape):
    """An integer kernel rounds its bias to the product of the scales."""
    return _codes(shape) * 2.0


def _stored(c, *shape):
    codes, scales = c.weight(*shape, fill=_codes), c.weight(shape[0], fill=_scales)
    return f"Q.dequantize_per_channel({codes}, {scales}, None, 0, {_INT8})"


def _on_grid(c, x):
    grid = f"{c.pick(1.0, 0.5)}, {c.pick(0, 3, -20)}, {_INT8}"
    return c.let(f"Q.dequantize_per_tensor(Q.quantize_per_tensor({x}, {grid}), {grid})")


@step(1.5)
def stored_weight(c):
    x = c.tensor()
    width = c.size(x, -1)
    bias = c.pick(None, c.weight(4), f"{x}.amax().expand(4)")
    c.let(c.pick(
        f"F.linear({x}, {_stored(c, 4, width)}, {bias})",
        f"F.linear({x}, {_stored(c, 4, width)}) * {c.weight(4, fill=_scales)}",
        f"F.linear({x}, {_stored(c, 4, width)}[1:3])",
        f"F.linear({x}, {c.weight(4, width, fill=_codes)}.float()) * {c.weight(4)}",
        f"{x} @ {_stored(c, 4, width)}.T",
        f"{x}[None, None] @ {_stored(c, 4, width)}.T[None]",
        f"F.conv1d({x}, {_stored(c, 2, c.size(x, -2 % c.rank(x)), 2)})",
        f"F.embedding({x}.long() % 5, {_stored(c, 5, 4)})",
    ))  # fmt: skip


@step(0.7)
def integer_layer(c):
    source = c.let(f"({c.tensor()} * 2).round()")
    if c.rank(source) in (2, 3) and c.chance(0.3):
        source = c.let(f"F.pad({source}, [1, 1])")
    x = _on_grid(c, source)
    bias = c.pick(None, c.weight(2, fill=_even))
    y = c.let(c.pick(
        f"F.linear({x}, {_stored(c, 2, c.size(x, -1))}, {bias})",
        f"F.conv1d({x}, {_stored(c, 2, c.size(x, -2 % c.rank(x)), 2)}, {bias})",
        f"{x} {c.pick(*'+-')} {x}.flip(0)",
        f"{x} + {x}",
        f"F.max_pool2d({x}, 2)",
        f"torch.cat([{x}, {x}])",
        f"{x}.transpose(0, -1)",
    ))  # fmt: skip
    _on_grid(c, c.pick(y, f"{y}.relu()", f"F.relu6({y}).clamp(min=1)"))
