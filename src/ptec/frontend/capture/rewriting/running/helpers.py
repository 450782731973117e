"""What rewritten code calls: Python's builtins, indices and comprehensions, for values that may be symbolic."""

import builtins
import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ptec.frontend.capture.rewriting.running import sequences, tensors
from ptec.frontend.capture.rewriting.running.executing import call, for_each, truth
from ptec.frontend.capture.rewriting.running.forms import Leaf, boxed, kind_of
from ptec.frontend.capture.rewriting.running.indexing import decided, indexed
from ptec.frontend.capture.rewriting.running.joining import Variables
from ptec.frontend.capture.rewriting.running.lists import Listed, Varied, of_parts, parts_of, refuse_varying_length
from ptec.frontend.capture.rewriting.running.paths import explore
from ptec.frontend.capture.rewriting.running.sequences import Indexed, is_varying, number
from ptec.frontend.capture.rewriting.running.trace import ACTIVE, active
from ptec.frontend.capture.rewriting.stops import Certain
from ptec.frontend.symbolic import SYMBOLIC

_REAL_FUNCTIONS = ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "atan", "erf")
_TESTS = ("isnan", "isinf", "isfinite")


class _OutOfDomain(Certain, ValueError):
    pass


class _TooLarge(Certain, OverflowError):
    pass


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _int(value: Any = 0, *base: Any) -> Any:
    value = _scalar(value)
    if isinstance(value, torch.SymBool):
        return boxed(value).long().item()
    return _rounded(math.trunc, value) if isinstance(value, SYMBOLIC) else int(value, *base)


def _float(value: Any = 0.0) -> Any:
    value = _scalar(value)
    if isinstance(value, torch.SymBool):
        value = _int(value)
    return torch.sym_float(value) if isinstance(value, SYMBOLIC) else float(value)


def _len(items: Any) -> Any:
    if isinstance(items, torch.Tensor) and items.ndim:
        return items.shape[0]
    if isinstance(items, Indexed):
        return torch.sym_max(items.length, 0)
    return items.length if isinstance(items, Varied) else len(items)


def _isinstance(value: Any, kinds: Any) -> bool:
    kind = kind_of(value)
    return isinstance(value, kinds) or (kind is not None and isinstance(kind(), kinds))


def _type(*arguments: Any) -> Any:
    found = type(*arguments)
    return list if issubclass(found, Listed) else kind_of(arguments[0]) or found


def _list(items: Any = ()) -> list[Any]:
    if isinstance(items, Varied) or not is_varying(items):
        return of_parts(parts_of(items))
    return collected(lambda made: each(items, made.append))


def _tuple(items: Any = ()) -> Any:
    return _list(items) if is_varying(items) else tuple(items)


def _sum(items: Any, start: Any = 0) -> Any:
    if not is_varying(items):
        return sum(items, start)
    total = start

    def add(item: Any) -> None:
        nonlocal total
        total = total + item

    each(items, add)
    return total


def _column(items: Any) -> tuple[torch.Tensor, bool]:
    """The items as a vector, and whether they are Python's numbers."""
    run = items.as_run() if isinstance(items, Varied) else refuse_varying_length()
    if not isinstance(run.form, Leaf) or run.form.rank:
        refuse_varying_length()
    return run.columns[0], run.form.rank is None


def _extreme(name: str, *arguments: Any, **options: Any) -> Any:
    if len(arguments) > 1 or not isinstance(arguments[0], Varied) or options:
        return getattr(builtins, name)(*arguments, **options)
    column, are_numbers = _column(arguments[0])
    found = getattr(column, name)()
    return found.item() if are_numbers else found


def _quantified(name: str, items: Any) -> Any:
    if isinstance(items, Varied):
        return getattr(_column(items)[0], name)().item()
    return (
        getattr(items, name)().item()
        if is_varying(items) and getattr(items, "ndim", 0) == 1
        else getattr(builtins, name)(items)
    )


