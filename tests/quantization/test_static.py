"""`quantize="static"`: integer kernels from end to end, and codes between the layers."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import ptec
from ptec.dtypes import DType
from ptec.errors import PtecWarning
from ptec.pte.model import Tensor
from ptec.quantization import equalizing
from ptec.quantization.ranges import Histogram
from tests.quantization.support import distance, float_share, frozen, stated_error
from tests.support import BACKENDS, Loaded, compiled, exported, instructions

GUARDS = ("aten::empty.out", "aten::gelu.out")
DIMS = ({0: Dim("batch", max=4)},)


def images(count, seed=0, size=16):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(seed))


SAMPLES = list(images(20).split(2))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(48, 48, 3, padding=1), nn.ReLU(), nn.Conv2d(48, 48, 3, padding=1))
        self.depthwise = nn.Sequential(nn.Conv2d(48, 48, 3, groups=48), nn.SiLU())
        self.side, self.head = nn.Conv2d(48, 16, 3), nn.Linear(64, 10)
        self.stem[1].running_var.uniform_(0.2, 3)

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.block(x)).relu()
        return self.head(torch.cat([self.depthwise(x), self.side(x)], 1).mean((2, 3)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_residual_network(backend):
    model = frozen(Residual)
    program = exported(model, SAMPLES[:1], DIMS)
    method = Loaded(compiled(program, quantize="static", calibration=SAMPLES, backend=backend))
    for x in (images(1, 1), images(4, 2), images(2, 3)):
        assert distance(method(x)[0], model(x)) < 0.02
    assert stated_error(method.program) < 0.02
    assert float_share(method.program, model) < 0.4
    assert backend == "portable" or set(instructions(method.program)) <= {"delegate", *GUARDS}
    again = ptec.compile(program, quantize="static", calibration=SAMPLES, backend=backend)
    assert again.to_bytes() == method.program.to_bytes()


class Loud(nn.Module):
    """One channel is 300 times as loud as the others, and is read as much more faintly."""

    def __init__(self, between, groups=1):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=groups)
        self.last, self.between = nn.Conv2d(16, 8, 1), between
        self.first.weight.data[0] *= 300
        self.second.weight.data[: 16 // groups, 0] /= 300

    def forward(self, x):
        y = self.first(x).relu()
        return self.last(self.second(self.between(y)))


@pytest.mark.parametrize("groups", [1, 4, 16])
def test_a_loud_channel_is_turned_down(groups, monkeypatch):
    model, x = frozen(Loud, lambda y: functional.max_pool2d(y + functional.leaky_relu(y), 2), groups), images(2, 1)
    program = exported(model, SAMPLES[:1])
    ours = Loaded(compiled(program, quantize="static", calibration=SAMPLES))
    monkeypatch.setattr(equalizing, "streams", lambda _: [])
    plain = Loaded(compiled(program, quantize="static", calibration=SAMPLES))
    assert distance(ours(x)[0], model(x)) < 0.3 * distance(plain(x)[0], model(x))


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y.clamp(max=6),
        lambda y: y + 1,
        functional.silu,
        lambda y: y * y,
        lambda y: y.flip(1),
        lambda y: y - y.mean(1, keepdim=True),
        lambda y: functional.pad(y, (1, 1), value=2.0),
        lambda y: y.reshape(2, 8, 28, 14).transpose(2, 3).reshape(y.shape),
    ],
)
def test_gains_never_pass_what_would_change_with_them(between):
    makers = []

    def note(done, function):
        if done == "simplify":
            makers.extend(node.origin.module for stream in equalizing.streams(function) for node in stream.makers)

    ptec.compile(frozen(Loud, between), (SAMPLES[0],), _listeners=[note])
    assert makers == ["second"]


MODELS = {
    "transposed": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 6, 2, 2, groups=2)),
    "one axis": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 8, 5), nn.Hardswish(), nn.Conv1d(8, 4, 3)),
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 32), nn.ReLU6(), nn.Linear(32, 32), nn.Linear(32, 9)),
    "a norm between": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, groups=8)),
    "pooling": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.AvgPool2d(2), nn.Upsample(9), nn.Conv2d(8, 4, 1)),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", MODELS)
def test_other_layers(kind, backend):
    model = frozen(MODELS[kind])
    method = Loaded(
        compiled(exported(model, SAMPLES[:1], DIMS), quantize="static", calibration=SAMPLES, backend=backend)
    )
    for x in (images(1, 1), images(4, 2)):
        assert distance(method(x)[0], model(x)) < 0.05


def test_a_channel_that_is_only_its_bias_keeps_its_integer_kernel():
    model, x = frozen(lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 4, 1))), images(2, 1)
    model[0].weight[0], model[0].weight[1], model[0].bias[:2] = 0, 1e-12, 1
    method = Loaded(compiled(exported(model, [x]), quantize="static", calibration=SAMPLES))
    assert distance(method(x)[0], model(x)) < 0.03


def test_on_portable_the_activations_between_layers_are_codes():
    layers = [layer for _ in range(3) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())]
    model = frozen(nn.Sequential, nn.Conv2d(3, 16, 1), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    samples = list(images(5, size=48).split(1))
    program, one_float_tensor = exported(model, samples[:1]), 16 * 48 * 48 * 4
    assert max(ptec.compile(program, backend="portable")._executable.methods[0].arenas) >= 2 * one_float_tensor
    for budget in (None, 100_000):
        file = compiled(program, quantize="static", calibration=samples, backend="portable", memory_budget=budget)
        [method] = file._executable.methods
        assert max(method.arenas) <= (budget or one_float_tensor)
        whole = {x.dtype for x in method.values if isinstance(x, Tensor) and x.sizes == (1, 16, 48, 48)}
        assert whole <= {DType.int8}
        assert distance(Loaded(file)(samples[0])[0], model(samples[0])) < 0.03


def test_a_recipe_that_leaves_the_convolutions_says_so():
    with pytest.warns(PtecWarning, match=r'leaves \d+% of the weights\' bytes in float.*quantize="static"'):
        ptec.compile(frozen(Residual), (SAMPLES[0],), quantize="int8")


def test_a_grid_leaves_out_a_rare_outlier_and_holds_zero():
    histogram = Histogram()
    histogram.add(torch.cat([torch.linspace(1, 2, 10**6), torch.tensor([3.0])]))
    grid = histogram.grid()
    assert grid.number(-128) == 0
    assert 1.95 < grid.number(127) < 2.9
    histogram.add(torch.tensor([-torch.inf]))
    assert histogram.grid() is None


class MaskedPool(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.first, self.second, self.fill = nn.Conv2d(3, 96, 3), nn.Conv2d(96, 16, 3), fill

    def forward(self, x):
        features = self.first(x)
        return self.second(functional.max_pool2d(features + torch.where(x[:, :1, 2:, 2:] > 1, self.fill, 0.0), 3))


@pytest.mark.parametrize("fill", [-1e9, -1000.0])
def test_a_tensor_that_holds_a_fill_stays_float(fill):
    model, x = frozen(MaskedPool, fill), images(2, 1)
    method = Loaded(compiled(exported(model, SAMPLES[:1], DIMS), quantize="static", calibration=SAMPLES))
    assert distance(method(x)[0], model(x)) < 0.03
