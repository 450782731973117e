"""Operators of our own, in `torch.ops.ptec`. Export records a call of one as a single node, which a rule lowers."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("ptec", "FRAGMENT")


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Defines an operator by what it does in eager. `fake` gives empty results of the right types."""

    def define(meaning: _Function) -> _Function:
        name = _LIBRARY.define(schema)
        _LIBRARY.impl(name, meaning, "CPU")
        _LIBRARY.impl(name, fake, "Meta")
        return meaning

    return define
