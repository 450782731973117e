"""`quantize=`, against torchao's eager model with the matching configuration."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, IntxWeightOnlyConfig, quantize_
from torchao.quantization.granularity import PerAxis, PerGroup

import ptec
from ptec.errors import PtecWarning
from tests.quantization.support import assert_close_codes, float_share, frozen
from tests.support import BACKENDS, Loaded, assert_same, check, compiled, exported, instructions

RECIPES = {"int8": (torch.int8, PerAxis(0), None), "8da4w": (torch.int4, PerGroup(32), torch.bfloat16)}
ROWS = {0: Dim("batch", max=4), 1: Dim("length", max=40)}


def by_torchao(model, recipe):
    dtype, granularity, scales = RECIPES[recipe]
    model = copy.deepcopy(model)
    tables = IntxWeightOnlyConfig(dtype, granularity, scale_dtype=scales)
    quantize_(model, tables, lambda module, _: isinstance(module, nn.Embedding))
    quantize_(model, Int8DynamicActivationIntxWeightConfig(dtype, granularity, weight_scale_dtype=scales))
    return model


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden, self.head = nn.Embedding(2000, 64), nn.Linear(64, 64), nn.Linear(64, 2000, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.hidden(self.table(tokens)).relu())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_matches_torchao_and_stores_a_tied_table_once(recipe, backend):
    model = frozen(Tied)
    before = copy.deepcopy(model.state_dict())
    calls = [torch.randint(2000, shape) for shape in ((2, 7), (1, 1), (4, 40))]
    method = Loaded(compiled(exported(model, calls[:1], (ROWS,)), backend=backend, quantize=recipe))
    reference = by_torchao(model, recipe)
    for tokens in calls:
        assert_close_codes(method(tokens)[0], reference(tokens), model(tokens))
    # The portable 4-bit kernel also needs the scales in float32, and the index of each row.
    assert float_share(method.program, model) < (0.29 if recipe == "int8" else 0.18 if backend == "xnnpack" else 0.22)
    assert all(torch.equal(before[name], tensor) for name, tensor in model.state_dict().items())
    assert any("quantized_decomposed" in name for name in instructions(method.program)) == (backend == "portable")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_token_outside_the_table_fails_the_call(recipe, backend):
    model, tokens = frozen(nn.Embedding, 10, 64), torch.tensor([[0, 9]])
    method = Loaded(compiled(exported(model, [tokens]), backend=backend, quantize=recipe))
    for bad in (10, -1):
        with pytest.raises(RuntimeError):
            method(torch.tensor([[0, bad]]))
    assert_same(method(tokens), [by_torchao(nn.Sequential(model), recipe)(tokens)], 1e-6)


def stepped(lstm, recipe, x):
    """The layer as a Python loop over torchao's linear layers."""
    layers = nn.Sequential(nn.Linear(64, 512), nn.Linear(128, 512))
    for layer, source in zip(layers, ("ih", "hh"), strict=True):
        layer.weight, layer.bias = (getattr(lstm, f"{name}_{source}_l0") for name in ("weight", "bias"))
    from_input, from_hidden = by_torchao(layers, recipe)
    states, cell = [torch.zeros(len(x), 128)], 0
    for step in x.unbind(1):
        admit, keep, candidate, emit = (from_input(step) + from_hidden(states[-1])).chunk(4, 1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        states.append(emit.sigmoid() * cell.tanh())
    return torch.stack(states[1:], 1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_recurrent_weights(recipe, backend):
    model = frozen(nn.LSTM, 64, 128, batch_first=True)
    calls = [torch.randn(*shape, 64) for shape in ((2, 5), (1, 1), (3, 9))]
    method = Loaded(compiled(exported(model, calls[:1], (ROWS,)), backend=backend, quantize=recipe))
    for x in calls:
        assert_close_codes(method(x)[0], stepped(model, recipe, x), model(x)[0])
    assert float_share(method.program, model) < (0.33 if recipe == "int8" else 0.24)


def test_every_kind_of_source_gives_the_same_bytes(tmp_path):
    model, x = frozen(nn.Linear, 64, 8), torch.randn(2, 64)
    program = exported(model, [x])
    torch.export.save(program, tmp_path / "model.pt2")
    sources = (model, (x,)), (program,), (tmp_path / "model.pt2",)
    first, *others = (ptec.compile(*source, quantize="8da4w").to_bytes() for source in sources)
    assert others == [first, first] and first != ptec.compile(program).to_bytes()


def test_a_width_that_groups_do_not_divide_gets_8_bits():
    model, x = frozen(lambda: nn.Sequential(nn.Linear(45, 7))), torch.randn(3, 45)
    method = Loaded(compiled(exported(model, [x]), quantize="8da4w"))
    assert_close_codes(method(x)[0], by_torchao(model, "int8")(x), model(x))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_vector_and_an_empty_batch(backend):
    model, x = frozen(lambda: nn.Sequential(nn.Linear(64, 8))), torch.randn(3, 64)
    reference = by_torchao(model, "8da4w")
    method = Loaded(compiled(exported(model, [x[0]]), backend=backend, quantize="8da4w"))
    assert_close_codes(method(x[0])[0], reference(x[0]), model(x[0]))
    program = exported(model, [x], ({0: Dim("batch", min=0, max=4)},))
    method = Loaded(compiled(program, backend=backend, quantize="8da4w"))
    assert method(x[:0])[0].shape == (0, 8)
    assert_close_codes(method(x)[0], reference(x), model(x))


def test_zero_weights_and_zero_rows():
    model, x = frozen(lambda: nn.Sequential(nn.Linear(64, 8))), torch.randn(3, 64)
    model[0].weight[2] = model[0].weight[3, :32] = x[1] = 0
    for recipe in RECIPES:
        method = Loaded(compiled(exported(model, [x]), quantize=recipe))
        assert_close_codes(method(x)[0], by_torchao(model, recipe)(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models(dtype):
    model, tokens = frozen(Tied).to(dtype), torch.randint(2000, (2, 7))
    method = Loaded(compiled(exported(model, [tokens]), quantize="8da4w"))
    [got], wide = method(tokens), copy.deepcopy(model).float()
    assert got.dtype is dtype and float_share(method.program, wide) < 0.18
    assert_close_codes(got.float(), by_torchao(wide, "8da4w")(tokens), wide(tokens))


def test_fixed_matrices_stay_exact_and_the_user_hears_of_it():
    bank = torch.randn(64, 64)
    with pytest.warns(PtecWarning, match="changed nothing"):
        check(lambda x: x @ bank, torch.randn(3, 64), quantize="8da4w")


def test_an_unknown_kind_is_refused():
    with pytest.raises(ptec.PtecError, match='"int8" or "8da4w"'):
        ptec.compile(nn.Linear(4, 4), (torch.randn(4),), quantize="int4")
