"""The memory that `inspect` says an app must give, held against allocators of just that size in the C++ runtime."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from ptec import load, report
from ptec.runtime.runner import Allocators
from tests import arm
from tests.support import BACKENDS, assert_same, compiled, exported

ROWS = ({0: Dim("rows", min=2, max=300)},)
CASES = {
    "lstm": (lambda: nn.LSTM(4, 8), (300, 2, 4), ROWS),
    "topk": (lambda: lambda x: x.topk(2, dim=0), (300, 3), ROWS),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.MaxPool2d(2)), (1, 3, 8, 8), None),
    "lists": (lambda: lambda x: torch.cat([x[:, x[0].argmax(0, True)].cumsum(0), x.sin() * 2], 1), (300, 5), ROWS),
}


def memory_of(program):
    return report.describe(program._executable)["methods"][0]["memory"]


@arm.needs_emulator
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_the_allocators_are_enough_and_none_too_large(name, backend):
    make, shape, dims = CASES[name]
    model, x = make(), torch.randn(shape)
    program = compiled(exported(model, [x], dims), backend=backend)
    memory = memory_of(program)
    stated = Allocators(memory["method_allocator"], memory["temporary_allocator"])

    def run(allocators):
        return arm.OnArm(program.to_bytes(), "cortex-a53", allocators=allocators).run("forward", [x])

    with torch.no_grad():
        assert_same(run(stated), tree_leaves(model(x)))
    with pytest.raises(RuntimeError):
        run(stated._replace(method=stated.method - 32))
    if name == "topk":
        with pytest.raises(RuntimeError):
            run(stated._replace(temporary=stated.temporary - 1))


def test_the_total_has_what_is_left_unplanned():
    program = exported(nn.Linear(4, 3), [torch.randn(300, 4)], ROWS)
    planned, unplanned = (memory_of(compiled(program, unplanned=kinds)) for kinds in ([], ["inputs", "outputs"]))
    assert (planned["unplanned"], unplanned["unplanned"]) == (0, 300 * (4 + 3) * 4)
    for memory in planned, unplanned:
        assert memory.pop("total") == sum(memory.values())


@arm.needs_emulator
def test_the_allocators_are_enough_with_a_weights_file(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8)), torch.randn(2, 4)
    paths = tmp_path / "m.pte", tmp_path / "m.ptd"
    compiled(exported(model, [x]), backend="portable").save(paths[0], weights=paths[1])
    memory, runner = memory_of(load(paths[0])), arm.runner("cortex-a53")
    program = runner.load(*paths, allocators=Allocators(memory["method_allocator"], memory["temporary_allocator"]))
    assert_same(runner.call(program, "forward", [x]), [model(x).detach()])


def test_the_report_shows_each_figure():
    program = compiled(exported(lambda x: x.topk(2, dim=0), [torch.randn(300, 3)]))
    page, memory = report.html(program._executable), memory_of(program)
    assert memory["temporary_allocator"] == 300 * 16
    assert all(label in page for label in ("method allocator", "4,800 bytes", f"{memory['total']:,} bytes"))
