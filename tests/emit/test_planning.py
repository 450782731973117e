import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec.pte.model import Tensor
from tests.support import check, exported, instructions

rows = Dim("rows", min=1, max=8)


def method_of(program):
    return program._executable.methods[0]


def test_views_and_contiguous_slices_cost_no_instruction():
    program = check(lambda x: x.sin().view(4, 8)[1:3].flatten().cos(), torch.randn(32)).program
    assert instructions(program) == ["aten::sin.out", "aten::cos.out"]


def test_a_concatenation_is_written_where_it_ends_up():
    def model(x, y):
        return torch.cat([x.flip(0), y.flip(0)]).cumsum(0)

    program = check(model, *((torch.randn(2, 4), torch.randn(n, 4)) for n in (3, 8, 1)), dims=[None, {0: rows}]).program
    assert "aten::cat.out" not in instructions(program)
    # Along the last axis, the parts are interleaved, so they must be copied.
    interleaved = check(lambda x: torch.cat([x.flip(0), x.flip(1)], 1).cumsum(0), torch.randn(2, 4)).program
    assert "aten::cat.out" in instructions(interleaved)


def test_kernels_work_in_place_only_on_what_is_not_needed_again():
    x = torch.randn(256)
    assert method_of(check(lambda x: x.sin().cos().tanh(), x).program).arenas == [x.nbytes]
    assert method_of(check(lambda x: x.sin().cos() * x, x).program).arenas == [2 * x.nbytes]


def test_alignment():
    model = nn.Sequential(nn.Linear(3, 5), nn.Softmax(0), nn.Linear(5, 7))
    values = method_of(check(model, torch.randn(3, 3), alignment=256).program).values
    offsets = {value.allocation.offset for value in values if isinstance(value, Tensor) and value.allocation}
    assert len(offsets) > 1
    assert all(offset % 256 == 0 for offset in offsets)


@pytest.mark.parametrize("unplanned", [["inputs"], ["outputs"], ["inputs", "outputs"]])
def test_unplanned_inputs_and_outputs(unplanned):
    def model(x):
        y = x.flatten().sin()
        return y, y, x, y.view_as(x) * 2, torch.ones(2)

    calls = [torch.randn(n, 4) for n in (3, 8, 1)]
    method = method_of(check(model, *calls, dims=[{0: rows}], unplanned=unplanned).program)
    for kind in ("inputs", "outputs"):
        tensors = [method.values[index] for index in getattr(method, kind)]
        assert all(t.allocation is None and t.data is None for t in tensors) == (kind in unplanned)


def test_unplanned_buffers_are_named_for_the_app_to_fill():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return self.total.add_(x) * 2

    method = method_of(ptec.compile(Total(), (torch.ones(4),), unplanned=["buffers"]))
    [state] = (value for value in method.values if isinstance(value, Tensor) and value.name == "total")
    assert (state.allocation, len(method.arenas)) == (None, 1)


def test_a_budget_is_met_or_the_peak_is_named():
    def model(x):
        wide = x[:, None] * x
        return (wide.sin() * wide).sum()

    program = exported(model, (torch.randn(64),))
    fitted = ptec.compile(program, backend="portable", memory_budget=33_000)
    assert method_of(fitted).arenas[0] <= 33_000
    with pytest.raises(ptec.PtecError, match=r"(?s)16,000 bytes.*16,384  float32\[64, 64\] at test_planning.py:\d+"):
        ptec.compile(program, backend="portable", memory_budget=16_000)
