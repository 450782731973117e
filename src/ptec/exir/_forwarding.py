"""Makes every other name under `ptec.exir` stock's own, so that a script's imports can all be changed alike."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ptec.errors import PtecError
from ptec.versions import require_executorch

_PREFIX = "ptec.exir."


class MissingError(PtecError, AttributeError):
    """Something of stock's that is not to be had. `hasattr` takes it for a no."""


def _stock_name(module: str) -> str:
    return f"executorch{module.removeprefix('ptec')}"


def attributes_of(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which looks in the stock module of the same name."""

    def look_up(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        try:
            require_executorch()
        except PtecError as error:
            raise MissingError(f"{module}.{name} would be stock ExecuTorch's. {error}") from None
        found = getattr(importlib.import_module(_stock_name(module)), name)
        if isinstance(found, ModuleType) and found.__name__ == f"{_stock_name(module)}.{name}":
            return importlib.import_module(f"{module}.{name}")  # It may hold names that are ours.
        return found

    return look_up


class _Forwarder(MetaPathFinder, Loader):
    def __init__(self, homes: Mapping[str, Sequence[Any]]) -> None:
        self._homes = {_PREFIX + module: ours for module, ours in homes.items()}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith(_PREFIX):
            return None
        if fullname not in self._homes:
            require_executorch()
            if importlib.util.find_spec(_stock_name(fullname)) is None:
                return None
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        ours = {thing.__name__: thing for thing in self._homes.get(module.__name__, ())}
        vars(module).update(ours, __getattr__=attributes_of(module.__name__))


def install(homes: Mapping[str, Sequence[Any]]) -> None:
    """`homes` lists, by stock's submodule, the classes and functions in it that we replace."""
    sys.meta_path.append(_Forwarder(homes))  # Last, so that our own files are found first.
