"""Warning of a model that is in training mode."""

import warnings

import torch
from torch.export import ExportedProgram

from ptec.errors import PtecWarning
from ptec.frontend.exclusive import exclusive

_TRAINING = "The model is in training mode, so dropout and batch normalization act as in training. Call .eval() first."
_MODE_SENSITIVE = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._NormBase)


def warn_if_training(model: torch.nn.Module) -> None:
    training = [module for module in model.modules() if module.training]
    if any(isinstance(m, _MODE_SENSITIVE) or next(m.parameters(recurse=False), None) is not None for m in training):
        warnings.warn(_TRAINING, PtecWarning, stacklevel=3)


def _acts_as_in_training(node: torch.fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    given = dict(zip((a.name for a in schema.arguments), node.args, strict=False)) if schema else {}
    has_effect = given.get("p") or given.get("dropout") or given.get("running_mean") is not None
    return bool(has_effect) and True in (given.get("train"), given.get("training"))


@exclusive()
def warn_if_traced_in_training(program: ExportedProgram) -> None:
    if any(map(_acts_as_in_training, program.graph.nodes)):
        warnings.warn(_TRAINING, PtecWarning, stacklevel=4)
