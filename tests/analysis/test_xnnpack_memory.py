"""What `inspect` says XNNPACK takes, held against the heap of the C++ runtime."""

import pytest
import torch
from torch import nn

from ptec import report
from ptec.analysis.workspace import Step, workspace_bytes
from ptec.runtime.runner import Runner
from tests import arm
from tests.support import compiled, exported


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, width, 1)
        )

    def forward(self, x):
        return (x + self.body(x)).relu()


def residual():
    layers = (
        nn.Conv2d(3, 32, 5, 2, 2),
        nn.MaxPool2d(3, 1, 1),
        *(Residual(32) for _ in range(4)),
        nn.AdaptiveAvgPool2d(1),
    )
    return nn.Sequential(*layers)


def separable():
    return nn.Sequential(nn.Conv2d(3, 48, 1), nn.ReLU6(), nn.Conv2d(48, 48, 3, 2, 1, groups=48), nn.Conv2d(48, 4, 1))


def wide():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))


CASES = {
    "residual": (residual, (1, 3, 128, 128), None),
    "separable": (separable, (1, 3, 96, 96), None),
    "attention": (lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), (1, 384, 32), None),
    "weights": (wide, (4, 256), None),
    "int8": (wide, (64, 256), "int8"),
    "8da4w": (wide, (64, 256), "8da4w"),
}


@arm.needs_emulator
@pytest.mark.parametrize("name", CASES)
def test_the_working_memory_is_within_15_percent(name, tmp_path):
    make, shape, recipe = CASES[name]
    x, path = torch.randn(shape), tmp_path / "m.pte"
    program = compiled(exported(make(), [x]), quantize=recipe)
    program.save(path)
    [method] = report.describe(program._executable)["methods"]
    runner = Runner("cortex-a76")  # Its own, since the workspace never shrinks.
    before = runner.heap_bytes()
    runner.call(runner.load(path, loader="mmap"), "forward", [x])
    taken = runner.heap_bytes() - before - x.nbytes
    assert method["working_memory"] == pytest.approx(taken, rel=0.15)
    assert sum(method["xnnpack"].values()) == pytest.approx(taken - method["memory"]["total"], rel=0.15)


def test_a_chain_climbs_unless_it_works_in_place():
    sizes = dict.fromkeys(range(1, 6), 1000)
    chain = [Step([at], at + 1) for at in range(6)]
    assert workspace_bytes(chain, sizes) == 5 * 1024
    assert workspace_bytes([step._replace(in_place=True) for step in chain], sizes) == 1024


def test_every_report_shows_it():
    program = compiled(exported(wide(), [torch.randn(4, 256)]))
    for text in report.text(program._executable), report.html(program._executable):
        assert all(label in text for label in ("s workspace", "packed weights", "working memory in all"))
    assert "XNNPACK's workspace: about 16" in str(program)
    assert "XNNPACK" not in report.text(
        compiled(exported(wide(), [torch.randn(4, 256)]), backend="portable")._executable
    )
