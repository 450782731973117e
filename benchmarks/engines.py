"""Building a model's file for each engine, and loading it to be called."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

import ptec
from benchmarks.measure import cpu_seconds
from benchmarks.models import CASES, Case

Runner = Callable[[tuple[torch.Tensor, ...]], Any]

# "stock-eager" is stock on a model with transformers' eager attention, which lowers better than its default.
LABELS = {
    "ptec": "ptec",
    "stock": "stock",
    "stock-eager": "stock, eager attention",
    "onnx": "ONNX Runtime",
    "eager": "PyTorch eager",
}


def is_recurrent(case: Case) -> bool:
    return any(isinstance(module, torch.nn.RNNBase) for module in case.model.modules())


def lower_by_stock(exported: ExportedProgram, path: Path) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    with path.open("wb") as file:
        to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch().write_to_file(file)


def _lower_by_ptec(exported: ExportedProgram, path: Path) -> None:
    ptec.compile(exported).save(path)


def _export_onnx(case: Case, path: Path) -> None:
    if not is_recurrent(case):
        exported = ptec.export(case.model, case.example, dynamic_shapes=case.dynamic_shapes)
        torch.onnx.export(exported, f=path, external_data=False, verbose=False)
        return
    # Only the older exporter keeps a recurrent layer as ONNX's own operator, with a dynamic length.
    axes = {"x": {axis: dim.__name__ for axis, dim in case.dynamic_shapes[0].items()}}
    torch.onnx.export(case.model, case.example, path, input_names=["x"], dynamic_axes=axes, dynamo=False)


def build(name: str, engine: str, path: Path) -> dict[str, float]:
    """The file's size, and for a .pte the CPU time from an ExportedProgram to the file, in a warm process."""
    torch.set_num_threads(1)
    case = CASES[name](**({"attn_implementation": "eager"} if engine == "stock-eager" else {}))
    if engine == "onnx":
        _export_onnx(case, path)
        return {"file": path.stat().st_size / 1e6}
    lower = _lower_by_ptec if engine == "ptec" else lower_by_stock
    lower(ptec.export(torch.nn.Linear(4, 4).eval(), (torch.ones(2, 4),)), path)
    if engine != "ptec" and is_recurrent(case):  # Stock can only unroll it, for one shape.
        exported = torch.export.export(case.model, case.example)
    else:
        exported = ptec.export(case.model, case.example, dynamic_shapes=case.dynamic_shapes)
    start = cpu_seconds()
    lower(exported, path)
    return {"lower": cpu_seconds() - start, "file": path.stat().st_size / 1e6}


def use_threads(count: int) -> None:
    """Before any file is loaded, since a delegate keeps the pool that it finds."""
    from executorch.extension.pybindings import portable_lib

    torch.set_num_threads(count)
    portable_lib._unsafe_reset_threadpool(count)


def load_pte(path: Path) -> Runner:
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    return lambda inputs, _kept=program: method.execute(inputs)  # type: ignore[misc]


def load(engine: str, path: Path, case: Case | None = None) -> Runner:
    """Only eager needs the case."""
    if engine == "eager":
        assert case
        return lambda inputs: case.model(*inputs)
    if engine != "onnx":
        return load_pte(path)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [entry.name for entry in session.get_inputs()]
    return lambda inputs: session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
