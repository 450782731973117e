"""Attributes that a model assigns as it runs, as in `self.hidden = new`.

Export follows that only for buffers of the outermost module, one after another, and in strict mode not at all. Here
each assigned buffer is overwritten as the call ends, and the user is told of whatever else a file would forget.
"""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram, _trace
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from ptec.errors import ExportError
from ptec.frontend.capture.patches.ties import Buffers
from ptec.frontend.graphs import input_nodes
from ptec.frontend.origins import is_users

_DEEPEST = 3
_STANDARD = frozenset(vars(torch.nn.Module()))
_DROPPED = re.compile(r"we found certain side effects.*\._buffers")
_DATA: Any = torch.Tensor.data


def _is_derived(module: torch.nn.Module, name: str) -> bool:
    """Recurrent layers, `weight_norm` and pruning set these from the parameters at each call."""
    return name.startswith("_flat_weight") or any(f"{name}_{part}" in module._parameters for part in ("v", "orig"))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def _fits(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        return False
    return (old.dtype, old.ndim) == (new.dtype, new.ndim) and statically_known_true(sym_eq(old.shape, new.shape))


def _by_prefix(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {f"{path}.".lstrip("."): module for path, module in model.named_modules()}


def _is_holder(x: Any) -> bool:
    """An object of the model's own, such as a cache. Python's loggers and locks change too, but are no state."""
    is_pythons = type(x).__module__.partition(".")[0] in sys.stdlib_module_names and type(x) is not SimpleNamespace
    return hasattr(x, "__dict__") and not (is_pythons or callable(x) or isinstance(x, torch.Tensor))


def _leaves(value: Any, depth: int = _DEEPEST) -> list[Any]:
    leaves = pytree.tree_leaves(value)
    holders = filter(_is_holder, leaves) if depth else ()
    return leaves + [leaf for holder in holders for leaf in _leaves(vars(holder), depth - 1)]


def plain_attributes(model: torch.nn.Module) -> dict[str, list[Any]]:
    """What each attribute holds, in any containers or objects, if it is not a parameter, a buffer or a module."""
    return {
        path + name: _leaves(value)
        for path, module in _by_prefix(model).items()
        for name, value in vars(module).items()
        if name not in _STANDARD and not _is_derived(module, name)
    }


def _get_data(x: torch.Tensor) -> Any:
    """Export loses track of a tensor that is reached through `.data`."""
    return x.detach() if is_users(sys._getframe(1).f_code.co_filename) else _DATA.__get__(x)


def _set_data(x: torch.Tensor, new: torch.Tensor) -> None:
    if not is_users(sys._getframe(1).f_code.co_filename):
        _DATA.__set__(x, new)
    elif _fits(x, new):
        x.detach().copy_(new)
    else:
        raise ExportError("`.data` is assigned a tensor of another shape or type. Use a new variable.")


@contextmanager
def _refusing_dropped_buffers() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    if any(_DROPPED.search(str(warning.message)) for warning in caught):
        raise ExportError("Strict mode would drop the assignment of a buffer.")


class Assignments:
    """`holdings` notes all that a model holds, so that any change shows: to an array, or a new attribute."""

    def __init__(self, model: torch.nn.Module, holdings: Callable[[torch.nn.Module], Any]) -> None:
        self._model, self._holdings = model, holdings
        self._own: Any = None
        self.has_changes, self.moved_stream = False, ""
        self._modules = _by_prefix(model)
        self._buffers: dict[tuple[str, str], Any] = {}
        self._attributes: dict[str, list[Any]] = {}
        self._unsaved: dict[str, set[str]] = {}
        self._misfits: list[str] = []
        self.forgotten: list[str] = []
        self._tied = Buffers(model, self._forgettable())

    def _forgettable(self) -> dict[str, list[Any]]:
        parameters = {path + name: [x] for path, m in self._modules.items() for name, x in m._parameters.items()}
        return plain_attributes(self._model) | parameters

    def _before(self, *_: Any) -> None:
        self._buffers = {(path, name): x for path, m in self._modules.items() for name, x in m._buffers.items()}
        self._attributes = self._forgettable()
        self._own = self._holdings(self._model)
        self._unsaved = {path: set(module._non_persistent_buffers_set) for path, module in self._modules.items()}

    def _after(self, _module: Any, _args: Any, outputs: Any) -> Any:
        now, updates = self._forgettable(), []
        registers = {id(module._buffers) for module in self._modules.values()}
        self.has_changes = any(
            id(place.holder) not in registers or self._own.value_at(place) is None for place in self._own.changes()
        )
        self.moved_stream = type(stream).__name__ if (stream := self._own.moved_stream()) is not None else ""
        for name, old in self._attributes.items():
            if len(new := now.get(name, [])) != len(old) or not all(map(_is_same, old, new)):
                self.forgotten.append(name)
        slots = self._buffers.items()
        self._tied.note_assignments(
            {p + name for (p, name), old in slots if self._modules[p]._buffers.get(name) is not old}
        )
        for (path, name), old in slots:
            if (assigned := self._modules[path]._buffers.get(name)) is not old:
                self._modules[path].register_buffer(name, old, persistent=name not in self._unsaved[path])
                if assigned is not None and _fits(old, assigned):
                    updates.append((old, assigned.clone()))
                else:
                    self._misfits.append(path + name)
        if updates:  # An output, like a new value, may be a buffer that is about to be overwritten.
            outputs = pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, outputs)
        for old, assigned in updates:
            old.copy_(assigned)
        return outputs

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around one call of the model."""
        model = self._model
        with model.register_forward_pre_hook(self._before, prepend=True), model.register_forward_hook(self._after):
            yield

    @contextmanager
    def _following(self) -> Iterator[None]:
        with (
            mock.patch.object(_trace, "register_buffer_assignment_hook", lambda *_: None),
            mock.patch.object(FakeTensor, "data", property(_get_data, _set_data)),
            self.watching(),
        ):
            yield

    @contextmanager
    def following(self, strict: bool) -> Iterator[None]:
        """Around one export."""
        with self._tied.untied(), _refusing_dropped_buffers() if strict else self._following():
            yield

    @property
    def unkept(self) -> list[str]:
        return [*self._misfits, *self.forgotten]

    def settle(self, program: ExportedProgram) -> None:
        """A buffer that is replaced unread is most likely a cache, which a file does well enough without."""
        self._tied.settle(program)
        for name in (spec.target for spec, node in input_nodes(program) if node.users and spec.target in self._misfits):
            raise ExportError(
                f"The model replaces the buffer {name} by a tensor of another shape or type, which a file cannot do. "
                "Give the buffer its largest size and write into it, or make it an input and an output."
            )
