"""What a `for` can run over without knowing its length: ranges, a tensor's rows, lists, and their combinations."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch

from ptec.frontend.capture.rewriting.running.heap import Followed
from ptec.frontend.capture.rewriting.running.lists import Varied, refuse_varying_length
from ptec.frontend.capture.rewriting.running.trace import active

PYTHON_SEQUENCES = (list, tuple, str, range, torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ParameterList)


class Indexed(Followed):
    """`length` is None if they never end. It may be negative, for none."""

    def __init__(self, length: Any, item: Callable[[Any], Any]) -> None:
        self.length, self.item = length, item

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.length, torch.SymInt):
            refuse_varying_length()
        return map(self.item, itertools.count() if self.length is None else range(self.length))

    __len__ = __getitem__ = __contains__ = __reversed__ = __next__ = __bool__ = refuse_varying_length


class Once(Indexed):
    """Stands for an iterator, which a second loop would find spent."""

    is_spent = False


def number(value: Any) -> Any:
    """An integer that a tensor holds, as Python would take it for an index."""
    is_index = isinstance(value, torch.Tensor) and not value.is_floating_point()
    return value.long().item() if is_index else value


def is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and not value.node.expr.is_number


def picked(index: Any, length: int) -> int:
    """Branches on an index into a sequence of that length, by halves."""
    trace = active()
    if index.node.expr.free_symbols & trace.optional_indices:
        trace.refuse("the loop's index picks an item of a Python sequence.")
    lo, hi = (0, length) if trace.settled(index >= 0) else (-length, length)
    torch._check(index >= lo)
    torch._check(index < hi)
    if lo:
        index = (index + length) % length
    lo, hi = 0, length
    while hi - lo > 1:
        middle = (lo + hi) // 2
        lo, hi = (lo, middle) if trace.decide(index < middle) else (middle, hi)
    return lo


def item_of(sequence: Any, index: Any) -> Any:
    return sequence[picked(index, len(sequence)) if is_symbolic(index) else int(index)]


def items_of(iterable: Any) -> Indexed | None:
    if isinstance(iterable, Once):
        if iterable.is_spent:
            refuse_varying_length()
        iterable.is_spent = True
    if isinstance(iterable, Indexed):
        return iterable
    if isinstance(iterable, range):
        return Indexed(len(iterable), lambda index: iterable.start + index * iterable.step)
    if isinstance(iterable, torch.Tensor) and iterable.ndim:
        return Indexed(iterable.shape[0], partial(iterable.select, 0))
    if isinstance(iterable, Varied):
        return Indexed(iterable.length, iterable.as_run().item)
    if isinstance(iterable, PYTHON_SEQUENCES):
        return Indexed(len(iterable), partial(item_of, iterable))
    return None


def is_varying(iterable: Any) -> bool:
    if isinstance(iterable, torch.Tensor):
        return iterable.ndim > 0 and is_symbolic(iterable.shape[0])
    return isinstance(iterable, Indexed | Varied)


def _known(iterable: Any) -> Indexed:
    items = items_of(iterable)
    return refuse_varying_length() if items is None else items


def range_of(*arguments: Any) -> range | Indexed:
    arguments = tuple(map(number, arguments))
    if not any(map(is_symbolic, arguments)):
        return range(*arguments)
    start, stop, step = (0, *arguments, 1) if len(arguments) == 1 else (*arguments, 1)[:3]
    if active().decide(step > 0):
        length = (stop - start + step - 1) // step
    else:
        torch._check(step != 0)
        length = (start - stop - step - 1) // -step
    return Indexed(length, lambda index: start + index * step)


def enumerated(iterable: Any, start: Any = 0) -> Any:
    if not is_varying(iterable) and not is_symbolic(start):
        return enumerate(iterable, start)
    items = _known(iterable)
    return Once(items.length, lambda index: (start + index, items.item(index)))


def zipped(*iterables: Any, strict: bool = False) -> Any:
    if not any(map(is_varying, iterables)):
        return zip(*iterables, strict=strict)
    sources = list(map(_known, iterables))
    lengths = [items.length for items in sources if items.length is not None]
    for length in lengths[1:] if strict else ():
        torch._check(length == lengths[0])
    shortest = reduce(torch.sym_min, lengths) if lengths else None
    return Once(shortest, lambda index: tuple(items.item(index) for items in sources))


def backwards(iterable: Any) -> Any:
    if not is_varying(iterable):
        return reversed(iterable)
    items = _known(iterable)
    return Once(items.length, lambda index: items.item(items.length - 1 - index))


def counted(start: Any = 0, step: Any = 1) -> Indexed:
    return Once(None, lambda index: start + index * step)


def pieces(tensor: torch.Tensor, size: Any, dim: int = 0) -> Any:
    """As `tensor.split`."""
    total = tensor.shape[dim]
    if not is_symbolic(total) or not isinstance(size, int):
        return tensor.split(size, dim)
    return Indexed(torch.sym_max((total + size - 1) // size, 1), partial(_piece, tensor, size, dim))


def _piece(tensor: torch.Tensor, size: int, dim: int, index: Any) -> Any:
    return torch.ops.aten.slice(tensor, dim, index * size, index * size + size)
