"""A compiler from PyTorch to `.pte` files for the unmodified ExecuTorch runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from ptec.errors import PtecError

if TYPE_CHECKING:
    from ptec.api.compiler import compile
    from ptec.api.model import Model
    from ptec.api.program import Program, load
    from ptec.checking.verdict import check
    from ptec.frontend import export

__all__ = ["Model", "Program", "PtecError", "check", "compile", "export", "load"]

# Imported on first use, since reading a file should not wait for torch.
_HOMES = {
    "Model": "api.model",
    "Program": "api.program",
    "check": "checking.verdict",
    "compile": "api.compiler",
    "export": "frontend",
    "load": "api.program",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"ptec.{_HOMES[name]}"), name)
    if name in ("exir", "hf", "memory"):
        return importlib.import_module(f"ptec.{name}")
    raise AttributeError(f"module 'ptec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
