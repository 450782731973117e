"""Files from ExecuTorch's own compiler are read, pass the verifier, and run the same when written again."""

import pytest
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.extension.pybindings.portable_lib import _load_for_executorch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

from ptec import report
from ptec.analysis.verify import verify
from ptec.pte import external, reader
from tests.pte.samples import encode


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.norm = torch.nn.LayerNorm(4)

    def forward(self, x):
        a, b = self.norm(self.linear(x)).split(2, dim=1)
        return tuple(self.linear(torch.cat([b, a.sin()], dim=1)).view(-1).topk(3))


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.ones(5, 4))

    def forward(self, x):
        self.cache[torch.tensor([0, 2, 3])] = x.sin()
        x.add_(1)
        return self.cache.cos().sum(0) + x


class ControlFlow(torch.nn.Module):
    def forward(self, x):
        def choose(row):
            return torch.cond(row.sum() > 0, lambda r: r.sin().exp() + r, lambda r: r.cos() * 2, (row,))

        rows = map_rows(choose, x.tanh())
        total, steps = scan(lambda carry, row: (carry + row, (carry * row).sin()), torch.zeros(4), rows)
        return total + steps.relu() + x


@pytest.mark.parametrize(
    ("model", "delegated", "options"),
    [
        (Layers, True, {}),
        (Layers, True, {"extract_delegate_segments": False}),
        (Cache, False, {"run_reinplace_pass": True, "passes": [InitializedMutableBufferPass(["cache"])]}),
        (ControlFlow, False, {}),
    ],
    ids=["segments", "inline", "state", "control flow"],
)
def test_a_stock_file(tmp_path, model, delegated, options):
    x = torch.linspace(-1, 1, 12).reshape(3, 4)
    exported = torch.export.export(model().eval(), (x.clone(),))
    edge = exir.to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()] if delegated else None)
    (tmp_path / "stock.pte").write_bytes(edge.to_executorch(exir.ExecutorchBackendConfig(**options)).buffer)

    executable = reader.read(tmp_path / "stock.pte")
    assert verify(executable) == []
    (method,) = report.describe(executable)["methods"]
    assert [value["text"] for value in method["inputs"]] == ["float32[3, 4]"]
    assert all(0 < arena["lower_bound"] <= arena["size"] for arena in method["arenas"])

    (tmp_path / "again.pte").write_bytes(encode(executable))
    program, weights = external.split(executable)
    (tmp_path / "split.pte").write_bytes(encode(program))
    with open(tmp_path / "split.ptd", "wb") as file:
        external.write(weights, file)
    expected, *others = (
        _load_for_executorch(*(str(tmp_path / name) for name in names)).forward([x.clone()])
        for names in (["stock.pte"], ["again.pte"], ["split.pte", "split.ptd"])
    )
    torch.testing.assert_close(others, [expected, expected], rtol=0, atol=0)
