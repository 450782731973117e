"""`ptec.export`: `torch.export.export` under our patches."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ptec.errors import ExportError
from ptec.frontend.capture.capturing import Capturing
from ptec.frontend.capture.forms import in_plain_form
from ptec.frontend.capture.training import warn_if_training
from ptec.frontend.exclusive import exclusive


def _distinct(examples: Any) -> Any:
    """Export takes a tensor that is given twice for one input, and silently ignores the other."""
    tensors = [x for x in pytree.tree_leaves(examples) if isinstance(x, torch.Tensor)]
    if len(set(map(id, tensors))) == len(tensors):
        return examples
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, examples)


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
    return Capturing(model, args, kwargs, dynamic_shapes).program()
