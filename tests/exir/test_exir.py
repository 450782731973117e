"""`ptec.exir`: scripts written for stock, with only the import changed."""

import dataclasses
import functools
import inspect
import io
import subprocess
import sys

import executorch.kernels.quantized  # noqa: F401 (importing registers the kernels)
import pytest
import torch
from executorch import exir as stock
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.extension.pybindings import portable_lib
from ptec.exir.dialects._ops import ops as edge_ops
from ptec.exir.dynamic_shape import DynamicMemoryPlanningMode
from ptec.exir.pass_base import ExportPass
from ptec.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from ptec.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass, HintBasedSymShapeEvalPass
from torch import nn
from torch.export import Dim, _patches

import ptec
from ptec import exir
from ptec.analysis.verify import verify
from ptec.exir import ExecutorchBackendConfig
from ptec.exir.memory_planning import MemoryPlanningAlgorithmSuite, greedy, naive
from ptec.exir.passes import MemoryPlanningPass, ToOutVarPass
from ptec.pte import reader
from ptec.pte.model import Tensor
from tests.support import Loaded, assert_same, exported, instructions

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)).requires_grad_(False)


@pytest.fixture(scope="module")
def program(model):
    return exported(model, (X,), ({0: Dim("rows", min=1, max=8)},))


def loaded(result):
    executable = reader.from_bytes(result.buffer)
    assert verify(executable) == []
    return Loaded(ptec.Program(executable))


def methods_of(result):
    return {method.name: method for method in reader.from_bytes(result.buffer).methods}


def interface(result):
    """All that an app can tell of each method before it calls it."""

    def told(value):
        if isinstance(value, Tensor):
            return value.dtype, value.sizes, value.dim_order or tuple(range(len(value.sizes))), bool(value.allocation)
        return type(value)

    return {
        name: ([[told(m.values[at]) for at in side] for side in (m.inputs, m.outputs)], m.input_tree, m.output_tree)
        for name, m in methods_of(result).items()
    }


