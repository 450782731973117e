"""What is known of sizes while tracing, and example values under which a condition holds.

PyTorch answers a question about an input's size by the example. In a branch that the example does not take, other
values must stand in for it.
"""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import sympy
import torch
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ptec import shapes
from ptec.errors import UnsupportedError
from ptec.frontend.symbolic import Symbols, holds_from_two, range_of

Point = dict[sympy.Symbol, sympy.Integer]

_NEARBY = 66
_MOST_MIXTURES = 400
_LEAST_TRACED = 2
_LEAST_ORDINARY = 4  # After `x[2:]`, PyTorch also presumes that `n - 2` is not 1.
_MOST_SMALL = 4


def conjuncts(condition: sympy.Basic) -> list[sympy.Basic]:
    if isinstance(condition, sympy.Not) and isinstance(condition.args[0], sympy.Or):
        condition = sympy.And(*map(sympy.Not, condition.args[0].args))
    if isinstance(condition, sympy.And):
        return [part for term in condition.args for part in conjuncts(term)]
    return [condition]


def _holds(conditions: Sequence[sympy.Basic], point: Point) -> bool:
    try:
        return all(condition.xreplace(point) is sympy.true for condition in conditions)
    except (ZeroDivisionError, TypeError, AssertionError):
        return False


class Sizes:
    def __init__(self, env: Any) -> None:
        self.env = env
        self.typical: Point = {}  # For the sizes that branches and loops give.
        self.has_changed = False
        self.floors = dict(self._declared_floors())

    def _declared_floors(self) -> Iterator[tuple[sympy.Symbol, int]]:
        """The symbols that may be less than 2, although PyTorch traces as if none could."""
        for tracked in self.env.tracked_fakes:
            shape = tracked.fake.shape if isinstance(tracked.fake, torch.Tensor) else ()
            for size, constraint in zip(shape, tracked.symbolic_context.constraint_sizes if shape else (), strict=True):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    floor = range_of(constraint.vr)[0] if hasattr(constraint, "vr") else 0
                    if floor < _LEAST_TRACED:
                        yield size.node.expr, max(floor, 0)

    def is_of_inputs(self, expr: sympy.Basic) -> bool:
        return bool(expr.free_symbols <= self.env.backed_var_to_val.keys())

    def least(self, number: int | torch.SymInt) -> float:
        if isinstance(number, int):
            return number
        expr = number.node.expr
        ranges = {symbol: self.env.var_to_range[symbol] for symbol in expr.free_symbols}
        ranges |= {s: ValueRanges(self.floors[s], ranges[s].upper) for s in ranges.keys() & self.floors.keys()}
        return range_of(bound_sympy(expr, ranges))[0]  # type: ignore[no-any-return]

    def most(self, number: int | torch.SymInt) -> float:
        return number if isinstance(number, int) else range_of(self.env.bound_sympy(number.node.expr))[1]

    def typically(self, expr: sympy.Basic) -> sympy.Basic:
        """Its value on a call like the example."""
        unknown = expr.free_symbols - self.typical.keys() - self.env.backed_var_to_val.keys()
        for symbol in unknown:
            upper = self.env.var_to_range[symbol].upper
            self.typical[symbol] = sympy.Integer(7 if upper is int_oo else min(upper, 7))
        return expr.xreplace(self.typical).xreplace(self.env.backed_var_to_val)

    def is_of_sizes(self, expr: sympy.Basic) -> bool:
        from_data = expr.free_symbols - self.env.backed_var_to_val.keys()
        ranges = [self.env.var_to_range[symbol] for symbol in from_data]
        return all(r.is_int and r.lower >= 0 and r.upper > 1 for r in ranges)  # A flag is from 0 to 1.

    def holds_from_two(self, fact: sympy.Basic) -> bool:
        """Whether it says no more than that some sizes are not 0 or 1, which the importer never relies on."""
        symbols = Symbols()
        symbols.known = {s: shapes.symbol(s.name, *range_of(self.env.var_to_range[s])) for s in fact.free_symbols}
        try:
            return holds_from_two(symbols.convert(fact))
        except UnsupportedError:
            return False

    def _candidates(self, symbol: sympy.Symbol, wanted: Sequence[sympy.Basic]) -> list[sympy.Integer]:
        """Larger ones first, since a small one makes sizes of 1, which PyTorch takes for fixed."""
        now = int(self.env.backed_var_to_val[symbol])
        lo, hi = range_of(self.env.var_to_range[symbol])
        numbers = [abs(int(number)) for condition in wanted for number in condition.atoms(sympy.Integer)]
        landmarks = [*numbers, *map(int, self.env.backed_var_to_val.values()), lo, 2 * now if math.isinf(hi) else hi]
        values = {*range(now - _NEARBY, now + _NEARBY), *(mark + step for mark in landmarks for step in range(-2, 3))}
        allowed = [value for value in values if max(lo, _LEAST_TRACED) <= value <= hi]
        return list(map(sympy.Integer, sorted(allowed, key=lambda value: (value < now, abs(value - now)))))

    def example_where(self, condition: sympy.Basic, assumed: Sequence[sympy.Basic]) -> Point | None:
        """Values for the inputs' symbols that meet the condition, and all that was assumed so far."""
        now: Point = dict(self.env.backed_var_to_val)
        wanted = list(filter(self.is_of_inputs, conjuncts(condition)))
        if _holds(wanted, now):
            return now
        earlier = filter(self.is_of_inputs, [*assumed, *(guard.expr for guard in self.env.guards)])
        conditions = wanted + [self.env.replace(fact) for fact in earlier]
        symbols = sorted({symbol for part in wanted for symbol in part.free_symbols}, key=str)
        candidates = {symbol: self._candidates(symbol, wanted) or [now[symbol]] for symbol in symbols}
        changes = [{symbol: value} for symbol in symbols for value in candidates[symbol]]
        if len(symbols) > 1:
            choice = random.Random(0).choice
            changes += [{symbol: pick(candidates[symbol]) for symbol in symbols} for pick in (min, max)]
            changes += [{symbol: choice(candidates[symbol]) for symbol in symbols} for _ in range(_MOST_MIXTURES)]
        return next((now | change for change in changes if _holds(conditions, now | change)), None)

    def small_examples(self, symbols: set[sympy.Symbol]) -> Iterator[Point]:
        """The example, with some of those sizes small, as far as their Dims allow."""
        example: Point = self.env.backed_var_to_val
        small = sorted(symbols & self.floors.keys(), key=str)[:_MOST_SMALL]
        for values in product(
            *([example[s], *map(sympy.Integer, range(self.floors[s], _LEAST_ORDINARY))] for s in small)
        ):
            yield example | dict(zip(small, values, strict=True))

    def fails_when_small(self, fact: sympy.Basic, assumed: Sequence[sympy.Basic]) -> bool:
        conditions = [sympy.Not(fact), *filter(self.is_of_inputs, assumed)]
        return self.is_of_inputs(fact) and any(_holds(conditions, x) for x in self.small_examples(fact.free_symbols))

    def use_example(self, point: Point) -> None:
        self.has_changed |= not point.items() <= self.env.backed_var_to_val.items()
        self.env.backed_var_to_val.update(point)
        type(self.env).guarding_hint_or_throw.cache_clear()
