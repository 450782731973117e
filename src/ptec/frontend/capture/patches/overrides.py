"""Putting a function of ours in the place of one of PyTorch's, while export runs the model's Python itself."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler as Handler


class Override(NamedTuple):
    """Both take the call's arguments."""

    applies: Callable[..., bool]
    function: Callable[..., Any]


def _applies(override: Override, args: Any, kwargs: Any) -> bool:
    """Arguments that are spelled in another way than ours are PyTorch's to take or reject."""
    try:
        return override.applies(*args, **kwargs)
    except TypeError:
        return False


def overriding(table: Mapping[Any, Override]) -> AbstractContextManager[Any]:
    """The functions keep their names in `torch`, so it does not matter how the model imported them."""
    original = Handler._override

    def choose(handler: Handler, function: Any, args: Any, kwargs: Any) -> Any:
        override = table.get(function)
        if not override or not _applies(override, args, kwargs):
            return original(handler, function, args, kwargs)  # type: ignore[no-untyped-call]

        def call() -> Any:
            with handler:
                return override.function(*args, **kwargs)

        return call, (), {}

    return mock.patch.object(Handler, "_override", choose)
