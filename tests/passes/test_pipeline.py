"""What the passes leave of a model, which also still matches eager."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import ptec
from ptec import ir, ops
from tests.support import check, exported, instructions

batch, steps = Dim("batch", min=1, max=3), Dim("steps", min=1, max=9)


def counts_after(stage, model, call, dims=None):
    counts = Counter()

    def observe(name, function):
        if name == stage:
            counts.update(node.op.name for node in function.body.walk() if node.op is not ops.GUARD)

    ptec.compile(exported(model, call if isinstance(call, tuple) else (call,), dims), _listeners=[observe])
    return counts


def left_of(model, *calls, dims=None, stage="schedule"):
    check(model, *calls, dims=dims)
    return counts_after(stage, model, calls[0], dims)


def normalized(layer, channels):
    norm = nn.BatchNorm2d(channels)
    for statistic in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        nn.init.uniform_(statistic, 0.5, 2)
    return nn.Sequential(layer, norm, nn.ReLU6())


def test_a_chain_of_convolutions_absorbs_its_norms_and_stays_channels_last():
    model = nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 1)),
        normalized(nn.Conv2d(3, 4, 3, stride=2), 4),
        normalized(nn.Conv2d(4, 8, 3, padding=1, groups=4, bias=False), 8),
        nn.MaxPool2d(2),
        normalized(nn.ConvTranspose2d(8, 6, 2, stride=2, groups=2), 6),
    ).eval()
    calls = [torch.randn(b, 3, 12, 12) for b in (2, 3, 1)]
    assert {"pad", "mul", "add"} <= counts_after("import", model, calls[0]).keys()
    counts = left_of(model, *calls, dims=[{0: batch}])
    assert counts == {"permute": 2, "conv": 2, "conv_transpose": 1, "max_pool": 1, "clamp": 3}


def test_dead_and_repeated_work_goes():
    def model(x):
        x.exp()
        return x.tanh() + x.tanh().clone() * 1

    assert {"exp": 1, "tanh": 2}.items() <= counts_after("import", model, torch.randn(3)).items()
    assert left_of(model, torch.randn(3), stage="simplify") == {"tanh": 1, "add": 1}


def test_constants_are_folded_unless_that_bloats_the_file():
    def model(x):
        small, large = torch.arange(4.0).sin(), torch.arange(600.0)
        return x * small, (large[:, None] * large).sum() + x

    assert left_of(model, torch.randn(4), stage="simplify") == {"mul": 2, "sum": 2, "reshape": 1, "add": 1}


def test_transposes_cancel_across_reshapes_and_elementwise_work():
    def model(x):
        heads = x.transpose(0, 1).reshape(x.shape[1], -1, 2).transpose(0, 1).tanh()
        return heads.reshape(x.shape[0], 2, -1, 2).transpose(1, 2).flatten(2)

    calls = [torch.randn(b, n, 4) for b, n in ((2, 5), (3, 9), (1, 1))]
    dims = [{0: batch, 1: steps}]
    assert counts_after("import", model, calls[0], dims)["permute"] == 3
    assert left_of(model, *calls, dims=dims, stage="simplify")["permute"] == 0


def test_broadcasts_are_not_materialized():
    def model(x, y):
        return (y.expand_as(x) * 2).exp() + x

    call = torch.randn(3, 4), torch.randn(4)
    assert counts_after("import", model, call)["expand"] == 1
    assert left_of(model, call)["expand"] == 0


def test_a_wide_layer_goes_by_blocks_of_rows():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.gate, self.down = nn.Linear(4, 1024), nn.Linear(4, 2048), nn.Linear(1024, 4)

        def forward(self, x):
            return self.down(functional.glu(self.gate(x)) * functional.silu(self.up(x))) + x

    calls = [torch.randn(b, n, 4) for b, n in ((2, 5), (3, 400), (1, 1), (2, 126), (1, 253))]
    program = check(Gated(), *calls, dims=[{0: batch, 1: Dim("n", max=400)}], backends=["xnnpack"]).program
    assert "aten::index_put_" in instructions(program)
    few_rows = ptec.compile(exported(Gated(), calls[:1]))
    assert "aten::index_put_" not in instructions(few_rows)


def test_every_node_outside_the_delegate_has_a_reason():
    program = check(lambda x: x.cumsum(0).tanh() + x.long(), torch.randn(3), backends=["xnnpack"]).program
    reasons = {fallback.operation: fallback.reason for fallback in program._notes["forward"].fallbacks}
    assert reasons["aten::cumsum.out"] == "XNNPACK has no such operation"
    assert "int64" in reasons["cast"]


def test_the_ir_prints_and_a_broken_one_is_caught():
    def observe(stage, function):
        assert ir.show(function).splitlines() == [
            "forward(%x_0: float32[steps, 2]):",
            "  %1: float32[steps, 2] = tanh(%x_0)",
            "  %2: float32[steps, 2] = add(%1, float32(1.5))",
            "  yield(%2, scalars=(None,))",
        ]
        first, second = function.body
        second.move_before(first)
        ir.verify(function, stage)

    with pytest.raises(AssertionError, match="After import: add .* not defined before it"):
        ptec.compile(exported(lambda x: x.tanh() + 1.5, (torch.randn(3, 2),), [{0: steps}]), _listeners=[observe])


def test_long_sums_keep_their_precision():
    def model(x):
        return x.var(), x.mean(0), x.square().sum(), x.T.mean(1)

    torch.manual_seed(0)
    calls = [torch.rand(rows, 2) * 4 for rows in (5000, 2, 1_000_003, 2048)]
    dims = [{0: Dim("rows", min=2, max=1 << 20)}]
    check(model, *calls, dims=dims, tolerance=1e-5)
    before, after = (counts_after(stage, model, calls[0], dims) for stage in ("import", "simplify"))
    assert after["sum"] >= 2 * (before["sum"] + before["mean"]) > 0  # Each is done in stages.
