"""Warnings that point at the user's own call, however deep in the compiler they arise."""

import contextlib
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

from ptec.errors import PtecWarning
from ptec.frontend.origins import is_users

_MOST_NAMED = 5


def listed(names: Iterable[str]) -> str:
    names = list(names)
    shown = ", ".join(names[:_MOST_NAMED])
    return f"{shown} and more" if len(names) > _MOST_NAMED else shown


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and (not is_users(name := frame.f_code.co_filename) or name == contextlib.__file__):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PtecWarning, stacklevel=level)
