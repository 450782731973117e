"""Noticing a `try` that export cannot follow, and that would leave the file on another path than eager's."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product, takewhile
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ptec.frontend.capture.rewriting.python.source import catches_errors, described, frames_from, is_authors

# Each method, with the position of its divisor.
DIVISIONS = [
    (kind, f"__{side}{name}__", 0 if side else 1)
    for kind, side, name in product((torch.SymInt, torch.SymFloat), ("", "r"), ("truediv", "floordiv", "mod"))
    if hasattr(kind, f"__{side}{name}__")
]


def _note(lines: list[str]) -> None:
    inner = takewhile(lambda frame: frame.f_code.co_name != "_export_for_training", frames_from(sys._getframe(1)))
    own = [frame for frame in inner if is_authors(frame.f_code.co_filename)]
    if any(map(catches_errors, own)):
        lines.append(described(own[0].f_code.co_filename, own[0].f_lineno))


@contextmanager
def noting_caught_tests(lines: list[str]) -> Iterator[None]:
    """Within a `try`: a test on data, whose error the model may swallow, and a division that data may make fail."""
    make_error = ShapeEnv._make_data_dependent_error

    def make(*args: Any, **kwargs: Any) -> Any:
        _note(lines)
        return make_error(*args, **kwargs)

    def dividing(original: Callable[..., Any], divisor: int) -> Callable[..., Any]:
        def method(*operands: Any) -> Any:
            node = getattr(operands[divisor], "node", None)
            if node and not node.has_hint() and is_authors(sys._getframe(1).f_code.co_filename):
                _note(lines)
            return original(*operands)

        return method

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(ShapeEnv, "_make_data_dependent_error", make))
        for kind, name, divisor in DIVISIONS:
            stack.enter_context(mock.patch.object(kind, name, dividing(getattr(kind, name), divisor)))
        yield
