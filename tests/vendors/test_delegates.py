"""Importing other vendors' delegates: stock's own XNNPACK ones on the real runtime, and others emulated."""

import pytest
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.xnnpack.partition import xnnpack_partitioner as stock_xnnpack
from executorch.backends.xnnpack.partition.config.gemm_configs import ConvolutionConfig, LinearConfig
from executorch.backends.xnnpack.partition.config.generic_node_configs import AddConfig, MulConfig, SigmoidConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_mutated_buffer
from torch import nn
from torch.export import Dim

import ptec
from ptec import exir, vendors
from ptec.backends.portable import PORTABLE
from ptec.backends.xnnpack import XNNPACK
from ptec.versions import check_pair
from tests.support import Loaded, assert_same, check, compiled, exported, instructions
from tests.vendors.emulation import Emulated

ROWS = {0: Dim("rows", min=1, max=9)}


def only(*configs):
    """A partitioner that is kept to some operators, and so runs through stock."""
    return XnnpackPartitioner(configs=list(configs))


class PlainBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program, compile_specs):
        return PreprocessResult(processed_bytes=str(edge_program.graph).encode())


class Taking(Partitioner):
    """One partition, of the calls whose names hold any of these words."""

    def __init__(self, *words, specs=()):
        super().__init__()
        self.words, self.delegation = words, DelegationSpec("PlainBackend", list(specs))

    def partition(self, program):
        for node in program.graph.nodes:
            if node.op == "call_function" and any(word in node.name for word in self.words):
                node.meta["delegation_tag"] = "all"
        return PartitionResult(program, {"all": self.delegation})


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        y = self.linear(x).cumsum(0)
        self.total.add_(y.sum(0))
        return self.linear(y * self.total).tanh(), x.shape[0]


def test_stocks_delegates_run_among_our_kernels_and_state():
    calls = [torch.randn(rows, 4) for rows in (3, 1, 9)]
    method = check(Stateful(), *calls, dims=(ROWS,), backends=[only(LinearConfig)])
    assert instructions(method.program).count("delegate") == 2
    assert "aten::tanh.out" in method.program.operators


def test_our_xnnpack_takes_what_is_left_and_the_source_is_unchanged():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    program = exported(model, (x,))
    before = str(program), list(program.state_dict)
    result = compiled(program, backend=[only(LinearConfig), "xnnpack"])
    assert instructions(result) == ["delegate", "delegate"]
    assert_same(Loaded(result)(x), [model(x).detach()])
    assert (str(program), list(program.state_dict)) == before


def test_channels_last_tensors_cross_a_delegates_boundary_in_that_order():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Softplus(), nn.Conv2d(4, 2, 1))
    calls = [torch.randn(2, 3, h, 6).contiguous(memory_format=torch.channels_last) for h in (5, 4, 12)]
    method = check(model, *calls, dims=({2: Dim("h", min=4, max=12)},), backends=[only(ConvolutionConfig)])
    [forward] = method.program._executable.methods
    crossing = [forward.values[at] for call in forward.instructions if hasattr(call, "delegate") for at in call.args]
    assert [tensor.dim_order for tensor in crossing] == [(0, 2, 3, 1)] * 4


def test_delegates_inside_branches():
    def model(x, w):
        return torch.cond(x.sum() > 0, lambda x, w: torch.sigmoid(x) + w, lambda x, w: x * w, (x, w))

    class Both(XnnpackPartitioner):
        def partition(self, program):
            tags = {}
            for name, branch in program.graph_module.named_children():
                for node in (node for node in branch.graph.nodes if node.op == "call_function"):
                    node.meta["delegation_tag"], tags[name] = name, self.delegation_spec
            return PartitionResult(program, tags)

    x, w = torch.rand(2, 3), torch.randn(2, 3)
    assert instructions(check(model, (x, w), (-x, w), backends=[Both()]).program).count("delegate") == 2


