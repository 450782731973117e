"""Getting an ExportedProgram: from a module, or from a `.pt2` file."""

import io
import logging
import os
import re
import sys
import traceback
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, suppress
from pathlib import Path, PurePath
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.proxy import TracerBase
from torch.utils import _pytree as pytree

from ptec import files
from ptec.errors import BadFileError, ExportError, PtecWarning, ShapeError
from ptec.frontend import small_sizes
from ptec.frontend.assignments import Assignments, plain_attributes
from ptec.frontend.bodies import local_assumptions, note_local_assumptions
from ptec.frontend.checks import label_floors
from ptec.frontend.constraints import proving_constraints
from ptec.frontend.exclusive import exclusive
from ptec.frontend.origins import is_users
from ptec.frontend.recurrent_patch import PACKED_ADVICE, whole_recurrent_layers
from ptec.frontend.strides import free_strides

_TRAINING = "The model is in training mode, so dropout and batch normalization act as in training. Call .eval() first."
_MODE_SENSITIVE = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._NormBase)


def _warn_if_training(model: torch.nn.Module) -> None:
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


def _users_line(frames: traceback.StackSummary) -> str:
    """The innermost line of the model, or else of the layer of PyTorch's that it called."""
    inside = frames[next((i for i, f in enumerate(frames) if f.name == "forward"), len(frames)) :]
    layers = [f for f in inside if is_users(f.filename)] or [f for f in inside if "nn" in PurePath(f.filename).parts]
    return f"{PurePath(layers[-1].filename).name}:{layers[-1].lineno} ({layers[-1].line})" if layers else ""


@contextmanager
def _watching_sizes(lines: dict[str, str]) -> Iterator[None]:
    """Notes the line of the model at which each size is fixed or limited, since PyTorch's error does not."""
    original = ShapeEnv._log_guard

    def log_guard(env: ShapeEnv, prefix: str, guard: Any, *args: Any, **kwargs: Any) -> None:
        # The frame is kept in no local: the cycle would keep tensors alive, and export would lose track of them.
        stack = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe()), lookup_lines=False)
        stack.reverse()
        sources = {s: env.var_to_sources[s][0].name for s in guard.free_symbols if env.var_to_sources.get(s)}
        names = {s: type(s)(env.source_name_to_debug_name.get(name, name)) for s, name in sources.items()}
        is_routine = getattr(guard, "rel_op", "") == "!=" and guard.rhs in (0, 1) and "Mod" not in str(guard)
        if names and not is_routine and "suppressed" not in prefix and (line := _users_line(stack)):
            named = guard.xreplace(names)
            text = f"{named.lhs} {named.rel_op} {named.rhs}" if hasattr(named, "rel_op") else str(named)
            lines.setdefault(text, line)
        original(env, prefix, guard, *args, **kwargs)

    with mock.patch.object(ShapeEnv, "_log_guard", log_guard):
        yield


def _whole_stacks() -> AbstractContextManager[Any]:
    """Export records only the frames of functions named `forward`, which hides the line in any helper."""
    original = TracerBase._filter_traceback_frames

    def keep_all(tracer: TracerBase, frames: traceback.StackSummary) -> traceback.StackSummary:
        tracer._record_forward_stack_traces_only = False
        return original(tracer, frames)

    return mock.patch.object(TracerBase, "_filter_traceback_frames", keep_all)


def _is_about_dims(error: Exception) -> bool:
    return any(words in str(error) for words in ("Constraints violated", "dynamic_shapes", "user-specified dim hint"))


def _explained(error: Exception, size_lines: dict[str, str]) -> ExportError | ShapeError:
    summary = str(error).split("\n\n")[0].replace(' For more information, run with TORCH_LOGS="+dynamic".', "").strip()
    if _is_about_dims(error) and re.search(r"constant \([01]\)|0/1 specialized", summary):
        return ShapeError(f"PyTorch takes sizes 0 and 1 for fixed. Give the example a size of at least 2.\n{summary}")
    if _is_about_dims(error) and size_lines:
        equalities = {guard: line for guard, line in size_lines.items() if "==" in guard} or size_lines
        causes = [f"  {line} needs {guard}" for guard, line in list(equalities.items())[:8]]
        return ShapeError("\n".join(["A size that was declared dynamic cannot stay so:", *causes, summary]))
    line = _users_line(traceback.extract_tb(error.__traceback__))
    in_scope = (x for frame, _ in traceback.walk_tb(error.__traceback__) for x in frame.f_locals.values())
    if any(type(x) is torch.nn.utils.rnn.PackedSequence for x in in_scope):
        return ExportError(f"At {line}: {PACKED_ADVICE}.")
    advice = ""
    if isinstance(error, GuardOnDataDependentSymNode):
        advice = "\nPython code depends on a tensor's values. Use torch.cond, or state the fact with torch._check."
    place = f" at {line}" if line else ""
    return ExportError(f"PyTorch cannot export the model{place}: {type(error).__name__}: {summary}{advice}")


@contextmanager
def quiet() -> Iterator[None]:
    """PyTorch prints whole graphs and tracebacks on the way to errors that we report ourselves."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attributes? ")  # `Assignments` tells which of them matter.
            yield
    finally:
        logging.disable(level)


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
        with _watching_sizes(size_lines):
            return run(False)
    except Exception as error:  # The model's own code runs here, and may raise anything.
        with suppress(Exception):
            return run(True)
        raise _explained(error, size_lines) from error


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
    _warn_if_training(model)
    args, kwargs = _distinct((tuple(args), kwargs and dict(kwargs)))
    assignments, sizes = Assignments(model), small_sizes.SmallSizes()

    def run(strict: bool) -> ExportedProgram:
        with sizes.watching(), local_assumptions(strict), assignments.following(strict):
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict)

    with whole_recurrent_layers(), proving_constraints(), free_strides(), _whole_stacks(), quiet(), _unchanged(model):
        program = _in_either_mode(run)
    assignments.report(program)
    note_local_assumptions(program.graph_module)
    label_floors(program.graph_module)
    with quiet(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        findings = sizes.findings(model, program, args, kwargs)
    small_sizes.report(program, findings)
    return program


@exclusive()
def load_exported(path: str | os.PathLike[str]) -> ExportedProgram:
    """Reads what `torch.export.save` wrote. That may unpickle, so the file must be trusted."""
    path = Path(path)
    if not zipfile.is_zipfile(path):
        raise BadFileError(f"{path} is not a whole .pt2 file: it is {files.describe(path)}. Use torch.export.save.")
    try:
        with quiet(), warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            return torch.export.load(file)
    except Exception as error:  # The loader raises every kind of error on a damaged archive.
        raise BadFileError(
            f"{path} cannot be loaded as an exported program: it is {files.describe(path)}. Write it with "
            f"torch.export.save, in torch {torch.__version__} or older, and import its custom operators first."
        ) from error
