"""Warning of a Python test that goes the other way at a small size, if the model then gives another result.

A model that makes no such test costs nothing here. One that does is run at those sizes, beside its graph.
"""

import operator
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import product
from types import CodeType
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ptec import shapes
from ptec.errors import PtecWarning, UnsupportedError
from ptec.frontend.capture.patches.size_tests import Point, SizeTest, noting_size_tests
from ptec.frontend.capture.slices import misjudged_at
from ptec.frontend.capture.trials import Trials, Verdict
from ptec.frontend.graphs import all_nodes, input_nodes
from ptec.frontend.origins import origin_of
from ptec.frontend.squeezes import is_squeeze, named_sizes, note_trial
from ptec.frontend.symbolic import Symbols, holds_from_two, range_of
from ptec.ir import Input

_NOTE = "ptec_small_sizes"
_MOST_LINES = 3
_MOST_COMBINED = 4


class _Axis(NamedTuple):
    input: str
    number: int
    size: sympy.Expr


class Finding(NamedTuple):
    """`sizes` holds an input's name, an axis and its size. If not `is_allowed`, only `bounds` can allow those."""

    message: str
    sizes: list[tuple[str, int, int]]
    is_allowed: bool
    codes: list[CodeType]  # Of the functions that make the tests.


class _Sizes:
    """The symbols of a program's inputs, and which values its file will accept for them."""

    def __init__(self, program: ExportedProgram) -> None:
        self.axes: dict[sympy.Symbol, _Axis] = {}
        self.env: Any = None
        for spec, node in input_nodes(program):
            for number, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                if spec.kind is InputKind.USER_INPUT and isinstance(size, torch.SymInt):
                    self.env = size.node.shape_env
                    for symbol in size.node.expr.free_symbols:
                        self.axes.setdefault(symbol, _Axis(spec.arg.name, number, size.node.expr))
        self.example: Point = {symbol: int(self.env.backed_var_to_val[symbol]) for symbol in self.axes}
        self.ranges = {symbol: range_of(program.range_constraints[symbol]) for symbol in self.axes}

    @cached_property
    def _guards(self) -> list[sympy.Basic]:
        symbols, kept = Symbols(), []
        symbols.known = {symbol: shapes.symbol(symbol.name, max(lo, 0), hi) for symbol, (lo, hi) in self.ranges.items()}
        for guard in (self.env.replace(guard.expr) for guard in self.env.guards):
            with suppress(UnsupportedError):
                if not holds_from_two(symbols.convert(guard)):
                    kept.append(guard)
        return kept

    def is_declared(self, point: Point) -> bool:
        return all(self.ranges[symbol][0] <= value for symbol, value in point.items())

    def is_possible(self, point: Point) -> bool:
        """`bounds` may lower a minimum of 2, which is what export reports when it was told none."""
        floors = {symbol: lo for symbol, (lo, _) in self.ranges.items()}
        if any(floors[symbol] != 2 and value < floors[symbol] for symbol, value in point.items()):
            return False
        values = {symbol: sympy.Integer(value) for symbol, value in point.items()}
        try:
            return all(guard.xreplace(values) is not sympy.false for guard in self._guards)
        except ZeroDivisionError:
            return False

    def changes(self, point: Point) -> list[tuple[str, int, int]]:
        changed = [axis for symbol, axis in self.axes.items() if point[symbol] != self.example[symbol]]
        return [(axis.input, axis.number, int(axis.size.subs(dict(point)))) for axis in changed]

    def with_others_small(self, point: Point) -> Iterator[Point]:
        """Tracing never saw the second test of `h == 1 and w == 1`, nor any other on the path that it did not take."""
        others = [symbol for symbol, value in point.items() if value == self.example[symbol]]
        if len(others) >= _MOST_COMBINED:
            yield from (point, {**point, **dict.fromkeys(others, 1)})
            return
        small = (1, 0) if len(others) == 1 else (1,)
        for values in product(*((point[symbol], *small) for symbol in others)):
            yield {**point, **dict(zip(others, values, strict=True))}

    def turning_points(self, test: SizeTest) -> list[Point]:
        if test.env is self.env:
            return test.turning_points(self.example)
        # The body of a `cond` is traced with symbols of its own, any of which may stand for any of ours.
        own = {symbol: int(value) for symbol, value in test.env.backed_var_to_val.items() if value.is_Integer}
        is_turned = test.turning_points(own)
        return [{**self.example, symbol: value} for value in (1, 0) for symbol in self.axes] if is_turned else []