def test_a_backends_external_data_goes_to_the_files_that_it_names(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(3, 4)
    program = exported(model, (x,))
    for node in program.graph.find_nodes(op="placeholder")[:-1]:
        node.meta["custom"] = {"delegate_constant_tag": "first" if node.name.startswith("p_0") else "second"}
    result = exir.to_edge_transform_and_lower(program, partitioner=[only(LinearConfig)]).to_executorch()
    result.save(tmp_path / "model.pte")
    result.write_tensor_data_to_file(tmp_path)
    assert model[0].weight.detach().numpy().tobytes() in (tmp_path / "first.ptd").read_bytes()
    assert model[1].weight.detach().numpy().tobytes() in (tmp_path / "second.ptd").read_bytes()
    assert model[1].weight.detach().numpy().tobytes() not in result.buffer


def test_a_module_lowered_by_hand_and_exported_again():
    from ptec.exir.backend.backend_api import to_backend

    x = torch.randn(2, 3)
    lowered = to_backend("XnnpackBackend", exir.to_edge(exported(torch.sigmoid, (x,))).exported_program(), [])
    program = compiled(exported(nn.Sequential(lowered, nn.Tanh()), (x,)), backend="portable")
    assert instructions(program) == ["delegate", "aten::tanh.out"]
    assert_same(Loaded(program)(x), [x.sigmoid().tanh()])


def test_export_assumptions_are_still_checked():
    program = exported(lambda x: x.reshape(-1, 2).sin(), (torch.randn(6),), ({0: Dim.DYNAMIC(min=4, max=16)},))
    method = Loaded(compiled(program, backend=only(LinearConfig)))
    assert method(torch.zeros(8))[0].shape == (4, 2)
    for wrong in (7, 2):
        with pytest.raises(RuntimeError):
            method(torch.zeros(wrong))


def test_scalars_and_sizes_that_a_delegate_finds_in_the_data():
    def model(x, n):
        count = n.item()
        torch._check(count >= 1)
        torch._check(count <= 5)
        return torch.ones(count).cumsum(0), x.nonzero().sum(0), x.sin()

    x = torch.tensor([1.0, 0.0, 2.0, 3.0])
    edge = exir.to_edge(exported(model, (x, torch.tensor(2)), (ROWS, None)))
    emulated = Emulated(edge.to_backend(Taking("_local_scalar_dense", "nonzero", "sin")))
    assert len(emulated.calls) == 1
    for call in [(x, torch.tensor(5)), (x[:2], torch.tensor(1))]:
        assert_same(emulated(*call), list(model(*call)))
    for wrong in (0, 6):
        with pytest.raises(RuntimeError):
            emulated(x, torch.tensor(wrong))


def test_a_backend_gets_no_partition_that_returns_only_sizes():
    program = exported(lambda x: torch.rand(x.shape[0], 3), (torch.randn(4, 8),), (ROWS,))
    partitioner = Taking("sym_size")
    stocks = partitioner.partition(exir.to_edge(program).exported_program()).tagged_exported_program
    assert any("delegation_tag" in node.meta for node in stocks.graph.nodes)
    result = compiled(program, backend=partitioner)
    assert "delegate" not in instructions(result)
    assert Loaded(result)(torch.randn(7, 8))[0].shape == (7, 3)


class Decaying(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(3, 4))

    def forward(self, x):
        self.level.copy_((self.level * x).sigmoid())
        return self.level + x


def test_state_that_stock_would_take_for_a_constant_carries_over():
    calls = [torch.randn(3, 4) for _ in range(3)]
    method = check(Decaying(), *calls, backends=[only(MulConfig, SigmoidConfig, AddConfig)])
    assert "delegate" in instructions(method.program)


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x[0]) * x


class KeepingState(Taking):
    def partition(self, program):
        result = super().partition(program)
        tag_mutated_buffer(program)
        return result


