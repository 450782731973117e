"""The stated error must not flatter the file."""

import pytest
import torch
from torch import nn

import ptec
from ptec.errors import PtecWarning
from tests.quantization.support import distance, frozen, stated_error
from tests.support import Loaded

SAMPLES = list(torch.randn(10, 16, 64, generator=torch.Generator().manual_seed(1)))
X = torch.randn(16, 64, generator=torch.Generator().manual_seed(2))


class Layers(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False), use

    def forward(self, x):
        return self.use(lambda x: self.second(self.first(x)), x)


def test_a_loud_output_does_not_hide_a_quiet_one():
    model = frozen(Layers, lambda layers, x: (1000 * x, layers(x)))
    program = ptec.compile(model, (X,), quantize="auto", calibration=SAMPLES)
    assert stated_error(program) == pytest.approx(distance(Loaded(program)(X)[1], model(X)[1]), rel=0.3)


@pytest.mark.parametrize("fill", [-1e9, -1e4, -100])
@pytest.mark.parametrize("masked", [torch.masked_fill, lambda x, mask, fill: x + mask * fill], ids=["filled", "added"])
def test_the_fill_of_a_mask_does_not_hide_the_error(masked, fill):
    model = frozen(Layers, lambda layers, x: masked(layers(x), torch.arange(64) >= 60, fill))
    program = ptec.compile(model, (X,), quantize="auto", calibration=SAMPLES)
    assert stated_error(program) == pytest.approx(distance(Loaded(program)(X)[0][:, :60], model(X)[:, :60]), rel=0.3)


def test_a_ruined_model_is_warned_of():
    model = frozen(Layers, lambda layers, x: layers(x * 1e-9))  # Finer than any grid.
    with pytest.warns(PtecWarning, match="changed the results greatly"):
        ptec.compile(model, (X,), quantize="static", calibration=SAMPLES)


def test_a_method_that_no_sample_calls_is_named():
    methods = {"forward": (frozen(nn.Linear, 64, 64), (X,)), "other": (frozen(nn.Linear, 64, 32), (X,))}
    program = ptec.compile({**methods, "plain": (nn.ReLU().eval(), (X,))}, quantize="auto", calibration=SAMPLES)
    assert str(program).endswith("No held-out sample calls other")


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
        self.register_buffer("total", torch.zeros(16, 64))

    def forward(self, x):
        return self.layers(self.total.add_(x.abs()))


def test_state_needs_samples_of_several_calls():
    model = frozen(Summing)
    source = ptec.export(model, (X,))

    def error_of_the_eighth_call(samples):
        method = Loaded(ptec.compile(source, quantize="static", calibration=samples))
        return distance([method(X)[0] for _ in range(8)][-1], model.layers(8 * X.abs()))

    with pytest.warns(PtecWarning, match="each sample is one call"):
        assert error_of_the_eighth_call(SAMPLES) > 0.3
    runs = torch.stack(SAMPLES)[:, None].expand(-1, 8, -1, -1)
    assert error_of_the_eighth_call(list(runs)) < 0.05
    assert error_of_the_eighth_call(runs.flatten(0, 1)) < 0.05
