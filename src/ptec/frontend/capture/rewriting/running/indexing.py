"""Indexing with a number that is symbolic."""

import math
from typing import Any

import torch

from ptec.frontend.capture.rewriting.running.forms import boxed
from ptec.frontend.capture.rewriting.running.lists import Varied
from ptec.frontend.capture.rewriting.running.sequences import PYTHON_SEQUENCES, is_symbolic, number, picked
from ptec.frontend.capture.rewriting.running.tensors import FUNCTIONS
from ptec.frontend.capture.rewriting.running.trace import ACTIVE, active
from ptec.frontend.capture.rewriting.stops import Certain
from ptec.frontend.symbolic import SYMBOLIC


def decided(value: Any) -> Any:
    """For a flag that code may test with `is`, or hand to an operator."""
    return active().decide(value) if isinstance(value, torch.SymBool) and ACTIVE.get() else value


class _OfPython:
    """A sequence or a dictionary. The statement branches on the index."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def _key(self, key: Any) -> Any:
        if isinstance(self._container, dict):
            return self._among_keys(key) if is_symbolic(key) else decided(key)
        if isinstance(key, slice):
            return slice(self._end(key.start), self._end(key.stop), key.step)
        key = decided(number(key))
        return picked(key, len(self._container)) if is_symbolic(key) else key

    def _end(self, end: Any) -> Any:
        end, length = number(end), len(self._container)
        if not is_symbolic(end):
            return end
        clamped = torch.sym_max(torch.sym_min(end, length), -length)
        return picked(clamped + length, 2 * length + 1) - length

    def _among_keys(self, key: torch.SymInt) -> Any:
        if type(self._container).__getitem__ is not dict.__getitem__ or hasattr(self._container, "__missing__"):
            active().refuse("a dictionary that makes its own entries is given a key that depends on data.")
        keys = [candidate for candidate in self._container if isinstance(candidate, int)]
        for candidate in keys:
            if active().decide(key == int(candidate)):
                return candidate
        raise Certain("the dictionary has no such key")

    def __getitem__(self, key: Any) -> Any:
        return self._container[self._key(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(self._container, dict) and is_symbolic(key):
            active().refuse("a dictionary is written under a key that depends on data. Use a tensor instead.")
        self._container[self._key(key)] = value

    def __delitem__(self, key: Any) -> None:
        del self._container[self._key(key)]


def _is_integer(index: Any) -> bool:
    if isinstance(index, torch.Tensor):
        return not index.ndim and index.dtype not in (torch.bool, torch.uint8) and not index.is_floating_point()
    return isinstance(index, int | torch.SymInt) and not isinstance(index, bool)


def _is_open(index: Any) -> bool:
    if isinstance(index, slice):
        return any(map(_is_open, (index.start, index.stop, index.step)))
    return _is_integer(index) and not isinstance(index, int)


def _is_window(index: Any) -> bool:
    return isinstance(index, slice) and any(end is not None for end in (index.start, index.stop, index.step))


def _settled_end(end: Any, size: Any) -> Any:
    """PyTorch asks whether an end such as -3 lies within the axis, and demands the example's answer of every call."""
    trace = active()
    if not isinstance(end, int) or end >= -2 or not is_symbolic(size):
        return end
    if not trace.recorder.sizes.is_of_inputs(size.node.expr):
        return end
    is_within = size + end >= 0
    turns_when_small = trace.recorder.sizes.fails_when_small(size.node.expr + end >= 0, trace.recorder.assumed)
    if not turns_when_small or (isinstance(is_within, torch.SymBool) and trace.is_two_sided(is_within)):
        trace.decide(is_within)
        return end
    from_the_start = (boxed(size) + end).clamp(min=0).item()  # No size can be traced at which it lies outside.
    torch._check(from_the_start >= 0)
    torch._check(from_the_start <= size)
    return from_the_start


def _sliced(tensor: torch.Tensor, axis: int, window: slice) -> torch.Tensor:
    start, stop, size = number(window.start), number(window.stop), tensor.shape[axis]
    ends = [_settled_end(end, size) for end in (start, stop)]
    view: torch.Tensor = torch.ops.aten.slice(tensor, axis, *ends, 1 if window.step is None else number(window.step))
    from_the_end = -start if isinstance(start, int) and start < 0 else math.inf
    most = min(from_the_end, stop if isinstance(stop, int) and stop >= 0 else math.inf)
    if active().recorder.sizes.most(view.shape[axis]) <= most:
        return view
    length: Any = boxed(view.shape[axis]).item()  # PyTorch cannot find the bound from its own formula.
    torch._check(length >= 0)
    torch._check(length <= most)
    return view.narrow(axis, 0, length)


def _axes_of(index: Any) -> int:
    if index is None or index is Ellipsis or isinstance(index, bool):
        return 0
    is_mask = isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)
    return index.ndim if is_mask else 1


class _OfTensor:
    """PyTorch's own indexing would ask for the number. Like it, this takes integers and slices before the rest."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def _narrowed(self, key: Any) -> tuple[torch.Tensor, Any]:
        """A view, and what is left of the key."""
        view, indices = self._tensor, list(map(_as_index, key if isinstance(key, tuple) else (key,)))
        has_windows = any(map(is_symbolic, view.shape)) and any(map(_is_window, indices))
        if not has_windows and not any(map(_is_open, indices)):
            return view, tuple(indices) if isinstance(key, tuple) else indices[0]
        axis, rest, skipped = 0, [], view.ndim - sum(map(_axes_of, indices))
        for index in indices:
            if _is_integer(index):
                view = view.select(axis, number(index))
                continue
            if _is_window(index):
                view, index = _sliced(view, axis, index), slice(None)
            rest.append(index)
            axis += skipped if index is Ellipsis else _axes_of(index)
        return view, tuple(rest)

    def __getitem__(self, key: Any) -> Any:
        view, rest = self._narrowed(key)
        return view if view is not self._tensor and _takes_all(rest) else view[rest]

    def __setitem__(self, key: Any, value: Any) -> None:
        view, rest = self._narrowed(key)
        view[rest] = boxed(value).to(view.dtype) if isinstance(value, SYMBOLIC) else value


def _takes_all(key: tuple[Any, ...]) -> bool:
    return all(index is Ellipsis or (isinstance(index, slice) and index == slice(None)) for index in key)


def _as_index(index: Any) -> Any:
    """A list of numbers, some of which are symbolic, as a tensor."""
    is_open = isinstance(index, Varied) or (isinstance(index, list) and any(map(_is_open, index)))
    return FUNCTIONS[torch.tensor](index, dtype=torch.int64) if is_open else index


def indexed(container: Any) -> Any:
    """What to index in its place."""
    if ACTIVE.get() is None or isinstance(container, Varied):
        return container
    if isinstance(container, torch.Tensor):
        return _OfTensor(container)
    return _OfPython(container) if isinstance(container, (dict, *PYTHON_SEQUENCES)) else container
