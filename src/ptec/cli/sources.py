"""Turning a SOURCE argument into a model."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ptec import files, frontend
from ptec.checking.model import Model
from ptec.cli.options import SOURCE_HELP, python_source
from ptec.errors import BadFileError, PtecError
from ptec.frontend.origins import is_users

_RETURNS = "(module, args), (module, args, dynamic_shapes), an ExportedProgram, or a dictionary of these by method name"


@dataclass
class Loaded:
    model: Model
    hub: Any = None

    def saving_tokenizer(self, output: Path) -> AbstractContextManager[Path | None]:
        return self.hub.saving_tokenizer(output) if self.hub else nullcontext()


@contextmanager
def _users_code(path: Path) -> Iterator[None]:
    """A script may parse its arguments when imported, so it is shown none of ours."""
    try:
        with mock.patch.object(sys, "argv", [str(path)]):
            yield
    except (PtecError, BrokenPipeError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if Path(f.filename).is_relative_to(path.resolve().parent) and is_users(f.filename)]
        own = [frame for frame in own if "site-packages" not in frame.filename]
        place = f"{Path(own[-1].filename).name}:{own[-1].lineno} ({own[-1].line})" if own else path
        summary = " ".join(str(error).strip().split("\n\n")[0].split())
        raise PtecError(f"{place} raised {type(error).__name__}: {summary}") from error


def _import(path: Path) -> ModuleType:
    if not path.is_file():
        raise BadFileError(f"Cannot read {path}: it is {files.describe(path)}.")
    name = f"_source_{path.stem}" if path.stem in sys.modules or "." in path.stem else path.stem
    loader = SourceFileLoader(name, str(path.resolve()))  # Python finds none for `MODEL.PY`.
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # As Python does for a script.
    with _users_code(path):
        spec.loader.exec_module(module)
    return module


def _built(path: Path, name: str) -> Any:
    module = _import(path)
    if not hasattr(module, name):
        own = [n for n, x in vars(module).items() if inspect.isfunction(x) and x.__module__ == module.__name__]
        problem = f"{path} has no {name!r}." if name else f"Name a function, as in {path}:{own[0] if own else 'build'}."
        raise PtecError(f"{problem} Its functions are: {', '.join(own) or 'none'}.")
    found = getattr(module, name)
    if not callable(found) or isinstance(found, ExportedProgram | torch.nn.Module):
        return found
    with _users_code(path):
        return found()


def _holds_tensors(tree: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(tree))


def _exported(module: torch.nn.Module, args: Any, *rest: Any) -> ExportedProgram:
    """`rest` is (), (dynamic_shapes,), (kwargs,) or (kwargs, dynamic_shapes)."""
    if len(rest) < 2:
        rest = (*rest, None) if _holds_tensors(rest) else (None, rest[0] if rest else None)
    kwargs, dynamic_shapes = rest
    if isinstance(args, Mapping) and not kwargs:
        args, kwargs = (), dict(args)
    args = (args,) if isinstance(args, torch.Tensor) else args
    return frontend.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)


def _add(model: Model, name: str, entry: Any) -> bool:
    """Whether `entry` is a method."""
    match entry:
        case ExportedProgram():
            model.programs[name] = entry
        case os.PathLike() | str() if files.suffix(entry) == ".pt2":
            model.programs[name] = frontend.load_exported(entry)
        case [torch.nn.Module() as module, args, *rest] if len(rest) <= 2:
            model.programs[name], model.modules[name] = _exported(module, args, *rest), module
        case _:
            return False
    return True


def _from_python(path: Path, function: str) -> Model:
    built, model = _built(path, function), Model({})
    for name, entry in (built if isinstance(built, Mapping) else {"forward": built}).items():
        if isinstance(name, str) and _add(model, name, entry):
            continue
        if isinstance(entry, torch.nn.Module):
            raise PtecError(f"{path}:{function} gives a module without example inputs. Return {_RETURNS}.")
        model.constants[name] = entry
    if not model.programs or not all(isinstance(name, str) for name in model.constants):
        kind = "None" if built is None else f"a {type(built).__name__} that is not a model"
        raise PtecError(f"{path}:{function} gives {kind}. Return {_RETURNS}.")
    return model


def load(source: str, quantize: str | None = None, max_length: int | None = None, trust: bool = False) -> Loaded:
    if source.startswith("hf:"):
        from ptec import hf

        hub = hf.load(source.removeprefix("hf:"), max_length=max_length, quantize=quantize, trust_remote_code=trust)
        model = Model(hub.methods, {}, hub.constant_methods, quantize, hub.tolerance, hub.trials)
        return Loaded(model, hub)
    if max_length is not None or trust:
        raise PtecError("--max-length and --trust-remote-code are for hf: sources. Bound other sizes with --bound.")
    if script := python_source(source):
        return Loaded(replace(_from_python(*script), quantize=quantize))
    if (kind := files.describe(source)) != files.PT2:
        raise BadFileError(f"Cannot read {source} as a model: it is {kind}. Give {SOURCE_HELP}")
    return Loaded(Model({"forward": frontend.load_exported(source)}, quantize=quantize))
