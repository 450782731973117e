"""Other vendors' real backends in the wheel's runtime. Plain pytest does not collect this file: see __main__.py."""

import sys
from types import SimpleNamespace

import pytest
import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import nn

from tests.support import check, instructions


def openvino():
    # The package imports its quantizer, which needs nncf and is not used here.
    for name in "quantizer", "quantizer.quantizer":
        sys.modules[f"executorch.backends.openvino.{name}"] = SimpleNamespace(OpenVINOQuantizer=None)
    from executorch.backends.openvino.partitioner import OpenvinoPartitioner

    return OpenvinoPartitioner([CompileSpec("device", b"CPU")])


def vgf():
    from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner

    return VgfPartitioner(VgfCompileSpec("TOSA-1.0+FP"))


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 4)
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        y = self.layer(x)
        self.total.copy_(self.total * 0.5 + y.sum(0))
        return y + self.total, y.relu()


def cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5))


@pytest.mark.parametrize(("make", "shape"), [(cnn, (1, 3, 8, 8)), (Total, (5, 16))], ids=["cnn", "state"])
@pytest.mark.parametrize(("partitioner", "backend"), [(openvino, "OpenvinoBackend"), (vgf, "VgfBackend")])
def test_file_matches_eager(partitioner, backend, make, shape):
    torch.manual_seed(0)
    program = check(make(), *(torch.randn(shape) for _ in range(3)), backends=[partitioner()]).program
    assert {delegate.backend for delegate in program._executable.methods[0].delegates} == {backend}
    layers = {"aten::mm.out", "aten::convolution.out"}
    assert layers & {*instructions(check(make(), torch.randn(shape), backends=["portable"]).program)}
    assert not layers & {*instructions(program)}
