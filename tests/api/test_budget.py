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


def refusal(source, **options):
    with pytest.raises(ptec.PtecError) as caught:
        ptec.compile(source, memory_budget=1, **options)
    return str(caught.value)


def least_of(source, **options):
    return int(re.search(r"least that fits is ([\d,]+)", refusal(source, **options))[1].replace(",", ""))


@pytest.mark.filterwarnings("ignore::ptec.errors.PtecWarning")
@pytest.mark.parametrize(("layer", "factor", "rest"), [(nn.Conv2d, 2, (16,)), (nn.Conv2d, 3, (8,)), (nn.Conv1d, 2, ())])
def test_upsampling_goes_by_strips(layer, factor, rest):
    model = nn.Sequential(layer(1, 16, 3, padding=1), nn.Upsample(scale_factor=factor), layer(16, 1, 3, padding=1))
    calls, dims = [torch.randn(1, 1, n, *rest) for n in (50, 256, 3, 131)], ({2: Dim("rows", min=3, max=256)},)
    source = exported(model, calls[:1], dims)
    budget = needed(compiled(source, backend="portable")) // 4
    assert least_of(source, backend="portable") < budget
    check(model, *calls, dims=dims, memory_budget=budget)


def test_strips_that_shorten_a_loop_of_the_model_are_warned_of():
    net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1)).requires_grad_(False)

    def settle(x):
        while x.abs().max() > 1:
            x = x / 2 + net(x) / 100
        return x

    source = exported(settle, [torch.randn(256, 1)])
    with pytest.warns(PtecWarning, match=r"inside the loop .* about [\d,]+ turns"):
        compiled(source, backend="portable", memory_budget=least_of(source, backend="portable"))


def test_strips_are_not_advised_where_no_budget_brings_them():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 3))
    source = exported(model, [torch.randn(1, 3, 32, 32)])
    assert "workspace it is" not in refusal(source)
    with pytest.warns(PtecWarning, match=r"workspace takes about [\d,]+ more.$"):
        compiled(source, memory_budget=least_of(source))


def test_the_least_is_that_of_the_method_that_is_named():
    model, calls, _ = images()
    methods = {name: exported(model, calls) for name in ("first", "second")}
    assert "Another method may need more" in refusal(methods, backend="portable")
