"""Comparisons that go the other way at a size of 0 or 1, which PyTorch would decide as if there were no such size."""

from collections.abc import Callable
from typing import Any

import sympy
import torch

from ptec.frontend.capture.rewriting.running.forms import boxed
from ptec.frontend.capture.rewriting.running.trace import active


def _expr(number: Any) -> sympy.Expr:
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(number)


def _turns_when_small(left: Any, compare: Callable[[Any, Any], Any], right: Any) -> bool:
    sizes, sides = active().recorder.sizes, (_expr(left), _expr(right))
    if not all(map(sizes.is_of_inputs, sides)):
        return False
    answers = set()
    for point in sizes.small_examples((sides[0] - sides[1]).free_symbols):
        try:
            answers.add(bool(compare(*(side.xreplace(point) for side in sides))))
        except (ZeroDivisionError, TypeError):
            continue
    return len(answers) > 1


def compared(left: Any, compare: Callable[[Any, Any], Any], right: Any, usual: Any = None) -> Any:
    """`usual` is PyTorch's own result, if it has been computed."""
    usual = compare(left, right) if usual is None else usual
    are_integers = all(type(side) in (int, torch.SymInt) for side in (left, right))
    if not are_integers or not _turns_when_small(left, compare, right):
        return usual
    is_open = not isinstance(usual, bool) and active().is_two_sided(usual)
    return usual if is_open else compare(boxed(left), boxed(right)).item()
