"""TorchScript: scripted, traced, frozen and loaded, as the model and within one."""

import io
from typing import NamedTuple, Optional

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional
from torch.nn.utils import rnn

import ptec
from tests.support import check, compiled, exported

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

BATCH, STEPS = Dim("batch", max=4), Dim("steps", min=4, max=12)
DIMS = [{0: BATCH, 1: STEPS}]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _calls():
    return [torch.randn(batch, steps, 4) for batch, steps in ((2, 6), (4, 12), (1, 5))]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
        self.lstm = nn.LSTM(4, 2, batch_first=True, bidirectional=True)
        self.heads = nn.ModuleList([nn.Linear(4, 4), nn.LayerNorm(4)])
        self.register_buffer("offset", torch.randn(4))
        self.scale = 0.5

    def forward(self, x):
        batch, steps, width = x.shape
        x = self.lstm(self.front(x.transpose(1, 2)).transpose(1, 2))[0]
        for head in self.heads:
            x = head(x) * self.scale + self.offset
        ramp = torch.arange(steps * 2, dtype=torch.float32).view(1, steps, 2)
        return x.reshape(batch * steps * 2, width // 2), (x[:, 1:, :2] + ramp[:, 1:]).to(torch.float64)


def _reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


FORMS = {
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, torch.randn(3, 7, 4)),
    "loaded": lambda model: _reloaded(torch.jit.script(model)),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_module_keeps_its_dynamic_sizes(form):
    check(FORMS[form](Net().eval()), *_calls(), dims=DIMS, backends=["xnnpack"])


def test_attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    check(torch.jit.script(layer), *_calls(), dims=DIMS, backends=["portable"])


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


def _parts(x: Tensor, dtype: torch.dtype, gain: float = 2.0, bias: Optional[Tensor] = None) -> Pair:  # noqa: UP045
    table = {"x": x}
    parts = []
    for index in range(1, x.size(2), 2):
        parts.append(table["x"][..., index] * gain / x.size(1) ** 0.5)
    total = torch.stack(parts).sum(0) + torch.tensor([x.size(0)], dtype=x.dtype)
    if bias is not None:
        total += bias
    assert x.dim() == 3, "expected three axes"
    return Pair(total.to(dtype), functional.pad(total, [0, max(8 - x.size(1), 0)]))


def test_a_function_and_a_submodule_in_a_python_model():
    parts = torch.jit.script(_parts)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.jit.script(nn.Linear(4, 4))

        def forward(self, x):
            x = self.inner(x) / self.inner.out_features
            return parts(x, torch.float64, gain=3).low, parts(x, torch.float32, bias=x[0, 0, 0]).high

    model = Model()
    inner = model.inner
    check(model, *_calls(), dims=DIMS, backends=["portable"])
    assert model.inner is inner


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x
        return self.total * 2


def test_a_buffer_is_state_and_is_left_as_it_was():
    model = torch.jit.script(Counter())
    check(model, *(torch.randn(3) for _ in range(3)), backends=["portable"])
    assert ptec.check(ptec.compile(model, (torch.ones(3),)), (model, (torch.ones(3),)))
    assert not model.total.any()


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 2, bidirectional=True)

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, last = self.gru(packed)
        return rnn.pad_packed_sequence(output)[0], last


def test_a_packed_sequence():
    calls = [(x, torch.randint(1, 6, x.shape[:1])) for x in _calls()]
    check(torch.jit.script(Packed().eval()), *calls, dims=[*DIMS, {0: BATCH}], backends=["portable"])


class Ordered(nn.Module):
    def forward(self, x):
        sizes = [x.size(1), x.size(0)]
        sizes.sort()
        return x.reshape(sizes)


def test_what_cannot_be_translated_is_refused_by_its_line():
    with pytest.raises(ptec.PtecError, match=r"(?s)test_torchscript.py:\d+ sizes.sort\(\).*aten::sort"):
        compiled(exported(torch.jit.script(Ordered()), [torch.ones(2, 3)]))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True, norm_first=True)
        self.second = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.third = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        steps = torch.arange(x.size(1))
        x = self.second(self.first(x, src_key_padding_mask=(x[..., 0] > 0) & (steps > 0)), steps > steps[:, None])
        return self.third(x, x, x)


def test_layers_that_were_traced_as_fused_kernels():
    with torch.no_grad():
        traced = torch.jit.trace(Attending().eval(), torch.randn(3, 7, 4))
    assert "_transformer_encoder_layer_fwd" in str(traced.inlined_graph)
    check(traced, *_calls(), dims=DIMS, backends=["portable"])


class PartlyPython(nn.Linear):
    @torch.jit.ignore
    def shifted(self, x: Tensor) -> Tensor:
        return x + self.bias

    def forward(self, x):
        return self.shifted(x @ self.weight)


def test_a_method_that_was_left_to_python():
    model, x = torch.jit.script(PartlyPython(4, 4).eval()), torch.randn(2, 4)
    torch.testing.assert_close(ptec.compile(model, (x,)).run(x)[0], model(x))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_packed_weights_are_refused():
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)).eval())
    with pytest.raises(ptec.PtecError, match="native object.*float model"):
        exported(torch.jit.script(quantized), [torch.ones(2, 4)])
