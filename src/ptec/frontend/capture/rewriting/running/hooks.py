"""Catching each place where Python asks for a symbolic value as a plain one."""

import builtins
import io
import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from ptec.frontend.capture.rewriting.python.source import frames_from, is_authors, is_models, writes_a_message
from ptec.frontend.capture.rewriting.running import helpers
from ptec.frontend.capture.rewriting.running.executing import truth
from ptec.frontend.capture.rewriting.running.forms import Choice, boxed
from ptec.frontend.capture.rewriting.running.heap import Place
from ptec.frontend.capture.rewriting.running.lists import refuse_varying_length
from ptec.frontend.capture.rewriting.running.paths import choose_in
from ptec.frontend.capture.rewriting.running.sequences import is_varying, picked
from ptec.frontend.capture.rewriting.running.small import compared
from ptec.frontend.capture.rewriting.running.trace import ACTIVE, Trace
from ptec.frontend.capture.rewriting.stops import Certain
from ptec.frontend.capture.rewriting.swallowed import DIVISIONS
from ptec.frontend.graphs import SMALL_FACTOR
from ptec.frontend.symbolic import SYMBOLIC

_RELAYS = ("__bool__", "_tensor_min_max", "<lambda>", "method", "__contains__", "__pow__", "__rpow__")
_OWN_RELAYS = (__file__, helpers.__file__)
_MOST_PICKED = 64
Hook = Callable[..., Any]


def _asker(frame: FrameType) -> FrameType | None:
    """The model's frame, unless it is PyTorch that asks, to trace one of its operators."""
    for found in frames_from(frame):
        if is_models(found.f_code.co_filename):
            return found
        if found.f_code.co_name not in _RELAYS and found.f_code.co_filename not in _OWN_RELAYS:
            return None
    return None


def _bool(trace: Trace, original: Hook, frame: FrameType, value: Any) -> bool:
    if (asker := _asker(frame)) is None:
        return bool(original(value))
    code, is_open = asker.f_code, True
    if not isinstance(value, torch.Tensor) and not trace.plan.rewritten.owns(code):
        if trace.recorder.sizes.is_of_inputs(value.node.expr) and not is_authors(code.co_filename):
            return bool(original(value))  # PyTorch's layers give the same on either path.
        is_open = trace.settled(truth(value)) is None
    if is_open:
        trace.demand_rewriting(of_layers=True)
    return trace.decide(truth(value), (code.co_filename, asker.f_lineno, asker.f_lasti))


def _number(trace: Trace, original: Hook, frame: FrameType, value: Any) -> Any:
    """For `int`, `float`, `len`, `range` and indices, in code that is not rewritten to keep them symbolic."""
    is_fixed = not isinstance(value, torch.Tensor) and value.node.expr.is_number
    if is_fixed or _asker(frame) is None:
        return original(value)
    trace.demand_rewriting()
    if isinstance(value, torch.SymInt) and not trace.recorder.sizes.is_of_inputs(value.node.expr):
        least, most = trace.recorder.sizes.least(value), trace.recorder.sizes.most(value)
        if most - least < _MOST_PICKED:
            return int(least) + picked(value - int(least), int(most - least) + 1)
    return original(value)


def _iter(trace: Trace, original: Hook, frame: FrameType, tensor: torch.Tensor) -> Any:
    return refuse_varying_length() if is_varying(tensor) else original(tensor)


def _is_rewritten(trace: Trace, frame: FrameType) -> bool:
    asker = _asker(frame)
    return bool(asker and trace.plan.rewritten.owns(asker.f_code) and is_authors(asker.f_code.co_filename))


def _compare(compare: Hook, trace: Trace, original: Hook, frame: FrameType, number: Any, other: Any) -> Any:
    """PyTorch's algebra knows no infinity and no NaN."""
    if isinstance(other, float) and not math.isfinite(other) and _asker(frame):
        return compare(boxed(number).double(), other).item()
    if number is other and isinstance(number, torch.SymFloat) and _asker(frame):
        return compare(boxed(number), boxed(other)).item()
    usual = original(number, other)
    is_kept = usual is NotImplemented or not _is_rewritten(trace, frame)
    return usual if is_kept else compared(number, compare, other, usual)


