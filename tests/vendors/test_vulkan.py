"""Vulkan's partitions hold only what its runtime takes. No wheel has that runtime, so the file itself is read."""

import pytest
import torch
import transformers
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.vulkan.serialization.vulkan_graph_serialize import extract_vk_flatbuffer
from torch import nn
from torch.export import Dim

import ptec
from ptec import exir
from ptec.pte.model import DelegateCall, Tensor
from ptec.vendors import vulkan_partitions, vulkan_runtime
from tests.support import assert_same, compiled, exported
from tests.vendors.emulation import Emulated

ROWS = {0: Dim("rows", min=2, max=9)}


def vulkan():
    return VulkanPartitioner({"require_dynamic_shapes": True})


def calls(method):
    """The arguments and the blob of each call of a delegate."""
    found = [call for call in method.instructions if isinstance(call, DelegateCall)]
    return [([method.values[at] for at in c.args], bytes(method.delegates[c.delegate].blob.read())) for c in found]


def operators(method):
    return {name for _, blob in calls(method) for name in vulkan_runtime.outline(blob).operators}


def passes_integers(method):
    return any(not isinstance(value, Tensor) for arguments, _ in calls(method) for value in arguments)


def assert_loads_on_1_4(method):
    assert calls(method)
    assert not passes_integers(method)
    assert operators(method) <= vulkan_runtime.operators("1.4")
    for arguments, blob in calls(method):
        outline = vulkan_runtime.outline(blob)
        assert len(arguments) == outline.inputs + outline.outputs
        for rejected in b"aten.ne.Scalar", b"aten.logical_not", b"aten.eq.Tensor":
            assert rejected not in extract_vk_flatbuffer(blob)


def lowered(model, example, dims=None):
    return Emulated(exir.to_edge_transform_and_lower(exported(model, example, dims), partitioner=[vulkan()]))


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = transformers.Qwen3Config(vocab_size=32, num_hidden_layers=1, head_dim=8, use_cache=False, **sizes)
        self.inner = transformers.Qwen3ForCausalLM(config)

    def forward(self, tokens):
        return self.inner(tokens).logits


def test_dynamic_qwen3():
    torch.manual_seed(0)
    model = Logits()
    emulated = lowered(model, (torch.randint(32, (1, 5)),), ({1: Dim("length", min=2, max=12)},))
    assert_loads_on_1_4(emulated.method)
    assert {"aten.linear.default", "aten.bmm.default"} <= operators(emulated.method)
    for delegate in emulated.method.delegates:
        assert dict(delegate.compile_specs)["require_dynamic_shapes"] == b"\1"
    for length in (2, 12):
        tokens = torch.randint(32, (1, length))
        assert_same(emulated(tokens), [model(tokens).detach()])


def test_nothing_is_fused_into_an_operator_that_the_runtime_lacks(monkeypatch):
    def normalized(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * weight

    x, weight, fused = torch.randn(3, 8), torch.randn(8), "et_vk.rms_norm.default"
    with monkeypatch.context() as patch:
        older = vulkan_runtime.operators("1.4") - {fused}
        patch.setattr(vulkan_runtime, "operators", lambda _: older)
        emulated = lowered(normalized, (x,))
    assert "aten.rsqrt.default" in operators(emulated.method)
    assert_same(emulated(x), [normalized(x)])
    assert operators(lowered(normalized, (x,)).method) == {fused}


def sized(x):
    """The running sum stays on the host, so the size crosses from one partition to the next."""
    return (x.sin().flatten().cumsum(0).cos().view(x.shape[0], 2, 2) + x[:, :2, None].cumsum(1)).tanh()


@pytest.mark.parametrize(("runtime", "expected"), [("1.4", False), ("1.5", True)])
def test_integers_cross_only_for_a_runtime_that_takes_them(runtime, expected):
    program = compiled(exported(sized, (torch.randn(3, 4),), (ROWS,)), backend=vulkan(), runtime=runtime)
    assert passes_integers(program._executable.methods[0]) == expected


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: (x.sin() > x).logical_not(), "aten.logical_not.default"),
        (lambda x: x.sin() != 0, "aten.ne.Scalar"),
        (lambda x: x.sin() == x, "aten.eq.Tensor"),
        (lambda x: nn.functional.gelu(x.sin()), "aten.gelu.default"),
        (lambda x: torch.div(x, x.cos(), rounding_mode="trunc"), "aten.div.Tensor_mode"),
    ],
)
def test_what_the_runtime_lacks_or_computes_otherwise_stays_on_the_host(function, name):
    x = torch.randn(3, 4)
    stocks = vulkan().partition(exir.to_edge(exported(function, (x,))).exported_program()).tagged_exported_program
    assert name in {node.target.__name__ for node in stocks.graph.nodes if "delegation_tag" in node.meta}
    emulated = lowered(function, (x,))
    assert_loads_on_1_4(emulated.method)
    assert name not in operators(emulated.method)
    assert_same(emulated(x), [function(x)])


def test_a_result_and_its_copy_both_come_back():
    def model(x):
        y = x.sin()
        return y, y.clone()

    emulated = lowered(model, (x := torch.randn(3, 4),))
    assert_loads_on_1_4(emulated.method)
    assert_same(emulated(x), list(model(x)))


def test_a_blob_that_the_runtime_would_abort_on_is_refused(monkeypatch):
    monkeypatch.setattr(vulkan_partitions, "keep_runnable", lambda *_: None)
    with pytest.raises(ptec.PtecError, match="Vulkan runtime of ExecuTorch 1.4 has no aten.ne.Scalar"):
        ptec.compile(exported(lambda x: x != 0, (torch.ones(3),)), backend=vulkan())


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 4)
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        y = self.layer(x)
        self.total.add_(y.sum(0))
        return y + self.total


def test_state_stays_on_the_host():
    """The backend would take the buffer for a constant."""
    model, x = Total(), torch.randn(5, 16)
    emulated = lowered(model, (x,))
    assert_loads_on_1_4(emulated.method)
    assert "aten.add.Tensor" in operators(emulated.method)
    _, state = emulated.method.arenas
    assert state >= model.total.nbytes
    assert_same(emulated(x), [model(x).detach()])
