"""All that release 0.1.0 offered. Entries may be added to the product, and none of these may change."""

import importlib
import inspect
import json
import re
from operator import attrgetter

import pytest
import torch
import typer

import ptec as package
from ptec.cli.commands import application
from tests.cli.support import ptec  # noqa: F401

SIGNATURES = {
    "compile": "source, args=None, kwargs=None, *, dynamic_shapes=None, backend='xnnpack', quantize=None, bounds=None, "
    "constant_methods=None, guards=True, runtime='1.4', operators=None, alignment=16, unplanned=(), memory_budget=None",
    "export": "model, args, kwargs=None, *, dynamic_shapes=None",
    "load": "path",
    "Program.save": "self, path, *, weights=None",
    "Program.to_bytes": "self",
    "memory.pack": "buffers, *, capacity=None, alignment=1",
    "exir.to_edge": "programs, constant_methods=None, compile_config=None, generate_etrecord=False",
    "exir.to_edge_transform_and_lower": "programs, transform_passes=None, partitioner=None, constant_methods=None, "
    "compile_config=None, generate_etrecord=False",
    "exir.EdgeCompileConfig": "_check_ir_validity=True, _skip_dim_order=False, "
    "_core_aten_ops_exception_list=<factory>, preserve_ops=<factory>",
    "exir.ExecutorchBackendConfig": "passes=<factory>, memory_planning_pass=<factory>, propagate_device_config=None, "
    "to_out_var_pass=None, dynamic_memory_planning_mode=None, emit_stacktrace=False, extract_delegate_segments=True, "
    "segment_alignment=128, constant_tensor_alignment=None, delegate_alignment=None, sym_shape_eval_pass=None, "
    "remove_view_copy=True, external_constants=False, external_mutable_weights=False, emit_mutable_buffer_names=False, "
    "do_quant_fusion_and_const_prop=False, run_reinplace_pass=False, enable_non_cpu_memory_planning=True, "
    "reinplace_extra_ops=None",
    "exir.EdgeProgramManager": "edge_programs, constant_methods=None, compile_config=None",
    "exir.EdgeProgramManager.exported_program": "self, method_name='forward'",
    "exir.EdgeProgramManager.to_backend": "self, partitioner",
    "exir.EdgeProgramManager.to_executorch": "self, config=None",
    "exir.EdgeProgramManager.transform": "self, passes, compile_config=None",
    "exir.ExecutorchProgramManager.dump_executorch_program": "self, verbose=False, out=None",
    "exir.ExecutorchProgramManager.exported_program": "self, method_name='forward'",
    "exir.ExecutorchProgramManager.save": "self, path",
    "exir.ExecutorchProgramManager.write_tensor_data_to_file": "self, outdir",
    "exir.ExecutorchProgramManager.write_to_file": "self, open_file",
    "exir.passes.MemoryPlanningPass": "memory_planning_algo=None, allow_lifetime_and_storage_overlap=False, "
    "alloc_graph_input=True, alloc_graph_output=True, alloc_mutable_buffers=True, share_mutable_buffers=False, "
    "alignment=16",
    "exir.memory_planning.greedy": "*args, **kwargs",
    "exir.memory_planning.naive": "*args, **kwargs",
    "exir.memory_planning.MemoryPlanningAlgorithmSuite": "algo_list=None",
}
NAMES = [
    "PtecError", "Program.operators", "exir.ExportedProgram", "exir.ExportGraphSignature",
    "exir.EdgeProgramManager.methods", "exir.EdgeProgramManager.config_methods",
    "exir.ExecutorchProgramManager.methods", "exir.ExecutorchProgramManager.config_methods",
    "exir.ExecutorchProgramManager.buffer", "exir.ExecutorchProgramManager.executorch_program",
]  # fmt: skip
# Where stock has its own, these modules of ptec.exir give ours.
EXIR_MODULES = {
    "capture": "EdgeCompileConfig",
    "capture._config": "ExecutorchBackendConfig",
    "program": "to_edge",
    "program._program": "EdgeProgramManager",
    "passes.memory_planning_pass": "MemoryPlanningPass",
}
# Each command's arguments in order, and its flags with their defaults.
COMMANDS = {
    "compile": (["source"], {
        "--output": None, "-o": None, "--backend": "xnnpack", "--bound": None, "--quantize": None, "--max-length": None,
        "--trust-remote-code": False, "--weights": None, "--report": None, "--no-guards": False, "--runtime": "1.4",
        "--operators": None, "--write-operators": None, "--alignment": 16, "--unplanned": None, "--memory-budget": None,
    }),
    "run": (["file"], {
        "--input": None, "-i": None, "--output": None, "-o": None, "--method": None, "--weights": None, "--seed": None,
        "--profile": False, "--source": None, "--prompt": None, "--chat": False, "--max-new-tokens": None,
        "--temperature": 0.0, "--tokenizer": None,
    }),
    "check": (["file", "source"], {
        "--tolerance": None, "--bound": None, "--quantize": None, "--max-length": None, "--trust-remote-code": False,
        "--weights": None,
    }),
    "inspect": (["file"], {"--json": False, "--html": None}),
    "verify": (["file"], {"--runtime": "1.4", "--operators": None}),
}  # fmt: skip
CHOICES = {"--backend": {"xnnpack", "portable"}, "--quantize": {"int8", "8da4w"}}
JSON_KEYS = {
    "": "size contents external_weights methods kernels backends",
    "contents": "constants initial_state delegate_weights delegate_graphs structure_and_padding",
    "methods": "name inputs outputs instructions kernel_calls delegate_calls arenas fallbacks",
    "methods inputs": "type text dtype sizes dynamic dim_order label",
    "methods outputs": "type text dtype sizes dynamic dim_order label",
    "methods arenas": "id size lower_bound peak_instruction",
    "kernels": "name calls library since",
    "backends": "name delegates",
}


