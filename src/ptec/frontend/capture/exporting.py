"""`ptec.export`: `torch.export.export` under our patches."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ptec.errors import ExportError
from ptec.frontend.capture import small_sizes
from ptec.frontend.capture.explaining import explained
from ptec.frontend.capture.forms import in_plain_form
from ptec.frontend.capture.patches import patched
from ptec.frontend.capture.patches.assignments import Assignments, plain_attributes
from ptec.frontend.capture.patches.bodies import local_assumptions, note_local_assumptions
from ptec.frontend.capture.patches.tracing import quiet, watching_sizes
from ptec.frontend.capture.training import warn_if_training
from ptec.frontend.capture.undoing import keeping_attributes
from ptec.frontend.checks import label_floors
from ptec.frontend.exclusive import exclusive


@contextmanager
def _unchanged(model: torch.nn.Module) -> Iterator[None]:
    """Tracing runs in-place operators on tensors that are plain attributes, for real."""
    tensors = [x for leaves in plain_attributes(model).values() for x in leaves if type(x) is torch.Tensor]
    saved = [(x, x._version, x.clone()) for x in tensors if not x.is_meta and not x.is_inference()]
    try:
        yield
    finally:
        for tensor, version, copy in saved:
            if tensor._version != version:
                tensor.detach().copy_(copy)


def _distinct(examples: Any) -> Any:
    """Export takes a tensor that is given twice for one input, and silently ignores the other."""
    tensors = [x for x in pytree.tree_leaves(examples) if isinstance(x, torch.Tensor)]
    if len(set(map(id, tensors))) == len(tensors):
        return examples
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, examples)


def _in_either_mode(run: Callable[[bool], ExportedProgram]) -> ExportedProgram:
    """Strict mode follows more code that depends on data or sizes, as `len(x)` does, but rejects more Python."""
    size_lines: dict[str, str] = {}
    try:
        with watching_sizes(size_lines):
            return run(False)
    except Exception as error:  # The model's own code runs here, and may raise anything.
        with suppress(Exception):
            return run(True)
        raise explained(error, size_lines) from error


@exclusive()
def export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Captures `model` as `torch.export.export` does, keeping the length and batch of recurrent layers dynamic."""
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(args, tuple | list):
        raise ExportError(f"The example arguments must be a tuple, such as (x,), not {type(args).__name__}.")
    warn_if_training(model)
    return in_plain_form(_export, model, args, kwargs, dynamic_shapes)


def _export(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    args, kwargs = _distinct((tuple(args), kwargs and dict(kwargs)))
    assignments, sizes = Assignments(model), small_sizes.SmallSizes()

    def run(strict: bool) -> ExportedProgram:
        with keeping_attributes(model), sizes.watching(), local_assumptions(strict), assignments.following(strict):
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict)

    with patched(), _unchanged(model):
        program = _in_either_mode(run)
    assignments.report(program)
    note_local_assumptions(program.graph_module)
    label_floors(program.graph_module)
    with quiet(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        findings = sizes.findings(model, program, args, kwargs)
    small_sizes.report(program, findings)
    return program
