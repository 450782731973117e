"""`memory_budget` makes a model fit, at the least cost, or names the least budget that does."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec import report
from ptec.errors import PtecWarning
from ptec.target.profile import Profile
from tests.support import BACKENDS, Loaded, assert_same, check, compiled, exported

FINE = Profile(cut_bytes=0)  # Delegates of these small models are then cut, as those of real ones are.


class Inverted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(2, 24, 1), nn.ReLU6(), nn.Conv2d(24, 24, 3, 1, 1, groups=24), nn.Conv2d(24, 2, 1)
        )

    def forward(self, x):
        return x + self.body(x)


def images():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), Inverted(), Inverted(), nn.Conv2d(2, 1, 4, 4))
    return model, [torch.randn(1, 1, 96, 96)], None


def audio():
    model = nn.Sequential(nn.Conv1d(1, 32, 9, padding=4), nn.ReLU(), nn.Conv1d(32, 32, 3), nn.MaxPool1d(16))
    return model, [torch.randn(1, 1, n) for n in (100, 2000, 18, 1999, 777)], ({2: Dim("samples", min=18, max=2000)},)


def transformer():
    model = nn.TransformerEncoderLayer(8, 2, 256, batch_first=True)
    return model, [torch.randn(1, n, 8) for n in (9, 300, 1, 151)], ({1: Dim("tokens", min=1, max=300)},)


def described(program):
    return report.describe(program._executable, program._notes)["methods"][0]


def needed(program):
    method = described(program)
    return method["memory"]["arenas"] + method["xnnpack"]["workspace"]


def extra_work(program):
    return sum(tiling["extra_work"] for tiling in described(program)["tilings"])


@pytest.mark.filterwarnings("error::ptec.errors.PtecWarning")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", [images, audio])
def test_a_third_of_the_memory_is_enough(case, backend):
    model, calls, dims = case()
    whole = compiled(exported(model, calls[:1], dims), backend=backend, _profile=FINE)
    budget = described(whole)["memory"]["arenas"] // 3
    program = check(model, *calls, dims=dims, backends=[backend], memory_budget=budget, _profile=FINE).program
    assert needed(program) <= budget
    assert 0 < extra_work(program) < 0.5
    assert re.search(r"tiled for the budget: \d loops?, \d+\.\d% more arithmetic", str(program))
    assert "strips" in report.html(program._executable, program._notes)


def test_attention_and_feed_forward_layers_go_by_blocks_at_no_cost():
    model, calls, dims = transformer()
    program = check(model, *calls, dims=dims, backends=["portable"], memory_budget=150_000).program
    assert needed(compiled(exported(model, calls[:1], dims), backend="portable")) > 600_000 > 150_000 >= needed(program)
    assert extra_work(program) < 0.05


def test_more_room_costs_less_and_enough_changes_nothing():
    model, calls, _ = images()
    source = exported(model, calls)
    whole = compiled(source, backend="portable")
    programs = [compiled(source, backend="portable", memory_budget=needed(whole) // part) for part in (1, 2, 4)]
    assert programs[0].to_bytes() == whole.to_bytes()
    assert 0 == extra_work(programs[0]) < extra_work(programs[1]) < extra_work(programs[2])


def test_a_refusal_names_the_least_that_fits():
    model, calls, _ = images()
    with pytest.raises(ptec.PtecError, match="does not fit in 1,000 bytes") as refusal:
        ptec.compile(exported(model, calls), backend="portable", memory_budget=1000)
    least = int(re.search(r"least that fits is ([\d,]+) bytes, with \d+% more", str(refusal.value))[1].replace(",", ""))
    assert needed(check(model, *calls, backends=["portable"], memory_budget=least).program) == least
    with pytest.raises(ptec.PtecError, match=f"least that fits is {least:,}"):
        ptec.compile(exported(model, calls), backend="portable", memory_budget=least - 1)


@pytest.mark.filterwarnings("error::ptec.errors.PtecWarning")
def test_a_file_whose_arenas_fit_keeps_its_bytes_and_its_workspace_is_warned_of():
    model, calls, _ = images()
    source = exported(model, calls)
    whole = compiled(source)
    arenas = described(whole)["memory"]["arenas"]
    for budget in arenas, needed(whole) - 1:
        figures = f"take {arenas:,} bytes .* budget of {budget:,}, .* about {needed(whole) - arenas:,} more"
        with pytest.warns(PtecWarning, match=figures):
            assert compiled(source, memory_budget=budget).to_bytes() == whole.to_bytes()
    assert compiled(source, memory_budget=needed(whole)).to_bytes() == whole.to_bytes()


def test_a_workspace_that_no_tiling_brings_within_the_budget_is_warned_of():
    model, calls, _ = images()
    with pytest.warns(PtecWarning, match=r"workspace takes about [\d,]+ more. With strips the two take at least"):
        program = check(model, *calls, backends=["xnnpack"], memory_budget=38_000, _profile=FINE).program
    assert described(program)["memory"]["arenas"] <= 38_000


def test_a_selective_build_is_told_what_strips_need():
    model, calls, _ = images()
    source = exported(model, calls)
    operators = compiled(source, backend="portable").operators
    with pytest.raises(ptec.PtecError, match=r"cannot go by strips: (?s:.*)(arange|slice_copy|index_put)"):
        ptec.compile(source, backend="portable", operators=operators, memory_budget=150_000)


@pytest.mark.parametrize("backend", BACKENDS)
def test_static_int8_goes_by_strips_and_gives_the_same_codes(backend):
    model, calls, _ = images()
    source, options = (
        exported(model, calls),
        {"backend": backend, "quantize": "static", "calibration": [tuple(calls)] * 4},
    )
    whole = compiled(source, **options, _profile=FINE)
    budget = described(whole)["memory"]["arenas"] * 2 // 3
    tiled = compiled(source, **options, memory_budget=budget, _profile=FINE)
    assert needed(tiled) <= budget
    assert compiled(source, **options, memory_budget=needed(whole), _profile=FINE).to_bytes() == whole.to_bytes()
    assert_same(Loaded(tiled)(*calls), Loaded(whole)(*calls), tolerance=1e-6)


def test_state_counts_and_is_kept():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 4))
            self.register_buffer("total", torch.zeros(500, 4))

        def forward(self, x):
            return self.total.add_(self.wide(x + self.total)) * 2

    program = check(Summing(), *torch.randn(3, 500, 4), backends=["portable"], memory_budget=60_000).program
    assert len(described(program)["arenas"]) == 2
    assert needed(program) <= 60_000
