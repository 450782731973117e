"""Attributes that a model assigns as it runs, as in `self.hidden = new`.

Export follows that only for buffers of the outermost module, one after another, and in strict mode not at all. Here
each assigned buffer is overwritten as the call ends, and the user is told of whatever else a file would forget.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram, _trace
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from ptec.errors import ExportError, PtecWarning

_STANDARD = frozenset(vars(torch.nn.Module()))
_DROPPED = re.compile(r"we found certain side effects.*?(\S*_buffers)")
_MOST_NAMED = 5


def _is_derived(module: torch.nn.Module, name: str) -> bool:
    """Recurrent layers, `weight_norm` and pruning set these from the parameters at each call."""
    return name.startswith("_flat_weight") or any(f"{name}_{part}" in module._parameters for part in ("v", "orig"))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def _fits(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        return False
    return (old.dtype, old.ndim) == (new.dtype, new.ndim) and statically_known_true(sym_eq(old.shape, new.shape))


class Assignments:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._modules = {f"{path}.".lstrip("."): module for path, module in model.named_modules()}
        self._buffers: dict[tuple[str, str], Any] = {}
        self._attributes: dict[str, list[Any]] = {}
        self._misfits: list[str] = []
        self._forgotten: list[str] = []

    def _plain_attributes(self) -> dict[str, list[Any]]:
        return {
            path + name: pytree.tree_leaves(value)
            for path, module in self._modules.items()
            for name, value in vars(module).items()
            if name not in _STANDARD and not _is_derived(module, name)
        }

    def _before(self, *_: Any) -> None:
        self._buffers = {(path, name): x for path, m in self._modules.items() for name, x in m._buffers.items()}
        self._attributes = self._plain_attributes()

    def _after(self, _module: Any, _args: Any, outputs: Any) -> Any:
        now, updates = self._plain_attributes(), []
        for name, old in self._attributes.items():
            if len(new := now.get(name, [])) != len(old) or not all(map(_is_same, old, new)):
                self._forgotten.append(name)
        for (path, name), old in self._buffers.items():
            buffers = self._modules[path]._buffers
            if (assigned := buffers.get(name)) is not old:
                buffers[name] = old
                if _fits(old, assigned):
                    updates.append((old, assigned.clone()))
                else:
                    self._misfits.append(path + name)
        if updates:  # An output, like a new value, may be a buffer that is about to be overwritten.
            outputs = pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, outputs)
        for old, assigned in updates:
            old.copy_(assigned)
        return outputs

    @contextmanager
    def _following(self) -> Iterator[None]:
        with (
            mock.patch.object(_trace, "register_buffer_assignment_hook", lambda *_: None),
            self._model.register_forward_pre_hook(self._before, prepend=True),
            self._model.register_forward_hook(self._after),
        ):
            yield

    def export(self, export: Callable[..., ExportedProgram], strict: bool) -> ExportedProgram:
        if not strict:
            with self._following():
                return export(strict=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            program = export(strict=True)
        if any(_DROPPED.search(str(warning.message)) for warning in caught):
            raise ExportError("Strict mode would drop the assignment of a buffer.")
        return program

    def report(self, program: ExportedProgram) -> None:
        """A buffer that is replaced unread is most likely a cache, which a file does well enough without."""
        nodes = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
        for name in (spec.target for spec, node in nodes if node.users and spec.target in self._misfits):
            raise ExportError(
                f"The model replaces the buffer {name} by a tensor of another shape or type, which a file cannot do. "
                "Give the buffer its largest size and write into it, or make it an input and an output."
            )
        if names := [*self._misfits, *self._forgotten]:
            listed = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
            warnings.warn(
                f"The model assigns {listed}, but each call of the file starts from the present value. "
                "If that is state, keep it in a buffer of a fixed shape, with register_buffer.",
                PtecWarning,
                stacklevel=3,
            )
