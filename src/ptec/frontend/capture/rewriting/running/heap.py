"""Python's mutable objects, as places whose values can be noted, compared and put back."""

import io
import operator
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from threading import Thread
from types import BuiltinMethodType, CellType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ptec.frontend.capture.rewriting.python.source import is_authors
from ptec.frontend.symbolic import SYMBOLIC

_ATOMS = frozenset((type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size, range, *SYMBOLIC))
_HOOKS = frozenset(vars(torch.nn.Module())) - {"_modules", "_parameters", "_buffers", "training"}
_CONTAINERS = (CellType, list, dict, deque, set, bytearray)
_LARGEST_ARRAY = 1 << 16
_OWN_FOLDER = os.path.dirname(__file__)


class Followed:
    """An object of ours that the model holds in place of one of Python's."""


class Special(Enum):
    WHOLE = auto()  # The one key of a cell, a list or a set.
    ABSENT = auto()  # The value of a key that is not there.


class Place:
    def __init__(self, holder: Any, key: Any = Special.WHOLE) -> None:
        self.holder, self.key = holder, key

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.holder is other.holder and self.key == other.key

    def get(self) -> Any:
        return contents(self.holder).get(self.key, Special.ABSENT)

    def put(self, value: Any) -> None:
        holder, is_absent = self.holder, value is Special.ABSENT
        if isinstance(holder, dict):
            holder.pop(self.key, None) if is_absent else holder.__setitem__(self.key, value)
        elif self.key is not Special.WHOLE or isinstance(holder, CellType):
            name = "cell_contents" if isinstance(holder, CellType) else self.key
            with suppress(AttributeError, ValueError):
                delattr(holder, name) if is_absent else setattr(holder, name, value)
        else:
            _refill(holder, value)


def _refill(holder: Any, value: Any) -> None:
    if hasattr(holder, "refill"):
        holder.refill(value)
    elif isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(value, holder.dtype).reshape(holder.shape)
    else:
        holder.clear()
        holder.update(value) if isinstance(holder, set) else holder.extend(value)


def contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, CellType):
        try:
            return {Special.WHOLE: holder.cell_contents}
        except ValueError:
            return {}
    if isinstance(holder, list | deque):
        return {Special.WHOLE: tuple(getattr(holder, "parts", holder))}
    if isinstance(holder, set):
        return {Special.WHOLE: frozenset(holder)}
    if isinstance(holder, np.ndarray | bytearray):
        return {Special.WHOLE: holder.tobytes() if isinstance(holder, np.ndarray) else bytes(holder)}
    if isinstance(holder, type):
        return dict(vars(holder))
    return {name: getattr(holder, name) for name in holder.__slots__ if hasattr(holder, name)}


def is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(is_same, old, new))
    if type(old) is float:
        return repr(old) == repr(new)
    return type(old) in (int, str, bytes, frozenset) and old == new


def is_record(value: Any) -> bool:
    """An object that holds a model's data. Loggers, locks and PyTorch's own machinery change too, but are none."""
    kind = type(value)
    if kind is SimpleNamespace or isinstance(value, torch.nn.Module | torch.distributions.Distribution | Followed):
        return True
    package = kind.__module__.partition(".")[0]
    is_foreign = package in ("torch", "sympy", "numpy", "ptec") or package in sys.stdlib_module_names
    return not is_foreign and not isinstance(value, type | Enum | torch.Tensor | ModuleType | tuple | Thread)


def holders_of(value: Any) -> list[Any]:
    """Those that make up one object."""
    if isinstance(value, np.ndarray):
        return [value] if value.size <= _LARGEST_ARRAY and value.flags.writeable and value.dtype != object else []
    found = [value] if isinstance(value, _CONTAINERS) else []
    if isinstance(value, list) or not is_record(value):
        return found
    if hasattr(value, "__dict__"):
        return [*found, vars(value)]
    return [value] if hasattr(value, "__slots__") else found


