"""What is compiled, and what a file is compared with."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ptec import frontend
from ptec.api.program import Companion
from ptec.errors import PtecError
from ptec.recipes import Recipe

FORMS = "(module, args), (module, args, dynamic_shapes), an ExportedProgram, or a dictionary of these by method name"


class Trial(NamedTuple):
    """A call, and what the original model gives for it."""

    method: str
    inputs: Sequence[Any]
    outputs: list[Any]


Sample = Sequence[Trial]  # Calls that are made in order, from the initial state. Their outputs may be left empty.


class Samples(NamedTuple):
    """Each part is made only when it is needed."""

    fitting: Callable[[], list[Sample]]
    held_out: Callable[[], list[Sample]]


class Model:
    """Exported methods, and methods that only return a constant.

    Args:
        methods: A dictionary by method name, or `forward` alone. Each is an ExportedProgram, the path of a `.pt2`, or
            `(module, args)`, which `kwargs`, `dynamic_shapes` or both may follow.
        constants: Numbers, strings or tensors, by the name of the method that returns them.
    """

    def __init__(self, methods: Any, constants: Mapping[str, Any] | None = None) -> None:
        self.methods: dict[str, ExportedProgram] = {}
        self.constants = dict(constants or {})
        # What the methods were exported from, where that is known. It is the better reference: export can be wrong.
        self._modules: dict[str, torch.nn.Module] = {}
        # For a model that knows its valid inputs: calls to make in order, with results under the given recipe.
        self._trials: Callable[[Recipe | None], Iterable[Trial]] | None = None
        # Constants that a file from an earlier release lacks or has in another form. Compared only if it has them all.
        self._recent: set[str] = set()
        # For a model with a processor: the calls, as (method, inputs), that a text, image or clip in a file leads to.
        self._calls_for: Callable[[Path], Iterable[tuple[str, Sequence[Any]]]] | None = None
        # What the last axis of the first output scores, in the method that is called last, if the model says.
        self._scores: Literal["tokens", "labels"] | None = None
        # For a language model: the samples in a text, or else in text that it writes itself.
        self._samples_in: Callable[[str | None], Samples] | None = None
        # For a model that rounds by design: the tolerance that its file needs, and why.
        self._rounding: tuple[float, str] | None = None
        self._companion: Companion | None = None
        for name, method in (methods if isinstance(methods, Mapping) else {"forward": methods}).items():
            self._add(name, method)

    def _add(self, name: object, method: object) -> None:
        match name, method:
            case str(), ExportedProgram():
                self.methods[name] = method
            case str(), os.PathLike() | str():
                self.methods[name] = frontend.load_exported(method)
            case str(), [torch.nn.Module() as module, args, *rest] if len(rest) <= 2:
                self.methods[name] = _exported(module, args, *rest)
                self._modules[name] = module
            case _:
                raise PtecError(f"Cannot compile a {type(method).__name__} as {name!r}. Give a .pt2 file, {FORMS}.")


def _exported(module: torch.nn.Module, args: Any, *rest: Any) -> ExportedProgram:
    """`rest` is (), (dynamic_shapes,), (kwargs,) or (kwargs, dynamic_shapes)."""
    kwargs = dynamic_shapes = None
    if len(rest) == 2:
        kwargs, dynamic_shapes = rest
    elif any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(rest)):
        [kwargs] = rest
    elif rest:
        [dynamic_shapes] = rest
    if isinstance(args, Mapping) and not kwargs:
        args, kwargs = (), dict(args)
    if isinstance(args, torch.Tensor):
        args = (args,)
    return frontend.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