def test_a_delegate_that_keeps_state_returns_only_its_outputs():
    program = compiled(exported(Summing(), (torch.ones(5, 4),)), backend=KeepingState("add", "mul", "select"))
    [forward] = program._executable.methods
    [call] = [call for call in forward.instructions if hasattr(call, "delegate")]
    assert [tuple(forward.values[at].sizes) for at in call.args] == [(5, 4), (5, 4)]
    assert list(forward.outputs) == [call.args[1]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fakes: fakes[::-1], r"gives float32\[4\] as output 0, where the program reads float32\[5, 4\]"),
        (lambda fakes: fakes * 2, "has 2 outputs, but its call lists 4"),
    ],
)
def test_a_delegate_whose_outputs_are_not_the_programs_is_refused(damage, message):
    program = exported(lambda x: (x.sin(), x.sin().sum(0)), (torch.ones(5, 4),))
    edge = exir.to_edge(program).to_backend(Taking("sin", "sum"))
    [call] = [node for node in edge.exported_program().graph.nodes if "call_delegate" in node.name]
    call.meta["val"] = damage(call.meta["val"])
    with pytest.raises(ptec.PtecError, match=message):
        edge.to_executorch()


class Configured(XnnpackPartitioner):
    def __init__(self):
        super().__init__(per_op_mode=True)


@pytest.mark.parametrize(
    "make",
    [
        XnnpackPartitioner,
        Configured,
        stock_xnnpack.XnnpackDynamicallyQuantizedPartitioner,
        stock_xnnpack.XnnpackFloatingPointPartitioner,
        stock_xnnpack.XnnpackQuantizedPartitioner,
    ],
)
def test_stocks_xnnpack_partitioners_select_our_backend(make):
    assert vendors.split_backend(make()) == ([], XNNPACK)


def test_an_xnnpack_partitioner_that_asks_for_more_runs_through_stock():
    first, vulkan = XnnpackPartitioner(), VulkanPartitioner()
    assert vendors.split_backend([first, vulkan]) == ([first, vulkan], PORTABLE)
    assert vendors.split_backend([vulkan, first]) == ([vulkan], XNNPACK)
    unpacked = XnnpackPartitioner(force_non_static_weights_for_f32_linear=True)
    assert vendors.split_backend(unpacked) == ([unpacked], PORTABLE)


@pytest.mark.parametrize("backend", ["vulkan", None, XnnpackPartitioner, ["xnnpack", VulkanPartitioner()]])
def test_a_wrong_backend_is_named(backend):
    with pytest.raises(ptec.PtecError, match="The backend must be"):
        ptec.compile(nn.ReLU(), (torch.ones(2),), backend=backend)


def test_what_cannot_be_imported_is_refused():
    class Failing(Taking):
        def partition(self, program):
            raise AssertionError("no such board")

    program = exported(torch.sin, (torch.ones(3),))
    with pytest.raises(ptec.PtecError, match=r"(?s)lowering with Failing.*no such board"):
        ptec.compile(program, backend=Failing())
    with pytest.raises(ptec.PtecError, match="PlainBackend needs its tensors on cuda:0"):
        ptec.compile(program, backend=Taking("sin", specs=[CompileSpec("target_device", b"cuda:0")]))
    unbounded = exported(torch.sin, (torch.ones(3),), ({0: Dim.DYNAMIC},))
    with pytest.raises(ptec.PtecError, match="Taking sees only the bounds of the export"):
        ptec.compile(unbounded, backend=Taking("sin"), bounds={"x_0": {0: 8}})


@pytest.mark.parametrize(("torch", "executorch"), [("2.13.0+cpu", "1.4.1"), ("2.15.0", "1.6.0"), ("2.15.0", "")])
def test_versions_that_go_together(torch, executorch):
    assert check_pair(torch, executorch) is None


@pytest.mark.parametrize(("torch", "executorch"), [("2.15.0", "1.4.1"), ("2.13.0", "1.6.0"), ("2.13.0", "1.0.1")])
def test_a_mismatched_pair_is_told_which_go_together(torch, executorch):
    with pytest.raises(ptec.PtecError, match=r"torch==2.13.0 executorch==1.4.1.*torch==2.15.0 executorch==1.6.0"):
        check_pair(torch, executorch)
