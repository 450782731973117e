"""ptec's own files alias on purpose, loop and keep state. None of that is a fault, but a broken plan is."""

import pytest
import torch

import ptec
from ptec import report
from ptec.analysis.verify import verify
from ptec.pte import reader
from ptec.pte.model import Allocation, Tensor


class Stream(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = torch.nn.GRU(16, 16)
        self.register_buffer("total", torch.ones(16))

    def forward(self, x):
        steps, last = self.rnn(x)
        self.total += last.flatten()
        joined = torch.cat([self.total.sin(), self.total.cos()])[16:].relu()
        return torch.cond(x.sum() > 0, lambda a, b: a.exp() + b, lambda a, b: a * b, (steps, joined))


@pytest.mark.parametrize("backend", ["xnnpack", "portable"])
def test_a_compiled_file_verifies_until_its_plan_is_broken(backend):
    shapes = ({0: torch.export.Dim("length", max=32)},)
    program = ptec.compile(Stream().eval(), (torch.ones(5, 1, 16),), dynamic_shapes=shapes, backend=backend)
    executable = reader.from_bytes(program.to_bytes())
    assert verify(executable) == []
    (method,) = report.describe(executable)["methods"]
    assert method["inputs"][0]["text"] == "float32[32, 1, 16] (upper bound)"
    assert [0 < arena["lower_bound"] <= arena["size"] for arena in method["arenas"]] == [True, True]

    for value in executable.methods[0].values:
        if isinstance(value, Tensor) and value.allocation and value.allocation.arena == 1:
            value.allocation = Allocation(1, 0)
    assert {finding.kind for finding in verify(executable)} == {"overwrite"}
