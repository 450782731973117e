"""Bounds for the integers and sizes that a loop carries, from one turn traced on nearly any values.

Each quantity is taken to change by no more on later turns than it can on this one. The file checks the bounds.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, starmap
from typing import Any, NamedTuple

from ptec import shapes
from ptec.frontend.symbolic import solved
from ptec.shapes import Condition, Dim, Expr, Scalar, symbols_in, upper
from ptec.shapes.algebra import terms_of

WIDE = 1 << 36  # How far past its first value a quantity may lie in a trial.
_NEAR = WIDE >> 8  # A bound that is farther than this from the first value comes only of that.
_MOST_CASES = 512
_MOST_WIDENINGS = 5
_MOST_EXTREMES = 6


class Side(NamedTuple):
    """One way for some symbols to get their values."""

    conditions: tuple[Condition, ...]
    values: dict[Expr, Scalar]


Definitions = Mapping[Expr, tuple[Side, ...]]  # In the order in which the symbols are bound.


def _ways_to_hold(condition: Condition, wanted: bool = True) -> list[list[Expr]]:
    """As alternatives, each of which is a list of comparisons."""
    if isinstance(condition, bool):
        return [[]] if condition is wanted else []
    if condition.op == "not":
        return _ways_to_hold(condition.args[0], not wanted)
    if condition.op == "select":
        test, *sides = condition.args
        ways = [
            (_ways_to_hold(test, is_first), _ways_to_hold(side, wanted))
            for is_first, side in zip((True, False), sides, strict=True)
        ]
        return [a + b for tests, rests in ways for a in tests for b in rests][:_MOST_CASES]
    if wanted or condition.op not in ("lt", "le"):
        return [[condition] if wanted else []]
    left, right = condition.args
    turned = shapes.less_equal(right, left) if condition.op == "lt" else shapes.less(right, left)
    return [[turned] if isinstance(turned, Expr) else []]


def _cases(conditions: Sequence[Condition], value: Dim, definitions: Definitions) -> Iterator[tuple[list[Expr], Dim]]:
    """What `value` is on each path on which the conditions can hold, and the comparisons that hold there."""
    if any(condition is False for condition in conditions):
        return
    mentioned = symbols_in([*conditions, value])
    last = next((symbol for symbol in reversed(list(definitions)) if symbol in mentioned), None)
    if last is None:
        yield from ((way, value) for way in _ways_to_hold(shapes.all_of(*conditions)))
        return
    for side in definitions[last]:
        known = [shapes.substitute(condition, side.values) for condition in conditions]
        yield from _cases([*known, *side.conditions], shapes.substitute(value, side.values), definitions)


def _most(value: Dim) -> float:
    """An upper bound that sees through `min` and `max`, as in `n - max(n - 4, 0)`."""
    terms = terms_of(value) if isinstance(value, Expr) else {}
    extremes = [(c, fs[0]) for fs, c in terms.items() if len(fs) == 1 and fs[0].op in ("min", "max")]
    if not extremes or len(extremes) > _MOST_EXTREMES:
        return upper(value)  # type: ignore[no-any-return]
    coefficient, extreme = max(extremes, key=lambda term: term[1].depth)
    bounds = [_most(value + coefficient * (operand - extreme)) for operand in extreme.args]
    return min(bounds) if (extreme.op == "min") == (coefficient > 0) else max(bounds)


def _given(comparisons: list[Expr], symbol: Expr, value: Dim) -> Any:
    """`value`, with `symbol` in the range that the comparisons leave it. If there is none, less than any number."""
    ends = [(symbol.lo, symbol.hi), *(solved(comparison, symbol) for comparison in comparisons)]
    lo, hi = max(lo for lo, _ in ends), min(hi for _, hi in ends)
    return shapes.substitute(value, {symbol: shapes.symbol(symbol.text, lo, hi)}) if lo <= hi else -math.inf


class Turn(NamedTuple):
    """What a trial of the body has shown."""

    goes_on: Condition
    guards: tuple[Condition, ...]
    definitions: Definitions


def _values(after: Dim, turn: Turn) -> list[Dim]:
    """What it is on each path, unless there are too many."""
    values = [value for _, value in islice(_cases((), after, turn.definitions), _MOST_CASES + 1)]
    return values if len(values) <= _MOST_CASES else [after]


def gain(after: Dim, turn: Turn, unbounded: set[Expr]) -> int:
    """The most by which a turn multiplies those symbols. Over 1, a few turns pass 64 bits."""
    sums = [terms_of(value) for value in _values(after, turn) if isinstance(value, Expr)]
    gains = [sum(abs(c) for factors, c in terms.items() if unbounded & symbols_in(factors)) for terms in sums]
    return max(gains, default=0)


@dataclass
class Limit:
    """How far a quantity can go in one direction. All numbers here are multiplied by `sign`."""

    sign: int
    first: Dim
    ceiling: float = math.inf  # What its nature allows: a size is not negative.
    bound: float | None = None
    guess: float | None = None  # Where a quantity that neither grows steadily nor is reset may come to rest.
    widenings: int = 0

    @property
    def start(self) -> float:
        return upper(self.sign * self.first)  # type: ignore[no-any-return]

    @property
    def tried(self) -> float:
        """Its end of the range in a trial."""
        known = self.bound if self.bound is not None else self.guess
        return min(self.start + WIDE if known is None else known, self.ceiling)

    def _step(self, before: Expr, after: Dim, comparisons: list[Expr] | None = None) -> float:
        """The most that it changes. Sizes from data hide how they relate to it, but not how their bounds do."""
        by_bounds = _most(self.sign * after) - self.tried
        exact = _most(_given(comparisons or [], before, self.sign * (after - before)))
        return min(exact, by_bounds) if abs(by_bounds) < _NEAR and self.tried > self.start + _NEAR else exact

    def _allowed(self, before: Expr, comparisons: list[Expr]) -> float:
        ends = [solved(comparison, before)[self.sign > 0] * self.sign for comparison in comparisons]
        nearest: float = min([*ends, self.ceiling])
        return nearest if nearest < self.start + _NEAR else math.inf

    def _by_tests(self, before: Expr, after: Dim, turn: Turn) -> float:
        """As in `while len(tokens) < 20`, or after an assertion."""

        def end(comparisons: list[Expr], value: Dim) -> float:
            step = self._step(before, value, comparisons)
            return min(self._allowed(before, comparisons) + step, _most(self.sign * value)) if step > 0 else self.start

        def reach(conditions: Sequence[Condition]) -> float:
            cases = list(islice(_cases(conditions, after, turn.definitions), _MOST_CASES + 1))
            return max([self.start, *starmap(end, cases)]) if len(cases) <= _MOST_CASES else math.inf

        return min(reach(turn.guards), reach([turn.goes_on, *turn.guards]) + max(self._step(before, after), 0))

    def most_turns(self, opposite: "Limit", before: Expr, after: Dim, turn: Turn) -> float:
        """Finite if it moves this way on every turn but the last, and only so far."""
        cases = list(islice(_cases([turn.goes_on, *turn.guards], after, turn.definitions), _MOST_CASES + 1))
        if not cases or len(cases) > _MOST_CASES:
            return math.inf if cases else 1
        least_step = min(-opposite._step(before, value, comparisons) for comparisons, value in cases)
        distance = max(self._allowed(before, comparisons) for comparisons, _ in cases) + opposite.start
        return max(distance // least_step + 2, 1) if least_step >= 1 and distance < math.inf else math.inf

    def _never_advances(self, before: Expr, after: Dim, turn: Turn) -> bool:
        return all(_most(self.sign * (value - before)) <= 0 for value in _values(after, turn))

    def _by_steps(self, before: Expr, after: Dim, turn: Turn, turns: float) -> float:
        """On each path it is either set afresh, or moved from where it was."""
        base, step = self.start, 0.0
        for value in _values(after, turn):
            if (reached := _most(self.sign * value)) < self.start + _NEAR:
                base = max(base, reached)
            else:
                step = max(step, self._step(before, value))
        return base + step * turns if step else base

    def learn(self, before: Expr, after: Dim, turn: Turn, turns: float) -> None:
        reached = _most(self.sign * after)
        if self.guess is not None:
            self.widenings += 1
            self.bound = self.guess if reached <= self.guess else None
            self.guess = reached if self.widenings < _MOST_WIDENINGS and reached < self.start + _NEAR else None
            return
        bound = min(max(self.start, reached), self._by_steps(before, after, turn, turns))
        bound = min(bound, self._by_tests(before, after, turn))
        if bound >= self.start + _NEAR:
            self.guess = self.start if reached < self.tried and not self.widenings else None
        elif bound == self.start < reached and not self._never_advances(before, after, turn):
            self.guess = bound  # A size from data may hide that it is sometimes set to a larger number.
        else:
            self.bound = bound


class Quantity:
    """An integer that a loop carries, or the size of a carried tensor along `axis`."""

    def __init__(self, position: int, axis: int | None, first: Dim) -> None:
        self.position, self.axis = position, axis
        self.down, self.up = Limit(-1, first, math.inf if axis is None else 0), Limit(1, first)

    @property
    def is_known(self) -> bool:
        return self.down.bound is not None and self.up.bound is not None

    @property
    def tried(self) -> tuple[float, float]:
        return -self.down.tried, self.up.tried

    @property
    def range(self) -> tuple[float, float]:
        down, up = (limit.ceiling if limit.bound is None else limit.bound for limit in (self.down, self.up))
        return -min(down, self.down.ceiling), up

    def most_turns(self, before: Expr, after: Dim, turn: Turn) -> float:
        return min(a.most_turns(b, before, after, turn) for a, b in ((self.up, self.down), (self.down, self.up)))

    def learn(self, before: Expr, after: Dim, turn: Turn, turns: float) -> None:
        for limit in (self.down, self.up):
            if limit.bound is None and limit.start < math.inf:
                limit.learn(before, after, turn, turns)
