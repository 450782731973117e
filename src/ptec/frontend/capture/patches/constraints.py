"""A second opinion when export rejects a Dim.

Export demands that what tracing assumed of a size hold over the Dim's whole range, but proves little: it rejects
most audio models, whose lengths go through strided convolutions. Our own algebra can try every case. Where the
assumptions do fail, but only for small sizes, it finds the least size that will do.
"""

import math
from bisect import bisect_left
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import _trace
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

from ptec import shapes
from ptec.errors import UnsupportedError
from ptec.frontend.capture.patches.guard_lines import line_of
from ptec.frontend.symbolic import Symbols, holds_from_two, range_of

_Ranges = dict[sympy.Symbol, tuple[int, Any]]

_ADVICE = "ptec_advice"
_STRETCH = 1 << 16  # As many cases as the algebra tries.
_MOST_STRETCHES = 256


def _declared(env: Any) -> _Ranges:
    ranges: _Ranges = {}
    for tracked in env.tracked_fakes:
        if isinstance(fake := tracked.fake, torch.Tensor):
            for size, constraint in zip(fake.shape, tracked.symbolic_context.constraint_sizes, strict=True):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and hasattr(constraint, "vr"):
                    ranges[size.node.expr] = range_of(constraint.vr)
    return ranges


def _is_proved_at_once(guard: sympy.Basic, ranges: _Ranges) -> bool:
    symbols = Symbols()
    symbols.known = {symbol: shapes.symbol(symbol.name, *ends) for symbol, ends in ranges.items()}
    try:
        return holds_from_two(symbols.convert(guard))
    except (UnsupportedError, ZeroDivisionError):
        return False


def _is_proved(guard: sympy.Basic, ranges: _Ranges) -> bool:
    """A long range, as of audio samples, is taken a stretch at a time."""
    if _is_proved_at_once(guard, ranges):
        return True
    if len(guard.free_symbols) != 1 or not guard.free_symbols <= ranges.keys():
        return False
    [symbol] = guard.free_symbols
    lo, hi = ranges[symbol]
    if not _STRETCH <= hi - lo < _STRETCH * _MOST_STRETCHES:
        return False
    return all(
        _is_proved_at_once(guard, {symbol: (at, min(at + _STRETCH - 1, hi))}) for at in range(lo, hi + 1, _STRETCH)
    )


def _is_about_ranges(error: ConstraintViolationError) -> bool:
    complaints = [line.strip() for line in str(error).splitlines() if line.startswith("  - ")]
    return bool(complaints) and all(line.startswith("- Not all values of") for line in complaints)


class _Doubts:
    """The guards that are not proved over the declared ranges."""

    def __init__(self, env: Any) -> None:
        self.env, self.declared = env, _declared(env)
        guards = dict.fromkeys(guard.expr for guard in env.guards)
        self.guards = [guard for guard in guards if not _is_proved(env.replace(guard), self.declared)]

    def _unproved(self, floors: dict[sympy.Symbol, int]) -> sympy.Basic | None:
        ranges = {symbol: (floors[symbol], hi) for symbol, (_, hi) in self.declared.items()}
        return next((guard for guard in self.guards if not _is_proved(self.env.replace(guard), ranges)), None)

    def _least(self, symbol: sympy.Symbol, lo: int, floors: dict[sympy.Symbol, int]) -> int:
        return bisect_left(range(floors[symbol]), True, lo, key=lambda n: self._unproved(floors | {symbol: n}) is None)

    def _name(self, symbol: sympy.Symbol) -> str:
        source = self.env.var_to_sources[symbol][0].name
        return str(self.env.source_name_to_debug_name.get(source, source))

    def _cause(self, symbol: sympy.Symbol, floors: dict[sympy.Symbol, int]) -> str:
        smaller = floors | {symbol: floors[symbol] - 1}
        guard = self._unproved(smaller)
        assert guard is not None
        place = line_of(self.env, guard) or "the model"
        text = f"  At {self._name(symbol)} = {smaller[symbol]}, a size is too small for {place}"
        if isinstance(guard, sympy.Rel) and guard.rel_op in ("<", "<=", ">", ">="):
            size, limit = (self.env.replace(side) for side in (guard.gts, guard.lts))
            if limit.is_Integer and not size.has(sympy.Mod):
                least = limit + (guard.rel_op in ("<", ">"))
                return f"{text}: it is {size.subs(smaller)}, and was traced as at least {least}."
        return f"{text}."

    def advice(self) -> str | None:
        """Where larger minimums, up to the example's sizes, would prove them all."""
        floors = {symbol: int(self.env.backed_var_to_val[symbol]) for symbol in self.declared}
        if self._unproved(floors) is not None:
            return None
        for symbol, (lo, _) in self.declared.items():
            floors[symbol] = self._least(symbol, max(lo, 0), floors)
        raised = [symbol for symbol, (lo, _) in self.declared.items() if floors[symbol] > lo]
        needs = " and ".join(f"{self._name(symbol)} >= {floors[symbol]}" for symbol in raised)
        fixes = " and ".join(_spelled(self._name(s), floors[s], self.declared[s][1]) for s in raised)
        causes = [self._cause(symbol, floors) for symbol in raised]
        summary = f"A size that was declared dynamic cannot stay so over its whole range. Export needs {needs}:"
        return "\n".join([summary, *causes, f"Declare {fixes}, and pad any input that is smaller."])


def _spelled(name: str, least: int, most: Any) -> str:
    return f'Dim("{name}", min={least}{f", max={most}" if math.isfinite(most) else ""})'


def least_size_advice(error: BaseException | None) -> str | None:
    """The whole message for an export that failed only since a Dim's minimum is too small."""
    while error and not hasattr(error, _ADVICE):
        error = error.__cause__ or error.__context__
    doubts = getattr(error, _ADVICE, None)
    return doubts.advice() if doubts else None


def proving_constraints() -> AbstractContextManager[Any]:
    original = _trace.produce_guards_and_solve_constraints  # type: ignore[attr-defined]

    def solve(fake_mode: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(fake_mode, *args, **kwargs)
        except ConstraintViolationError as error:
            if not _is_about_ranges(error):
                raise
            if (doubts := _Doubts(fake_mode.shape_env)).guards:
                setattr(error, _ADVICE, doubts)
                raise

    return mock.patch.object(_trace, "produce_guards_and_solve_constraints", solve)


def settled_conditions() -> AbstractContextManager[Any]:
    """PyTorch fails on a condition such as `a or not a`, once its own normal form has made that True or False."""
    original = symbolic_shapes._canonicalize_bool_expr_impl

    def canonical(condition: Any) -> Any:
        return condition if condition in (sympy.true, sympy.false) else original(condition)

    return mock.patch.object(symbolic_shapes, "_canonicalize_bool_expr_impl", canonical)
