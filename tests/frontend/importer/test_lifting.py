"""Products that a Python loop makes of one row at a time are made before it, where that is safe and pays."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec import ops
from tests.support import assert_same, check, exported, verifying

DIMS = ({0: Dim("batch", max=3), 1: Dim("steps", max=12)},)


class Stepped(nn.Module):
    def __init__(self, step, first=0, stride=1):
        super().__init__()
        self.step, self.start, self.stride = step, first, stride
        self.gru, self.norm = nn.GRUCell(4, 4), nn.LayerNorm(4)
        self.first, self.joint = nn.Linear(4, 4), nn.Linear(8, 4)

    def forward(self, x):
        x, h = x.clone(), x.new_ones(x.size(0), 4)
        for t in range(self.start, x.size(1), self.stride):
            h = self.step(self, x, t, h)
        return h


def products_in_loops(counts):

    def count(_name, function):
        loops = [node for node in function.body if node.regions]
        counts.append(sum(node.op is ops.LINEAR and bool(node.output.users) for x in loops for node in x.nested()))

    return [count]


def cell(m, x, t, h):
    return m.gru(x[:, t], h)


def writes_the_next_row(m, x, t, h):
    h = m.first(x[:, t]) + h
    x[:, (t + 1) % x.size(1)] = h.tanh()
    return h


def only_sometimes(m, x, t, h):
    if h.sum() > 0:
        h = h - m.first(x[:, t]).abs()
    return h


CASES = {
    "a cell": (Stepped(cell), 1),
    "backwards": (Stepped(lambda m, x, t, h: m.gru(x[:, x.size(1) - 1 - t], h)), 1),
    "from the second row": (Stepped(cell, first=1), 1),
    "layers before the cell": (Stepped(lambda m, x, t, h: m.gru(m.first(m.norm(x[:, t]) * 2).relu(), h)), 1),
    "joined to the state": (Stepped(lambda m, x, t, h: m.joint(torch.cat([x[:, t], h], 1)).tanh()), 1),
    "joined after the state": (Stepped(lambda m, x, t, h: m.joint(torch.cat([h, x[:, t]], 1)).tanh()), 1),
    "a tensor that the loop changes": (Stepped(writes_the_next_row), 1),
    "a row mixed with the state": (Stepped(lambda m, x, t, h: m.first(x[:, t] * h)), 1),
    "a row mixed with the index": (Stepped(lambda m, x, t, h: m.first(x[:, t] * t) + h), 1),
    "two rows": (Stepped(lambda m, x, t, h: m.first(x[:, t] - x[:, t - 1]) + h), 1),
    "few of the rows": (Stepped(cell, stride=4), 2),
    "under a condition": (Stepped(only_sometimes), 1),
}


@pytest.mark.parametrize(("model", "left"), CASES.values(), ids=CASES)
def test_a_loop_matches_eager_and_keeps_only_the_products_that_it_must(model, left):
    calls = [torch.randn(shape) for shape in ((2, 5, 4), (3, 12, 4), (1, 1, 4))]
    program, counts = exported(model, calls[:1], DIMS), []
    file = ptec.compile(program, _listeners=[verifying, *products_in_loops(counts)])
    for x in calls:
        assert_same(file.run(x), [model(x).detach()])
    assert counts[0] == left


def test_a_nan_in_a_row_that_is_never_read_stays_there():
    x = torch.randn(2, 5, 4)
    x[:, 0] = torch.nan
    check(Stepped(cell, first=1), x, dims=DIMS)


@pytest.mark.parametrize(("most_steps", "left"), [(100, 0), (10_000, 1)])
def test_a_wide_result_is_lifted_only_while_it_is_small(most_steps, left):
    model = Stepped(lambda m, x, t, h: h + m.wide(x[:, t]).amax(1, keepdim=True))
    model.wide = nn.Linear(4, 512)
    program, counts = exported(model, (torch.randn(2, 5, 4),), ({1: Dim("steps", max=most_steps)},)), []
    ptec.compile(program, _listeners=products_in_loops(counts))
    assert counts[0] == left


def test_a_weight_that_is_split_can_still_be_quantized():
    model = Stepped(lambda m, x, t, h: m.wide(torch.cat([x[:, t], h.repeat(1, 16)], 1))[:, :4].tanh())
    model.wide = nn.Linear(128, 64)
    program = exported(model, (torch.randn(2, 5, 64),), DIMS)
    narrow = ptec.compile(program, quantize="int8")
    assert len(narrow.to_bytes()) < len(ptec.compile(program).to_bytes()) / 2
    assert ptec.check(narrow, program, quantize="int8")