def _where(sizes: list[tuple[str, int, int]]) -> str:
    return " and ".join(f"{name}.shape[{axis}] is {size}" for name, axis, size in sizes)


def _message(tests: Iterable[SizeTest], sizes: list[tuple[str, int, int]], verdict: Verdict) -> str:
    lines = ", ".join(list(dict.fromkeys(test.line for test in tests))[:_MOST_LINES])
    size = max(size for *_, size in sizes)
    outcome = {Verdict.DIFFERENT: "and gives another result", Verdict.REJECTED: "where the model raises an error"}
    return (
        f"The test at {lines} goes the other way for a size of {size} ({_where(sizes)}), but the file always takes "
        f"the example's path, {outcome.get(verdict, 'and may give another result')}. "
        f"Give the Dim min={max(size + 1, 2)}, or use torch.cond."
    )


class SmallSizes:
    def __init__(self) -> None:
        self._tests: dict[SizeTest, None] = {}

    def watching(self) -> AbstractContextManager[None]:
        """Around one export."""
        self._tests.clear()
        return noting_size_tests(self._tests)

    def _suspects(self, sizes: _Sizes) -> dict[tuple[int, ...], list[SizeTest]]:
        """Each point to try, with the tests that turn there.

        Installed libraries take shortcuts, as for a single token, and their models are large. They get fewer trials.
        """
        suspects: dict[tuple[int, ...], list[SizeTest]] = {}
        for test in self._tests:
            for turning in sizes.turning_points(test):
                points = [turning] if test.is_installed else sizes.with_others_small(turning)
                for point in filter(sizes.is_possible, points):
                    if sizes.is_declared(point) or not test.is_installed:
                        suspects.setdefault(tuple(point[symbol] for symbol in sizes.axes), []).append(test)
        return suspects

    def open_branches(self, program: ExportedProgram) -> list[SizeTest]:
        """The tests in the user's own code that turn at a size which the file takes. No trial proves them harmless."""
        sizes = _Sizes(program)
        suspects = self._suspects(sizes) if sizes.axes else {}
        allowed = (tests for at, tests in suspects.items() if sizes.is_declared(dict(zip(sizes.axes, at, strict=True))))
        return [test for tests in allowed for test in tests if test.is_branch and not test.is_installed]

    def findings(self, model: torch.nn.Module, program: ExportedProgram, args: Any, kwargs: Any) -> list[Finding]:
        sizes = _Sizes(program)
        suspects = self._suspects(sizes) if sizes.axes else {}
        squeezes = {node: points for node in program.graph.nodes if (points := _squeezed_at(node, sizes))}
        if not suspects and not squeezes:
            return []
        trials = Trials(model, program, args, kwargs)
        _try_squeezes(trials, squeezes, sizes.example)
        found: list[Finding] = []
        reported: set[SizeTest] = set()
        for values in sorted(suspects, key=lambda values: (min(values), sum(values)), reverse=True):
            point = dict(zip(sizes.axes, values, strict=True))
            own = [test for test in suspects[values] if not test.is_installed]
            tests = own or suspects[values]
            if reported.issuperset(tests) or not (verdict := _fault(trials, point, sizes.example, own)):
                continue
            changes = sizes.changes(point)
            codes = [test.code for test in tests if test.code]
            found.append(Finding(_message(tests, changes, verdict), changes, sizes.is_declared(point), codes))
            if sizes.is_declared(point):
                reported.update(tests)
        return found