def parameters(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(bare))[1:-1].split(", ")


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_has_only_gained_optional_parameters_at_its_end(name):
    released, present = SIGNATURES[name].split(", "), parameters(attrgetter(name)(package))
    assert present[: len(released)] == released
    assert all("=" in added or added == "*" for added in present[len(released) :])


def test_names():
    assert all(attrgetter(*NAMES)(package))
    assert {"Program", "PtecError", "compile", "export", "load"} <= set(package.__all__)


@pytest.mark.parametrize(("module", "name"), EXIR_MODULES.items())
def test_modules_of_exir(module, name):
    assert getattr(importlib.import_module(f"ptec.exir.{module}"), name).__module__.startswith("ptec.exir")


@pytest.mark.parametrize("name", COMMANDS)
def test_commands(name, ptec):  # noqa: F811
    arguments, flags = COMMANDS[name]
    present = {
        spelling: p for p in typer.main.get_command(application([])).commands[name].params for spelling in p.opts
    }
    assert [spelling for spelling in present if not spelling.startswith("-")] == arguments
    assert {flag: present[flag].default for flag in flags} == flags
    assert {spelling for spelling, p in present.items() if p.required} <= {*arguments, "--output", "-o"}
    for flag in CHOICES.keys() & flags.keys():
        [line] = re.findall(rf"^ +{flag} .*", ptec(name, "--help").out, re.MULTILINE)
        assert CHOICES[flag] <= set(re.findall(r"\w+", line))


def test_json_keys_and_the_version(ptec):  # noqa: F811
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.AdaptiveMaxPool1d(3, return_indices=True)).eval()
    package.compile(model, (torch.ones(2, 4),)).save("m.pte")
    description = json.loads(ptec("inspect", "m.pte", "--json").out)
    for path, keys in JSON_KEYS.items():
        found = description
        for key in path.split():
            found = found[key][0] if isinstance(found[key], list) else found[key]
        assert set(keys.split()) <= found.keys(), path
    assert ptec("--version").out.startswith("ptec ")
