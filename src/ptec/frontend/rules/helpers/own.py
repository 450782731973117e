"""Operators of our own, in `torch.ops.ptec`. Export records a call of one as a single node, which a rule lowers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("ptec", "FRAGMENT")
_TRACEABLE: dict[Any, Callable[..., Any]] = {}


def operator(schema: str, fake: Callable[..., Any], traceable: bool = False) -> Callable[[_Function], _Function]:
    """Defines an operator by what it does in eager. `fake` gives empty results of the right types."""

    def define(meaning: _Function) -> _Function:
        name = _LIBRARY.define(schema)
        _LIBRARY.impl(name, meaning, "CPU")
        _LIBRARY.impl(name, fake, "Meta")
        if traceable:
            _TRACEABLE[getattr(torch.ops.ptec, name).default] = meaning
        return meaning

    return define


@contextmanager
def spelled_out() -> Iterator[None]:
    """Within this, PyTorch's decompositions break the traceable ones down, so that other vendors can take the parts."""
    with ExitStack() as stack:
        for op, meaning in _TRACEABLE.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(
                mock.patch.dict(op.py_kernels, {torch._C.DispatchKey.CompositeImplicitAutograd: meaning})
            )
            op._dispatch_cache.clear()
        yield
