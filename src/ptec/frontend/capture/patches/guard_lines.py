"""Which line of the model made export assume each thing that it assumes of the sizes."""

import sys
import traceback
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ptec.frontend.capture.patches.tracing import users_line

_LINES: WeakKeyDictionary[ShapeEnv, dict[sympy.Basic, str]] = WeakKeyDictionary()


def line_of(env: ShapeEnv, guard: sympy.Basic) -> str:
    return _LINES.get(env, {}).get(guard, "")


def noting_guard_lines() -> AbstractContextManager[Any]:
    original = ShapeEnv._log_guard

    def log_guard(env: ShapeEnv, prefix: str, guard: Any, *args: Any, **kwargs: Any) -> None:
        lines = _LINES.setdefault(env, {})
        if guard not in lines and "suppressed" not in prefix:
            stack = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe()), lookup_lines=False)
            stack.reverse()
            lines[guard] = users_line(stack)
        original(env, prefix, guard, *args, **kwargs)

    return mock.patch.object(ShapeEnv, "_log_guard", log_guard)