def _of_reals(name: str, value: Any, *others: Any) -> Any:
    value = _scalar(value)
    if not isinstance(value, SYMBOLIC):
        return getattr(math, name)(value, *others)
    operand = boxed(value).double()
    result = getattr(torch, name)(operand)
    if name in _TESTS:
        return result.item()
    if active().decide(truth(operand.isfinite() & ~result.isfinite())):
        raise (_TooLarge("math range error") if name == "exp" else _OutOfDomain("math domain error"))
    return result.item() / _of_reals(name, *others) if others else result.item()


def _rounded(rounding: Callable[[Any], Any], value: Any) -> Any:
    value = _scalar(value)
    if isinstance(value, torch.SymInt):
        return value
    if not isinstance(value, torch.SymFloat) or active().recorder.sizes.is_of_inputs(value.node.expr):
        return rounding(value)
    real = boxed(value)  # PyTorch cannot reason about an integer whose formula holds a float from data.
    torch._assert_async(real.isfinite(), "cannot convert an infinity or a NaN to an integer")
    return getattr(torch, rounding.__name__)(real).long().item()


def _round(value: Any, *digits: Any) -> Any:
    return round(value, *digits) if digits or isinstance(value, torch.Tensor) else _rounded(round, value)


_BUILTINS: dict[Any, Callable[..., Any]] = {
    bool: lambda value=False: truth(value),
    int: _int,
    float: _float,
    round: _round,
    len: _len,
    isinstance: _isinstance,
    type: _type,
    list: _list,
    tuple: _tuple,
    sum: _sum,
    range: sequences.range_of,
    enumerate: sequences.enumerated,
    zip: sequences.zipped,
    reversed: sequences.backwards,
    itertools.count: sequences.counted,
    operator.index: number,
    np.isscalar: lambda value: isinstance(value, SYMBOLIC) or np.isscalar(value),
    **{function: partial(_extreme, function.__name__) for function in (min, max)},
    **{function: partial(_quantified, function.__name__) for function in (any, all)},
    **{getattr(math, name): partial(_of_reals, name) for name in (*_REAL_FUNCTIONS, *_TESTS)},
    **{rounding: partial(_rounded, rounding) for rounding in (math.floor, math.ceil, math.trunc)},
}
_BY_ID = {id(function): ours for function, ours in (_BUILTINS | tensors.FUNCTIONS).items()}


def symbolic(function: Any) -> Any:
    """What to call in its place."""
    if ACTIVE.get() is None:
        return function
    if function is builtins.min or function is builtins.max:  # Export has replaced these.
        return partial(_extreme, "min" if function is builtins.min else "max")
    owner = getattr(function, "__self__", None) if not isinstance(function, torch.nn.Module) else None
    if isinstance(owner, torch.Tensor) and function.__name__ in tensors.METHODS:
        return partial(tensors.METHODS[function.__name__], owner)
    return _BY_ID.get(id(function), function)


def listed(made: Any) -> Any:
    return Listed(made) if type(made) is list and ACTIVE.get() else made


def collected(fill: Callable[[list[Any]], Any]) -> list[Any]:
    made: list[Any] = listed([])
    fill(made)
    return made


def each(iterable: Any, step: Callable[[Any], Any]) -> None:
    """One clause of a comprehension."""
    variables = Variables(others=[step])

    def run(item: Any) -> None:
        step(item)

    for_each(iterable, lambda item: explore(partial(run, item), variables), variables, None)


def classified(subject: Any) -> Any:
    """For a `match` by class, which would find PyTorch's in place of `int` or `float`."""
    if isinstance(subject, SYMBOLIC):
        active().refuse("`match` tests the class of a number that depends on data. Use `isinstance` instead.")
    return subject


def adopted(function: FunctionType) -> FunctionType:
    """For each function that rewritten code defines."""
    if trace := ACTIVE.get():
        trace.plan.rewritten.adopt(function)
    return function


class Helpers(SimpleNamespace):
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


HELPERS = Helpers(
    **{f.__name__: f for f in (call, symbolic, decided, indexed, listed, collected, each, classified, adopted)}
)
