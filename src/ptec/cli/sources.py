"""Turning a SOURCE argument into a model."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from ptec import files
from ptec.api.model import FORMS, Model
from ptec.cli.options import SOURCE_HELP, python_source
from ptec.errors import BadFileError, PtecError
from ptec.frontend.origins import is_users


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


def _is_method(entry: Any) -> bool:
    match entry:
        case ExportedProgram() | [torch.nn.Module(), _, *_]:
            return True
        case os.PathLike() | str():
            return files.suffix(entry) == ".pt2"
    return False


def _from_python(path: Path, function: str) -> Model:
    built = _built(path, function)
    entries = built if isinstance(built, Mapping) else {"forward": built}
    if any(isinstance(entry, torch.nn.Module) for entry in entries.values()):
        raise PtecError(f"{path}:{function} gives a module without example inputs. Return {FORMS}.")
    methods = {name: entry for name, entry in entries.items() if _is_method(entry)}
    if not methods or not all(isinstance(name, str) for name in entries):
        kind = "None" if built is None else f"a {type(built).__name__} that is not a model"
        raise PtecError(f"{path}:{function} gives {kind}. Return {FORMS}.")
    return Model(methods, {name: entry for name, entry in entries.items() if name not in methods})


def load(
    source: str, max_length: int | None = None, trust: bool = False, *, like: Path | None = None, **choices: Any
) -> Model:
    """`choices` are those of `hf.load`. The file `like` gives those that it records, unless they are given here."""
    choices = {name: choice for name, choice in choices.items() if choice is not None}
    if source.startswith("hf:"):
        from ptec.hf import loading

        choices = (loading.recorded_choices(like) if like else {}) | choices
        return loading.load(source.removeprefix("hf:"), max_length=max_length, trust_remote_code=trust, **choices)
    if max_length is not None or trust:
        raise PtecError("--max-length and --trust-remote-code are for hf: sources. Bound other sizes with --bound.")
    if idle := [name for name, choice in choices.items() if choice != "auto"]:
        raise PtecError(f"--{idle[0].replace('_', '-')} is for hf: sources.")
    if script := python_source(source):
        return _from_python(*script)
    if (kind := files.describe(source)) != files.PT2:
        raise BadFileError(f"Cannot read {source} as a model: it is {kind}. Give {SOURCE_HELP}")
    return Model(source)