def _position(stream: Any) -> Any:
    """Changes when a file is written or an iterator advances, neither of which can be put back."""
    if isinstance(stream, GeneratorType):
        frame = stream.gi_frame
        return frame and (frame.f_lasti, [(name, id(value)) for name, value in frame.f_locals.items()])
    try:
        return stream.tell() if isinstance(stream, io.IOBase) else (operator.length_hint(stream), repr(stream))
    except (OSError, ValueError):
        return None


def _is_derived(key: Any) -> bool:
    """Recurrent layers renew these from their parameters, and Python keeps its own books under the others."""
    return isinstance(key, str) and key.startswith(("_flat_weight", "__"))


class Heap:
    """All that can be reached from `roots`, as it is now, apart from what `beside` has."""

    def __init__(self, roots: Iterable[Any], beside: "Heap | None" = None) -> None:
        self._beside = beside._seen if beside else {}
        self._seen: dict[int, Any] = {}
        self._saved: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._streams: list[tuple[Any, Any]] = []
        self._reach(roots)

    def _reach(self, roots: Iterable[Any]) -> None:
        pending = list(roots)
        while pending:
            value = pending.pop()
            if type(value) not in _ATOMS and not self.has(value):
                self._seen[id(value)] = value
                if not isinstance(value, torch.Tensor):
                    pending += self._visit(value)

    def has(self, value: Any) -> bool:
        return id(value) in self._seen or id(value) in self._beside

    def holds(self, place: Place) -> bool:
        return id(place.holder) in self._saved

    def objects(self) -> list[Any]:
        return list(self._seen.values())

    def _save(self, holder: Any) -> dict[Any, Any]:
        return self._saved.setdefault(id(holder), (holder, contents(holder)))[1]

    def _inside_function(self, function: FunctionType) -> list[Any]:
        filename = function.__code__.co_filename
        if not is_authors(filename) and not filename.startswith(_OWN_FOLDER):
            return [getattr(function, "__wrapped__", None)]
        return [*(function.__closure__ or ()), function.__defaults__]

    def _visit(self, value: Any) -> Iterable[Any]:
        if isinstance(value, tuple):
            return value
        if isinstance(value, FunctionType):
            return self._inside_function(value)
        if isinstance(value, MethodType | BuiltinMethodType):
            return value.__self__, getattr(value, "__func__", None)
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        holders = holders_of(value)
        if not holders and isinstance(value, io.IOBase | Iterator) and value not in (sys.stdout, sys.stderr):
            self._streams.append((value, _position(value)))
        skipped = _HOOKS if isinstance(value, torch.nn.Module) else ()
        return [inner for holder in holders for key, inner in self._save(holder).items() if key not in skipped]

    def value_at(self, place: Place) -> Any:
        return self._saved[id(place.holder)][1].get(place.key, Special.ABSENT)

    def _differences(self) -> Iterator[tuple[Place, Any]]:
        for holder, before in self._saved.values():
            now = contents(holder)
            if now.keys() == before.keys() and all(map(operator.is_, now.values(), before.values())):
                continue
            for key in before | now:
                new = now.get(key, Special.ABSENT)
                if not is_same(before.get(key, Special.ABSENT), new):
                    yield Place(holder, key), new

    def changes(self) -> dict[Place, Any]:
        return {place: value for place, value in self._differences() if not _is_derived(place.key)}

    def restore(self) -> None:
        for place, _ in list(self._differences()):
            place.put(self.value_at(place))

    def moved_stream(self) -> Any:
        """A file or an iterator that is no longer where it was, or None."""
        return next((stream for stream, position in self._streams if _position(stream) != position), None)

    def renew(self) -> None:
        """Takes the present values for the ones to compare with."""
        self._saved = {key: (holder, contents(holder)) for key, (holder, _) in self._saved.items()}
        self._streams = [(stream, _position(stream)) for stream, _ in self._streams]
