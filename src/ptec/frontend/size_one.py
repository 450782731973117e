"""Finding Python branches that a size of 1 would take the other way. Export decides them as if no size could be 1."""

import sys
import warnings
from contextlib import AbstractContextManager
from pathlib import PurePath
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram

from ptec.errors import PtecWarning
from ptec.frontend.origins import is_users


class SizeOneBranches:
    def __init__(self) -> None:
        self._lines: dict[sympy.Symbol, dict[str, None]] = {}

    def _note(self, condition: torch.SymBool, taken: bool, line: str) -> None:
        expr, examples = condition.node.expr, condition.node.shape_env.backed_var_to_val
        for size in expr.free_symbols & examples.keys():
            if expr.xreplace({**examples, size: sympy.Integer(1)}) is sympy.sympify(not taken):
                self._lines.setdefault(size, {})[line] = None

    def watching(self) -> AbstractContextManager[Any]:
        """Installed libraries are left out: theirs are shortcuts, as for a single token, with the same result."""
        original: Any = torch.SymBool.__bool__

        def decide(condition: torch.SymBool) -> bool:
            taken, caller = original(condition), sys._getframe(1)
            if is_users(file := caller.f_code.co_filename) and "-packages" not in file:
                self._note(condition, taken, f"{PurePath(file).name}:{caller.f_lineno}")
            return bool(taken)

        return mock.patch.object(torch.SymBool, "__bool__", decide)

    def report(self, program: ExportedProgram) -> None:
        may_be_one = (size for size, range in program.range_constraints.items() if range.lower <= 1)
        if lines := {line for size in may_be_one for line in self._lines.get(size, ())}:
            warnings.warn(
                f"The test at {', '.join(sorted(lines))} goes the other way for a size of 1, but the file always takes "
                "the example's path. If the results differ, use torch.cond, or give the Dim min=2.",
                PtecWarning,
                stacklevel=3,
            )
