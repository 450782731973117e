"""Wide feed-forward layers go by blocks of their hidden width, without storing a weight twice."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from ptec import compile, ops
from tests.support import check, compiled, exported

WIDTH, HIDDEN = 8, 1100


class FeedForward(nn.Module):
    def __init__(self, act, made=HIDDEN):
        super().__init__()
        self.up, self.gate, self.down = (
            nn.Linear(WIDTH, made),
            nn.Linear(WIDTH, HIDDEN, False),
            nn.Linear(HIDDEN, WIDTH),
        )
        self.scale, self.act = nn.Parameter(torch.randn(HIDDEN)), act

    def forward(self, x):
        return self.act(self, x)


def by_addmm(layer, x):
    return torch.addmm(layer.bias, x.view(-1, x.shape[-1]), layer.weight.T).view(*x.shape[:-1], -1)


def halves(m, x):
    a, b = m.up(x).chunk(2, -1)
    return m.down(functional.silu(a) * b)


PARTED = {
    "plain": lambda: FeedForward(lambda m, x: m.down(functional.gelu(m.up(x)))),
    "gated": lambda: FeedForward(lambda m, x: m.down(functional.silu(m.gate(x)) * m.up(x))),
    "packed gates": lambda: FeedForward(halves, 2 * HIDDEN),
    "a scale for each column": lambda: FeedForward(lambda m, x: m.down(m.up(x).tanh() * m.scale)),
    "addmm": lambda: FeedForward(lambda m, x: by_addmm(m.down, by_addmm(m.up, x).relu())),
}
WHOLE = {
    "softmax": lambda: FeedForward(lambda m, x: m.down(m.up(x).softmax(-1))),
    "a hidden tensor that is returned": lambda: FeedForward(lambda m, x: (h := m.up(x).relu(), m.down(h))),
    "a layer that runs twice": lambda: FeedForward(lambda m, x: m.down(m.up(m.down(m.up(x).relu())).relu())),
    "interleaved gates": lambda: FeedForward(lambda m, x: m.down((h := m.up(x))[..., ::2] * h[..., 1::2]), 2 * HIDDEN),
}


@pytest.mark.parametrize("name", PARTED | WHOLE)
def test_feed_forward(name):
    model, depths = (PARTED | WHOLE)[name](), set()
    calls, dims = [torch.randn(2, rows, WIDTH) for rows in (3, 9, 1)], ({1: Dim("rows", min=1, max=9)},)

    def listen(step, function):
        if step == "schedule":
            depths.update(node.inputs[1].shape[1] for node in function.body.walk() if node.op is ops.LINEAR)

    program = check(model, *calls, dims=dims, backends=["xnnpack"], tolerance=1e-5).program
    compile(exported(model, calls[:1], dims), _listeners=[listen])
    assert depths == ({WIDTH, 384, 332} if name in PARTED else {WIDTH, HIDDEN})
    assert len(program.to_bytes()) < 1.1 * sum(x.nbytes for x in model.parameters()) + 10_000


def test_methods_of_different_sizes_share_the_parts():
    model = PARTED["plain"]()
    methods = {f"rows{rows}": exported(model, [torch.randn(rows, WIDTH)]) for rows in (1, 2000)}
    assert len(compiled(methods).to_bytes()) < 1.3 * len(compiled(methods["rows1"]).to_bytes())
