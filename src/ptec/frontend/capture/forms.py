"""Bringing a model and its examples into the form that export takes, for as long as it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram
from torch.nn.utils.stateless import _reparametrize_module

from ptec.frontend.capture import records
from ptec.frontend.capture.narrowing import warn_if_narrowed
from ptec.frontend.capture.torchscript.modules import as_python

_EXAMPLES: WeakKeyDictionary[ExportedProgram, tuple[Any, Any]] = WeakKeyDictionary()  # Those that hold dataclasses.


def in_plain_form(
    export: Callable[[torch.nn.Module, Any, Any, Any], ExportedProgram],
    model: torch.nn.Module,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
) -> ExportedProgram:
    """Calls `export` with Python in place of TorchScript, and dictionaries in place of dataclasses."""
    examples = tuple(args), dict(kwargs or {})
    with_records = examples if records.holds_records(examples) else None
    with as_python(model) as plain, records.taking_dicts(plain, with_records):
        dynamic_shapes = records.dims_for_dicts(plain, *examples, dynamic_shapes)
        args, kwargs = records.as_dicts((examples[0], kwargs and examples[1]))
        program = export(plain, args, kwargs, dynamic_shapes)
        warn_if_narrowed(program, plain, dynamic_shapes)
    if with_records:
        _EXAMPLES[program] = with_records
    return program


@contextmanager
def as_exported(model: torch.nn.Module, program: ExportedProgram, tensors: dict[str, torch.Tensor]) -> Iterator[None]:
    """Within, the user's own model is called as `program` is, and holds `tensors`, which follow its assignments."""
    with records.taking_dicts(model, _EXAMPLES.get(program)), _reparametrize_module(model, tensors):
        yield