def _multiply(trace: Trace, original: Hook, frame: FrameType, number: torch.SymInt, other: Any) -> Any:
    """Python's integers grow, and the runtime's wrap round."""
    result, sizes = original(number, other), trace.recorder.sizes
    is_from_data = isinstance(result, torch.SymInt) and not sizes.is_of_inputs(result.node.expr)
    is_by_small_number = isinstance(other, int) and abs(other) <= SMALL_FACTOR
    if is_from_data and not is_by_small_number and _is_rewritten(trace, frame):
        magnitude = (boxed(number).double() * boxed(other)).abs()
        torch._assert_async(magnitude < 2.0**63, "an integer passes 64 bits")
    return result


class _ByZero(Certain, ZeroDivisionError):
    pass


def _divide(divisor: int, trace: Trace, original: Hook, frame: FrameType, *operands: Any) -> Any:
    """Python raises an error where the runtime would give an infinity, or crash."""
    by = operands[divisor]
    is_from_data = isinstance(by, torch.SymInt | torch.SymFloat) and not trace.recorder.sizes.is_of_inputs(by.node.expr)
    if is_from_data and (asker := _asker(frame)) and is_authors(asker.f_code.co_filename):
        trace.demand_rewriting()
        if trace.decide(by == 0):
            raise _ByZero("division by zero")
    return original(*operands)


def _format(trace: Trace, original: Hook, frame: FrameType, value: Any, *spec: str) -> str:
    """A message is written when the file is, so it cannot hold a value. Other text would be wrong without it."""
    is_fixed = not isinstance(value, torch.Tensor) and value.node.expr.is_number
    if is_fixed or not (asker := _asker(frame)):
        return str(original(value, *spec))
    if is_authors(asker.f_code.co_filename) and not writes_a_message(asker):
        trace.line = trace.here()
        trace.refuse("a number that depends on data or on a dynamic size is made into text. Use the number itself.")
    return "?"


def _item(trace: Trace, original: Hook, frame: FrameType, tensor: torch.Tensor) -> Any:
    if trace.plan.rewrites_readers and is_authors(frame.f_code.co_filename):
        trace.demand_rewriting()
    return original(tensor)


def _contains(trace: Trace, original: Hook, frame: FrameType, tensor: torch.Tensor, item: Any) -> Any:
    return bool((tensor == item).any()) if _asker(frame) else original(tensor, item)


def _contiguous(trace: Trace, original: Hook, frame: FrameType, tensor: torch.Tensor, **options: Any) -> Any:
    """PyTorch would record nothing for what a branch gives, which is dense here but need not be in eager."""
    is_authors_call = is_authors(frame.f_code.co_filename)
    return (torch.ops.aten.contiguous if is_authors_call else original)(tensor, **options)


def _hint(trace: Trace, original: Hook, frame: FrameType, node: SymNode) -> Any:
    """PyTorch notes a value's example when it is made, but a branch may have changed the examples since."""
    hint = original(node)
    if hint is None or not trace.recorder.sizes.has_changed or not isinstance(node.expr, sympy.Basic):
        return hint
    now = node.expr.xreplace(trace.recorder.env.backed_var_to_val)
    return hint if now.free_symbols else node.pytype(now)


def _guard_bool(trace: Trace, original: Hook, frame: FrameType, node: SymNode, *place: Any) -> Any:
    """An operator's question about a size that a branch or loop gave is answered as for an input's: by example."""
    try:
        return original(node, *place)
    except GuardOnDataDependentSymNode:
        answer = trace.recorder.guessed(node.expr)
        if answer is None:
            trace.suspect()
            raise
        return answer


def _log_guard(trace: Trace, original: Hook, frame: FrameType, *args: Any, **kwargs: Any) -> None:
    trace.suspect()
    original(*args, **kwargs)


def _replace(trace: Trace, original: Hook, frame: FrameType, env: Any, symbol: Any, value: Any, cause: str) -> None:
    """To PyTorch, a size under 3 is 2."""
    if not (symbol in trace.recorder.sizes.floors and value == 2 and "singleton" in cause):
        original(env, symbol, value, cause)


