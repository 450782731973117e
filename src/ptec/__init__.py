"""A compiler from PyTorch to `.pte` files for the unmodified ExecuTorch runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from ptec.errors import PtecError

if TYPE_CHECKING:
    from ptec.api.compiler import compile
    from ptec.api.program import Program, load
    from ptec.frontend import export

__all__ = ["Program", "PtecError", "compile", "export", "load"]

# Imported on first use, since reading a file should not wait for torch.
_HOMES = {"compile": "api.compiler", "Program": "api.program", "load": "api.program", "export": "frontend"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"ptec.{_HOMES[name]}"), name)
    if name in ("memory", "exir"):
        return importlib.import_module(f"ptec.{name}")
    raise AttributeError(f"module 'ptec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
