"""A second opinion when export rejects a Dim.

Export demands that what tracing assumed of a size hold over the Dim's whole range, but proves little: it rejects
most audio models, whose lengths go through strided convolutions. Our own algebra can try every case.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch.export import _trace
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

from ptec import shapes
from ptec.errors import UnsupportedError
from ptec.frontend.symbolic import Symbols, holds_from_two, range_of


def _declared(env: Any) -> Symbols:
    symbols = Symbols()
    for tracked in env.tracked_fakes:
        if isinstance(fake := tracked.fake, torch.Tensor):
            for size, constraint in zip(fake.shape, tracked.symbolic_context.constraint_sizes, strict=True):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and hasattr(constraint, "vr"):
                    symbols.known[size.node.expr] = shapes.symbol(size.node.expr.name, *range_of(constraint.vr))
    return symbols


def _is_false_alarm(error: ConstraintViolationError, env: Any) -> bool:
    complaints = [line.strip() for line in str(error).splitlines() if line.startswith("  - ")]
    if not complaints or not all(line.startswith("- Not all values of") for line in complaints):
        return False
    symbols = _declared(env)
    try:
        return all(holds_from_two(symbols.convert(env.replace(guard.expr))) for guard in env.guards)
    except UnsupportedError:
        return False


def proving_constraints() -> AbstractContextManager[Any]:
    original = _trace.produce_guards_and_solve_constraints  # type: ignore[attr-defined]

    def solve(fake_mode: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(fake_mode, *args, **kwargs)
        except ConstraintViolationError as error:
            if not _is_false_alarm(error, fake_mode.shape_env):
                raise

    return mock.patch.object(_trace, "produce_guards_and_solve_constraints", solve)