def _guard_int(trace: Trace, original: Hook, frame: FrameType, node: SymNode, *place: Any) -> Any:
    """Outside any branch, export itself reports a size that is fixed."""
    expr = node.expr
    if expr.free_symbols:
        trace.suspect()
    if (
        trace.recorder.block is not trace.recorder.root
        and expr.free_symbols
        and trace.recorder.sizes.is_of_inputs(expr)
    ):
        trace.demand_rewriting()
        trace.line = trace.here()
        trace.refuse("this needs a fixed number, and is given a dynamic size. Give that axis a fixed size.")
    return original(node, *place)


def _open(
    trace: Trace, original: Hook, frame: FrameType, file: Any, mode: str = "r", *args: Any, **options: Any
) -> Any:
    outside_python = (f for f in frames_from(frame) if "pathlib" not in f.f_code.co_filename)
    if trace.depth and set(mode) & set("wax+") and is_authors(next(outside_python).f_code.co_filename):
        trace.line = trace.here()
        trace.refuse(
            "a file is written under a condition or in a loop that depends on data or on a dynamic size. "
            "A compiled model cannot do that. Move it out of the model."
        )
    return original(file, mode, *args, **options)


def _attribute(module: torch.nn.Module, name: str) -> Any:
    """A Choice is made where it is read."""
    value = object.__getattribute__(module, name)
    if type(value) is not Choice or (trace := ACTIVE.get()) is None:
        return value
    trace.demand_rewriting()
    choose_in([Place(vars(module), name)])
    return object.__getattribute__(module, name)


def _hooked(hook: Hook, original: Hook) -> Hook:
    def hooked(*args: Any, **kwargs: Any) -> Any:
        trace = ACTIVE.get()
        return hook(trace, original, sys._getframe(1), *args, **kwargs) if trace else original(*args, **kwargs)

    return hooked


def _hooks() -> Iterator[tuple[Any, str, Hook]]:
    for kind in (torch.Tensor, torch.SymBool, torch.SymInt, torch.SymFloat):
        yield kind, "__bool__", _bool
        yield kind, "__format__", _format
        yield from ((kind, name, _number) for name in ("__int__", "__index__", "__float__") if hasattr(kind, name))
    for number, name in product((torch.SymInt, torch.SymFloat), ("eq", "ne", "lt", "le", "gt", "ge")):
        yield number, f"__{name}__", partial(_compare, getattr(operator, name))
    yield from ((kind, name, partial(_divide, divisor)) for kind, name, divisor in DIVISIONS)
    yield from ((number, "__str__", _format) for number in SYMBOLIC)
    yield torch.Tensor, "__iter__", _iter
    yield from ((torch.SymInt, name, _multiply) for name in ("__mul__", "__rmul__"))
    yield torch.Tensor, "item", _item
    yield torch.Tensor, "__contains__", _contains
    yield torch.Tensor, "contiguous", _contiguous
    yield SymNode, "guard_bool", _guard_bool
    yield SymNode, "guard_int", _guard_int
    yield ShapeEnv, "_log_guard", _log_guard
    yield ShapeEnv, "_set_replacement", _replace
    yield from ((module, "open", _open) for module in (builtins, io))


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch's layers compare a mask with the causal one, only to choose a faster kernel for the same result."""
    return is_causal is True


@contextmanager
def hooking() -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, hook in _hooks():
            stack.enter_context(mock.patch.object(owner, name, _hooked(hook, getattr(owner, name))))
        stack.enter_context(mock.patch.object(SymNode, "hint", property(_hooked(_hint, vars(SymNode)["hint"].fget))))
        stack.enter_context(
            mock.patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", _is_declared_causal)
        )
        stack.enter_context(mock.patch.object(torch.nn.Module, "__getattribute__", _attribute))
        for module in (fake_tensor, proxy_tensor):  # They would follow a small constant through writes in a branch.
            stack.enter_context(mock.patch.object(module, "CONSTANT_NUMEL_LIMIT", -1))
        yield
