"""Noticing a model that catches the error with which export stops at a test on data, and so takes another path."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any
from unittest import mock

from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ptec.frontend.capture.rewriting.python.source import catches_errors, described, frames_from, is_authors


@contextmanager
def noting_caught_tests(lines: list[str]) -> Iterator[None]:
    original = ShapeEnv._make_data_dependent_error

    def make(env: ShapeEnv, *args: Any, **kwargs: Any) -> Any:
        inner = takewhile(lambda frame: frame.f_code.co_name != "_export_for_training", frames_from(sys._getframe(1)))
        own = [frame for frame in inner if is_authors(frame.f_code.co_filename)]
        if any(map(catches_errors, own)):
            lines.append(described(own[0].f_code.co_filename, own[0].f_lineno))
        return original(env, *args, **kwargs)

    with mock.patch.object(ShapeEnv, "_make_data_dependent_error", make):
        yield
