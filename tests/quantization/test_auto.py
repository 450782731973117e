"""`quantize="auto"`: the budget, the choice of widths, and the error of the real file."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec import report
from ptec.errors import PtecWarning
from ptec.ops.weight import on_threads
from ptec.quantization.allocation import Option, allocate
from ptec.quantization.mixing import balancing
from ptec.quantization.rounding import Feedback, nearest
from ptec.recipes import Format
from tests.quantization.support import distance, forms, frozen, stated_error
from tests.support import BACKENDS, Loaded, compiled, exported

ROWS = ({0: Dim("rows", max=512)},)


def signals(rows, seed, width=128):
    """As activations are: correlated, with a few loud channels."""
    mix = torch.randn(16, width, generator=torch.Generator().manual_seed(99)) / 4
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 16, generator=random) @ mix + 0.2 * torch.randn(rows, width, generator=random)
    x[:, ::40] *= 20
    return x


SAMPLES = [signals(64, seed) for seed in range(10)]


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(128)
        self.gate, self.up, self.down = nn.Linear(128, 256), nn.Linear(128, 256), nn.Linear(256, 128)
        self.head = nn.Linear(128, 96)

    def forward(self, x):
        y = self.norm(x)
        return self.head(x + self.down(self.gate(y).sigmoid() * self.up(y)))


@pytest.fixture(scope="module")
def blocks():
    model = frozen(Blocks)
    return model, exported(model, SAMPLES[:1], ROWS)


def smallest(program, samples, **options):
    with pytest.raises(ptec.PtecError, match="cannot fit a file of 100 bytes") as refusal:
        ptec.compile(program, quantize="auto", calibration=samples, file_budget=100, **options)
    return int(re.search(r"--file-budget (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_larger_budget_is_met_with_less_error(blocks, backend):
    model, program = blocks
    least, errors = smallest(program, SAMPLES, backend=backend), []
    for budget in (least, least + 25_000, least + 60_000):
        method = Loaded(compiled(program, quantize="auto", calibration=SAMPLES, file_budget=budget, backend=backend))
        assert budget - 20_000 < len(method.program.to_bytes()) <= budget
        calls = [signals(rows, 50) for rows in (200, 1, 7)]
        errors.append(distance(torch.cat([method(x)[0] for x in calls]), model(torch.cat(calls))))
        assert errors[-1] == pytest.approx(stated_error(method.program), rel=0.3)
    assert errors[0] > 2 * errors[1] > 2 * errors[2]
    with pytest.raises(ptec.PtecError, match=f"{least:,}"):
        ptec.compile(program, quantize="auto", calibration=SAMPLES, file_budget=least - 1, backend=backend)


def test_it_beats_plain_rounding_in_no_more_bytes_and_changes_no_weight(blocks):
    model, program = blocks
    before, x = copy.deepcopy(model.state_dict()), signals(200, 50)
    plain = Loaded(compiled(program, quantize="8da4w"))
    budget = max(len(plain.program.to_bytes()), smallest(program, SAMPLES))
    ours = Loaded(compiled(program, quantize="auto", calibration=SAMPLES, file_budget=budget))
    assert distance(ours(x)[0], model(x)) < 0.4 * distance(plain(x)[0], model(x))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_without_a_budget_the_head_is_wider_and_the_bytes_repeat(blocks):
    files = []
    for threads in (1, 3):
        with on_threads(threads):
            torch.manual_seed(threads)
            files.append(ptec.compile(blocks[1], quantize="auto", calibration=iter(SAMPLES)))
    assert files[0].to_bytes() == files[1].to_bytes()
    widths = {name: form[0] for name, form in forms(files[0]).items()}
    assert widths == {"gate": "4", "up": "4", "down": "4", "head": "8"}
    assert "8 bits" in report.html(files[0]._executable, files[0]._notes)


class Unequal(nn.Module):
    def __init__(self):
        super().__init__()
        self.faint, self.strong = nn.Linear(128, 128), nn.Linear(128, 128)

    def forward(self, x):
        return 0.01 * self.faint(x).tanh() + self.strong(x).tanh()


def test_the_spare_bytes_go_to_the_layer_that_matters():
    program = exported(frozen(Unequal), SAMPLES[:1], ROWS)
    budget = smallest(program, SAMPLES) + 128 * 64 + 600
    chosen = forms(ptec.compile(program, quantize="auto", calibration=SAMPLES, file_budget=budget))
    assert (chosen["faint"][:6], chosen["strong"]) == ("4 bits", "8 bits")


class Tied(nn.Module):
    def __init__(self, rows=1000):
        super().__init__()
        self.table, self.middle, self.head = nn.Embedding(rows, 96), nn.Linear(96, 96), nn.Linear(96, rows, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        rows = self.table(tokens)
        return self.head(rows + self.middle(rows).relu()), rows


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tied_table_is_stored_once_and_its_rows_come_back_unmixed(backend):
    model = frozen(Tied)
    samples = list(torch.randint(500, (10, 2, 30)))
    program = exported(model, samples[:1], ({0: Dim("batch", max=4), 1: Dim("length", max=40)},))
    method = Loaded(compiled(program, quantize="auto", calibration=samples, backend=backend))
    assert len(method.program.to_bytes()) < 1.4 * 96_000
    for tokens in (torch.randint(500, 1000, shape) for shape in ((4, 40), (1, 1))):  # None of them is in a sample.
        logits, rows = method(tokens)
        assert distance(rows, model(tokens)[1]) < 0.02
        assert distance(logits, model(tokens)[0]) < 0.05


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_common_rows_of_a_long_table_get_more_bits(backend):
    model = frozen(Tied, 4096)
    model.head.bias = nn.Parameter(-torch.arange(4096.0), requires_grad=False)
    model.table.weight /= 10
    samples = list(torch.randint(200, (10, 2, 30)))
    source = ptec.Model(exported(model, samples[:1]))
    source._scores = "tokens"
    budget = smallest(source, samples, backend=backend) + 90_000
    method = Loaded(compiled(source, quantize="auto", calibration=samples, file_budget=budget, backend=backend))
    wide = int(re.match(r"8 bits in ([\d,]+) rows, then 4", forms(method.program)["table"])[1].replace(",", ""))
    tokens = torch.stack([torch.arange(wide - 30, wide), torch.arange(wide, wide + 30)])
    tokens[:, 0] = torch.tensor([0, 4095])
    (logits, rows), (want_logits, want_rows) = method(tokens), model(tokens)
    assert max(map(distance, rows[0], want_rows[0])) < 0.02 < min(map(distance, rows[1], want_rows[1]))
    assert max(map(distance, rows[1], want_rows[1])) < 0.3
    assert distance(logits - model.head.bias, want_logits - model.head.bias) < 0.2
    for bad in (-1, 4096):
        with pytest.raises(RuntimeError):
            method(torch.full((2, 30), bad))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return torch.cond(x.sum() > 1000, self.rare, self.usual, (x,))


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("memory", torch.zeros(6, 64))

    def forward(self, x):
        self.memory.copy_(self.layer(x + self.memory).tanh())
        return self.memory + 0


class Shared(nn.Module):
    """A norm's result is also used as it is, and one layer reads two inputs."""

    def __init__(self):
        super().__init__()
        self.norm, self.layer, self.other = nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        y = self.norm(x)
        return self.layer(self.layer(y).relu()) + self.other(y) + y