class TanhToSigmoid(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        op = edge_ops.edge.aten.sigmoid.default if op == edge_ops.edge.aten.tanh.default else op
        return super().call_operator(op, args, kwargs, meta)


@pytest.mark.parametrize(
    "path",
    [
        "to_edge",
        "to_edge_transform_and_lower",
        "EdgeCompileConfig",
        "ExecutorchBackendConfig",
        "EdgeProgramManager.transform",
        "EdgeProgramManager.to_backend",
        "EdgeProgramManager.to_executorch",
        "EdgeProgramManager.exported_program",
        "ExecutorchProgramManager.dump_executorch_program",
        "ExecutorchProgramManager.save",
        "ExecutorchProgramManager.write_to_file",
        "ExecutorchProgramManager.write_tensor_data_to_file",
        "passes.MemoryPlanningPass",
        "memory_planning.MemoryPlanningAlgorithmSuite",
    ],
)
def test_arguments_and_defaults_are_stocks(path):
    ours, theirs = (functools.reduce(getattr, path.split("."), home) for home in (exir, stock))
    if theirs.__name__ == "wrapper":  # Stock's logging decorator hides the signature.
        theirs = inspect.getclosurevars(theirs).nonlocals["func"]
    ours, theirs = inspect.signature(ours), inspect.signature(theirs)
    assert list(ours.parameters) == list(theirs.parameters)
    for name, parameter in theirs.parameters.items():
        if parameter.default is None or type(parameter.default) in (bool, int, str):
            assert ours.parameters[name].default == parameter.default


def test_compiling_needs_no_executorch():
    script = """
import sys
sys.modules["executorch"] = None
import torch, pytest, ptec
from ptec.exir import to_edge
from ptec.exir.capture._config import ExecutorchBackendConfig
from ptec.exir.passes.memory_planning_pass import MemoryPlanningPass
program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
edge = to_edge(program)
with pytest.warns(UserWarning, match="not in edge dialect"):
    assert edge.exported_program() is program
assert edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass())).buffer[4:8] == b"ET12"
with pytest.raises(ptec.PtecError, match="pip install"):
    from ptec.exir.pass_base import ExportPass
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_other_names_are_stocks_own():
    from ptec.exir.program._program import to_edge

    assert to_edge is exir.to_edge is exir.program.to_edge
    assert ExportPass is stock.pass_base.ExportPass
    assert exir.CaptureConfig is stock.CaptureConfig
    with pytest.raises(ImportError):
        from ptec.exir import nothing_of_the_kind  # noqa: F401


def test_partitioners_are_chosen_by_method_and_none_means_kernels_only(model, program):
    programs, constants = {"fast": program, "plain": program}, {"limit": 8}
    edge = exir.to_edge_transform_and_lower(programs, None, {"fast": [XnnpackPartitioner()]}, constants)
    result = edge.to_executorch()
    assert (edge.methods, edge.config_methods) == (result.methods, result.config_methods) == ({*programs}, {"limit"})
    assert {name: len(m.delegates) for name, m in methods_of(result).items()} == {"fast": 1, "plain": 0, "limit": 0}
    method = loaded(result)
    for name in programs:
        for x in (X, X[:1]):
            assert_same(method.run(name, x), [model(x)])
    assert method.run("limit") == [8]
    staged = exir.to_edge(programs, constants)
    assert staged.to_backend({"fast": XnnpackPartitioner()}).to_executorch().buffer == result.buffer
    assert not methods_of(staged.to_executorch())["fast"].delegates


class Conventions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, image, a, count, *, b):
        b.mul_(count)
        a.add_(1)
        self.calls.add_(1)
        return {"sum": a + b, "rest": [image.relu(), image.contiguous().permute(0, 3, 1, 2)]}


def test_files_are_called_as_stocks_are():
    def arguments():
        return torch.arange(48.0).reshape(2, 3, 2, 4).contiguous(memory_format=torch.channels_last), X + 1, 2, X.clone()

    *args, b = arguments()
    program = torch.export.export(Conventions(), tuple(args), {"b": b})
    constants = {"facts": {"dtype": torch.half, "rest": (torch.strided, 1.5, "text", True, torch.arange(3))}}
    ours, theirs = (home.to_edge(program, constants).to_executorch() for home in (exir, stock))
    assert interface(ours) == interface(theirs)
    seen = []
    for result in (ours, theirs):
        method, given = Loaded(ptec.Program(reader.from_bytes(result.buffer))), arguments()
        seen.append([*method(*given), *given, *method.run("facts")])
    assert_same(*seen)


def test_a_bare_greedy_with_unplanned_inputs_and_outputs():
    planning = MemoryPlanningPass(greedy, True, alloc_graph_input=False, alloc_graph_output=False)
    edge = exir.to_edge(exported(lambda x: x.add_(1).sin(), (X,)))
    result = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning))
    assert [is_planned for side in interface(result)["forward"][0] for *_, is_planned in side] == [False] * 3
    x = X.clone()
    assert_same([*loaded(result)(x), x], [X + 1, (X + 1).sin(), X + 1])


def test_planning_is_chosen_by_method_with_our_classes_or_stocks(model, program):
    suite = MemoryPlanningAlgorithmSuite([naive, functools.partial(greedy, allow_overlapping_allocations=False)])
    planning = {"a": MemoryPlanningPass(suite, alignment=256), "b": stock.passes.MemoryPlanningPass(None, False, False)}
    edge = exir.to_edge(dict.fromkeys("abc", program), compile_config=stock.EdgeCompileConfig())
    result = edge.to_executorch(stock.ExecutorchBackendConfig(memory_planning_pass=planning))
    methods = methods_of(result)
    assert [bool(m.values[m.inputs[0]].allocation) for m in methods.values()] == [True, False, True]
    assert {x.allocation.offset % 256 for x in methods["a"].values if getattr(x, "allocation", None)} == {0}
    for name in methods:
        assert_same(loaded(result).run(name, X), [model(X)])


@pytest.mark.parametrize("stage", ["transform_passes", "transform", "config"])
def test_a_users_pass_runs_on_the_edge_dialect(model, program, stage):
    passes = {stage: [TanhToSigmoid()]}
    edge = exir.to_edge_transform_and_lower(program, passes.get("transform_passes"), [XnnpackPartitioner()])
    edge = edge.transform({"forward": passes.get("transform", [])})
    method = loaded(edge.to_executorch(ExecutorchBackendConfig(passes.get("config", []))))
    assert instructions(method.program).count("delegate") == 1
    for x in (X, X[:1]):
        assert_same(method(x), [model[2](model[0](x).sigmoid())])


def test_the_edge_program_may_be_looked_at_or_edited(model, program):
    edge = exir.to_edge(program, compile_config=exir.EdgeCompileConfig(preserve_ops=[torch.ops.aten.linear.default]))
    graph = edge.exported_program().graph
    assert len(graph.find_nodes(op="call_function", target=edge_ops.edge.aten.linear.default)) == 2
    assert edge.to_executorch().buffer == exir.to_edge(program).to_executorch().buffer
    [tanh] = graph.find_nodes(op="call_function", target=edge_ops.edge.aten.tanh.default)
    tanh.target = edge_ops.edge.aten.relu.default
    for manager in (edge, exir.EdgeProgramManager(edge.exported_program())):
        assert_same(loaded(manager.to_executorch())(X), [model[2](model[0](X).relu())])


def test_stocks_passes_for_quantized_inputs():
    from ptec.exir.passes.quantize_io_pass import QuantizeInputs

    quantized, arguments = torch.ops.quantized_decomposed, (0.5, 0, -128, 127, torch.int8)
    program = exported(
        lambda x: quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *arguments), *arguments).sin(), (X,)
    )
    edge = exir.to_edge(program)
    method = loaded(edge.transform([QuantizeInputs(edge, [0])]).to_executorch())
    x = torch.arange(12, dtype=torch.int8).reshape(3, 4)
    assert_same(method(x), [(x * 0.5).sin()])
    assert method.run("input0_scale") + method.run("input0_dtype") == [0.5, 1]


def test_a_dynamic_lstm_needs_no_patch_to_be_lowered():
    model = nn.LSTM(3, 4).eval().requires_grad_(False)
    with _patches.register_lstm_while_loop_decomposition():
        program = torch.export.export(model, (torch.randn(5, 1, 3),), dynamic_shapes=({0: Dim("n", min=1, max=9)},))
    method = loaded(exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch())
    for x in (torch.randn(1, 1, 3), torch.randn(9, 1, 3)):
        output, state = model(x)
        assert_same(method(x), [output, *state])


@pytest.mark.parametrize(("option", "name"), [(True, "_default_external_constant"), (lambda node: "mine", "mine")])
@pytest.mark.parametrize("partitioner", [None, XnnpackPartitioner()])
def test_external_constants(model, program, tmp_path, option, name, partitioner):
    config = ExecutorchBackendConfig(external_constants=option, segment_alignment=1024)
    result = exir.to_edge_transform_and_lower(program, partitioner=partitioner).to_executorch(config)
    result.save(tmp_path / "model.pte")
    result.write_tensor_data_to_file(tmp_path)
    bias = model[0].bias.numpy().tobytes()
    assert bias not in result.buffer
    assert (tmp_path / f"{name}.ptd").read_bytes().index(bias) % 1024 == 0
    module = portable_lib._load_for_executorch(str(tmp_path / "model.pte"), str(tmp_path / f"{name}.ptd"))
    assert_same(module.forward([X]), [model(X)])


@pytest.mark.parametrize("option", ["segment_alignment", "constant_tensor_alignment", "delegate_alignment"])
def test_alignments_in_the_file(model, program, option):
    edge = exir.to_edge(program).to_backend(XnnpackPartitioner())
    result = edge.to_executorch(ExecutorchBackendConfig(**{option: 4096}))
    assert result.buffer.index(model[0].weight.numpy().tobytes()) % 4096 == 0
    assert result.buffer.index(b"\0\0\0\0XH00") % 4096 == 0
    assert_same(loaded(result)(X), [model(X)])


def test_the_ways_to_write_and_show_a_program(program, tmp_path):
    result = exir.to_edge(program).to_executorch()
    result.write_to_file(file := io.BytesIO())
    result.save(str(tmp_path / "model.pte"))
    result.write_tensor_data_to_file(tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [file.getvalue()] == [result.buffer]
    assert [plan.name for plan in result.executorch_program.execution_plan] == ["forward"]
    result.dump_executorch_program(verbose=True, out=(text := io.StringIO()))
    assert "tanh" in text.getvalue()
    with pytest.raises(ValueError, match="does not end with .pte"):
        result.save(tmp_path / "model.bin")
    with pytest.raises(ptec.PtecError, match="missing"):
        result.save(tmp_path / "missing" / "model.pte")
    with pytest.raises(ptec.PtecError, match="get_etrecord"):
        result.get_etrecord()


def test_harmless_options_change_nothing(program):
    config = ExecutorchBackendConfig(
        passes=[InitializedMutableBufferPass(["cache"])],
        memory_planning_pass=MemoryPlanningPass(naive, True, share_mutable_buffers=True),
        to_out_var_pass=ToOutVarPass(ignore_to_out_var_failure=True),
        sym_shape_eval_pass={"forward": ConstraintBasedSymShapeEvalPass()},
        dynamic_memory_planning_mode=DynamicMemoryPlanningMode.UPPER_BOUND,
        emit_stacktrace=True,
        extract_delegate_segments=False,
        remove_view_copy=False,
        emit_mutable_buffer_names=True,
        do_quant_fusion_and_const_prop=True,
        run_reinplace_pass=True,
    )
    assert exir.to_edge(program).to_executorch(config).buffer == exir.to_edge(program).to_executorch().buffer


class OwnPlanning(MemoryPlanningPass):
    def run(self, graph_module, graph_signature):
        return super().run(graph_module, graph_signature)


@dataclasses.dataclass
class LaterConfig(ExecutorchBackendConfig):
    new_option: bool = False


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(sorted)), "memory_planning_algo=sorted"),
        (ExecutorchBackendConfig(memory_planning_pass=OwnPlanning()), "memory_planning_pass=OwnPlanning"),
        (ExecutorchBackendConfig(memory_planning_pass={"decode": None}), "names the method 'decode'"),
        (ExecutorchBackendConfig(sym_shape_eval_pass=HintBasedSymShapeEvalPass()), "sym_shape_eval_pass=HintBased"),
        (ExecutorchBackendConfig(to_out_var_pass=TanhToSigmoid()), "to_out_var_pass=TanhToSigmoid"),
        (ExecutorchBackendConfig(dynamic_memory_planning_mode=DynamicMemoryPlanningMode.SYMBOLIC), "SYMBOLIC"),
        (ExecutorchBackendConfig(external_mutable_weights=True), "external_mutable_weights"),
        (ExecutorchBackendConfig(external_constants=lambda node: node.name), "external_constants"),
        (ExecutorchBackendConfig(segment_alignment=100), "segment_alignment must be a power of two"),
        (ExecutorchBackendConfig(passes=TanhToSigmoid()), "as a list"),
        (LaterConfig(new_option=True), "new_option"),
        (exir.EdgeCompileConfig(), "Expected an ExecutorchBackendConfig"),
    ],
)
def test_other_options_are_refused_by_name(program, config, named):
    with pytest.raises(ptec.PtecError, match=named):
        exir.to_edge(program).to_executorch(config)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"generate_etrecord": True}, "generate_etrecord"),
        ({"programs": nn.ReLU()}, "is a ReLU"),
        ({"programs": {}}, "no method"),
        ({"partitioner": [XnnpackPartitioner]}, "instance of a Partitioner"),
        ({"partitioner": {"decode": []}}, "names the method 'decode'"),
        ({"constant_methods": {"forward": 1}}, "both a method and a constant method"),
        ({"constant_methods": exir.EdgeCompileConfig()}, "constant_methods must be a dictionary"),
    ],
)
def test_wrong_arguments_are_named(program, arguments, named):
    with pytest.raises(ptec.PtecError, match=named):
        exir.to_edge_transform_and_lower(**{"programs": program} | arguments).to_executorch()


def test_a_program_for_training_is_refused():
    from torch.export.experimental import _export_forward_backward

    joint = _export_forward_backward(torch.export.export(nn.Sequential(nn.Linear(4, 1), nn.Flatten(0)), (X[:1],)))
    with pytest.raises(ptec.PtecError, match="training"):
        exir.to_edge(joint)