def _squeezed_at(node: fx.Node, sizes: _Sizes) -> list[Point]:
    """Where a squeeze drops an axis that the file keeps. Sizes from data cannot be chosen, and so are not tried."""
    if not is_squeeze(node) or node.target._schema.is_mutable:  # type: ignore[union-attr]
        return []
    dynamic = [size.node.expr for size in named_sizes(node).values() if isinstance(size, torch.SymInt)]
    if not all(size.free_symbols <= sizes.axes.keys() for size in dynamic):
        return []
    tests = [SizeTest(operator.eq, size, sympy.Integer(1), True, sizes.env, "", None) for size in dynamic]
    turning = [point for test in tests for point in test.turning_points(sizes.example)]
    points = [point for first in turning for point in sizes.with_others_small(first) if all(point.values())]
    return list(filter(sizes.is_possible, points))


def _try_squeezes(trials: Trials, squeezes: dict[fx.Node, list[Point]], example: Point) -> None:
    """A difference may have another cause. The graph then decides, unless only Python has read the result."""
    for node, points in squeezes.items():
        if all(trials.verdict(point, thorough=True) is Verdict.SAME for point in points):
            note_trial(node, shows=False)
        elif not node.users and trials.agree_on(example):
            note_trial(node, shows=True)


def _fault(trials: Trials, point: Point, example: Point, own: list[SizeTest]) -> Verdict | None:
    """What to warn of. INVALID says that the model cannot be compared with its graph, even at the example's sizes."""
    verdict = trials.verdict(point, thorough=bool(own))
    if verdict is Verdict.SAME or (verdict is not Verdict.DIFFERENT and not own):
        return None
    if trials.agree_on(example):
        return None if verdict is Verdict.INVALID else verdict
    return Verdict.INVALID if any(test.is_branch for test in own) else None


def slice_findings(model: torch.nn.Module, program: ExportedProgram, args: Any, kwargs: Any) -> list[Finding]:
    """Where the model's results show that Python has read a length which export got wrong."""
    sizes = _Sizes(program)
    lines: dict[tuple[int, ...], dict[str, None]] = {}
    for node in all_nodes(program.graph_module):
        for point in filter(sizes.is_possible, misjudged_at(node, sizes.example)):
            lines.setdefault(tuple(point.values()), {})[origin_of(node).line] = None
    if not lines:
        return []
    trials, found = Trials(model, program, args, kwargs), []
    for values in sorted(lines, key=lambda values: (min(values), sum(values)), reverse=True):
        point = dict(zip(sizes.example, values, strict=True))
        if trials.verdict(point, thorough=False) is not Verdict.DIFFERENT or not trials.agree_on(sizes.example):
            continue
        changes = sizes.changes(point)
        message = (
            f"The slice at {', '.join(list(lines[values])[:_MOST_LINES])} is cut short where {_where(changes)}, but "
            "export gives Python its length as if it were not, so the file fails or gives another result there. "
            f"Give the Dim min={max(size for *_, size in changes) + 1}."
        )
        found.append(Finding(message, changes, sizes.is_declared(point), []))
        if found[-1].is_allowed:
            break
    return found


def report(program: ExportedProgram, findings: list[Finding]) -> None:
    """What only `bounds` can bring about is noted in the program, where it outlasts saving."""
    for finding in findings:
        if finding.is_allowed:
            warnings.warn(finding.message, PtecWarning, stacklevel=4)
        else:
            program.graph_module.meta.setdefault("custom", {}).setdefault(_NOTE, []).append(list(finding[:2]))


def warn_if_bounds_allow(program: ExportedProgram, inputs: list[Input]) -> None:
    by_name = {entry.name: entry for entry in inputs}
    for message, sizes in program.graph_module.meta.get("custom", {}).get(_NOTE, ()):
        if all(name in by_name and shapes.lower(by_name[name].shape[axis]) <= size for name, axis, size in sizes):
            warnings.warn(message, PtecWarning, stacklevel=2)
            return