MODELS = {
    "a loop": lambda: nn.GRU(64, 64),
    "a branch that no sample takes": Branching,
    "state": Running,
    "shared inputs and weights": Shared,
    "odd widths": lambda: nn.Sequential(nn.Linear(64, 75), nn.ReLU(), nn.Linear(75, 70), nn.ReLU(), nn.Linear(70, 40)),
    "a convolution": lambda: nn.Sequential(nn.Unflatten(1, (16, 4)), nn.Conv1d(16, 64, 3), nn.ReLU()),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", MODELS)
def test_other_graphs(kind, backend):
    model = frozen(MODELS[kind])
    samples = list(torch.randn(10, 6, 64))
    method = Loaded(compiled(exported(model, samples[:1]), quantize="auto", calibration=samples, backend=backend))
    assert forms(method.program) and "float32" not in forms(method.program).values()
    for x in (torch.randn(6, 64), torch.randn(6, 64) + 3):
        want = model(x)
        assert distance(method(x)[0], want[0] if isinstance(want, tuple) else want) < 0.2


def test_an_encoder_counts_by_what_its_errors_do_to_the_decoder():
    """The decoder all but ignores the first half of what the encoder gives, however large that is."""

    class Encoder(Unequal):
        def forward(self, x):
            return torch.cat([10 * self.faint(x).tanh(), self.strong(x).tanh()], 1)

    class Decoder(nn.Module):
        def forward(self, encoded):
            return 1e-4 * encoded[:, :128] + encoded[:, 128:]

    encoder, decoder = frozen(Encoder), frozen(Decoder)
    samples = [{"forward": x, "decode": encoder(x)} for x in SAMPLES]
    source = ptec.Model({"forward": (encoder, (SAMPLES[0],)), "decode": (decoder, (samples[0]["decode"],))})
    source._scores = "labels"
    program = ptec.compile(source, quantize="auto", calibration=samples, file_budget=smallest(source, samples) + 8800)
    assert forms(program)["strong"] == "8 bits"
    [got] = program.run(*program.run(x := signals(64, 50)), method="decode")
    assert stated_error(program) == pytest.approx(distance(got, decoder(encoder(x))), rel=0.3)


def test_a_model_that_returns_only_indices():
    class Labels(Blocks):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    model, x = frozen(Labels), signals(200, 50)
    method = Loaded(compiled(exported(model, SAMPLES[:1], ROWS), quantize="auto", calibration=SAMPLES))
    assert (method(x)[0] == model(x)).float().mean() > 0.95
    assert "of the other results equal" in str(method.program)


def test_a_budget_with_room_for_floats_is_warned_of(blocks):
    model, program = blocks
    with pytest.warns(PtecWarning, match="changed nothing"):
        method = Loaded(compiled(program, quantize="auto", calibration=SAMPLES, file_budget=10**7))
    assert distance(method(SAMPLES[0])[0], model(SAMPLES[0])) < 1e-5


@pytest.mark.parametrize("width", [128, 24, 7])
def test_mixing_leaves_the_product_as_it_is(width):
    x, weight = signals(50, 0, width), torch.randn(9, width)
    mixing = balancing(x.square().mean(0), weight.square().mean(0))
    assert distance(mixing.of_inputs(x) @ mixing.of_weights(weight).T, x @ weight.T) < 1e-5
    assert distance(mixing.undone(mixing.of_weights(weight)), weight) < 1e-5


@pytest.mark.parametrize("format", [Format(4), Format(4, 32), Format(8)])
def test_feedback_beats_the_nearest_codes_on_new_inputs(format):
    torch.manual_seed(0)
    seen, new, weight = signals(1000, 0), signals(1000, 1), torch.randn(40, 128)
    ours, plain = Feedback(seen.T @ seen, len(seen)).rounded(weight, format), nearest(weight, format)
    assert (new @ (ours.decoded() - weight).T).norm() < 0.5 * (new @ (plain.decoded() - weight).T).norm()


def test_allocation_takes_the_best_gain_for_each_byte():
    options = {
        "steep": [Option("a", 10, 100), Option("b", 12, 95), Option("c", 20, 1)],
        "flat": [Option("a", 10, 10), Option("c", 20, 1)],
    }
    chosen = [[x.format for x in allocate(options, spare).values()] for spare in (0, 5, 10, 19, 20)]
    assert chosen == [["a", "a"], ["b", "a"], ["c", "a"], ["c", "a"], ["c", "c"]]
