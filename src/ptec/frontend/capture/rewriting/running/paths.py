"""Running a statement once for each way that its symbolic tests can go, and joining the outcomes.

A test opens a branch and is taken for true. When the statement ends, Python's objects are put back, and it is run
again, inside the branch's other side, with that test taken for false.
"""

import dis
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from types import CellType
from typing import Any, NamedTuple

import sympy
import torch

from ptec.frontend.capture.rewriting.graph.blocks import Block, Branch, Check
from ptec.frontend.capture.rewriting.python.source import catches_errors, described, is_authors, is_models
from ptec.frontend.capture.rewriting.python.statements import Exit, Live
from ptec.frontend.capture.rewriting.running.forms import Choice, choice, chosen, options
from ptec.frontend.capture.rewriting.running.heap import Heap, Place, is_same
from ptec.frontend.capture.rewriting.running.joining import Changes, Join, Sample, Variables, new_tensors, within
from ptec.frontend.capture.rewriting.running.layout import Outside, Unread
from ptec.frontend.capture.rewriting.running.trace import ACTIVE, Decision, Fork, Path, Trace, active
from ptec.frontend.capture.rewriting.stops import Certain

_MOST_PATHS = 300
_RAISES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])
_OF_A_WRONG_KIND = (TypeError, AttributeError, NameError)


class Failure(NamedTuple):
    error: Exception


class _Raised(NamedTuple):
    """The statement around this one raises it again, on a path of its own, and so on up to the `try`."""

    error: Exception


def _is_deliberate(error: Exception) -> bool:
    """Whether the model's own `raise`, `assert` or `torch._check` made it."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    code = frame.f_code
    if code.co_name in ("_check_with", "_assert"):
        return is_models(traceback.extract_tb(error.__traceback__)[-3].filename)
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return is_models(code.co_filename) and last is not None and code.co_code[last.tb_lasti] in _RAISES


def _message(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_authors(frame.filename)] or frames
    words = " ".join(argument for argument in error.args if isinstance(argument, str))
    if isinstance(error, AssertionError) and not words:
        words = own[-1].line or ""
    place = described(own[-1].filename, own[-1].lineno or 0).partition(" ")[0]
    return f"the model raises {type(error).__name__} at {place}: {words}".removesuffix(": ")


def _refuse_moved_streams(trace: Trace, heap: Heap) -> None:
    if (stream := heap.moved_stream() or trace.shared.moved_stream()) is not None:
        trace.refuse(
            f"a {type(stream).__name__} is written or advanced under a condition or in a loop that depends on data or "
            "on a dynamic size. A compiled model cannot do that. Move it out of the model."
        )


def put_all(changes: Changes, variables: Variables) -> None:
    """We learn of each read of a variable or of a module's attribute. A Choice in any other place is made at once."""
    for place, value in changes.items():
        is_watched = variables.owns(place) or id(place.holder) in active().attributes
        if isinstance(value, Choice) and not is_watched:
            value = chosen(value)
            active().choosing += 1
        place.put(value)


class _Exploration:
    def __init__(self, trace: Trace, run: Callable[[], Any], variables: Variables, live: Live | None) -> None:
        self._trace, self._run, self._variables, self._live = trace, run, variables, live
        self._line = trace.line
        self.result = Place(CellType())
        self.heap = Heap([self.result.holder, *variables.roots], trace.shared)
        self._count = 0

    def _run_once(self, path: Path) -> Exception | None:
        trace, choosing = self._trace, self._trace.choosing
        watched = trace.plan.watched
        before = watched and watched.get()
        trace.paths.append(path)
        try:
            with path.sides:
                self.result.put(self._run())
                trace.line = self._line
                if trace.depth:
                    _refuse_moved_streams(trace, self.heap)
                if watched and trace.depth and not is_same(before, watched.get()):
                    trace.writing_line = trace.writing_line or trace.line
        except Exception as error:  # The model's own code runs here, and may raise anything.
            if not path.forks and not path.forced:
                raise
            return self._judged(error)
        finally:
            trace.paths.pop()
            trace.line, trace.choosing = self._line, choosing
        return None

    def _judged(self, error: Exception) -> Exception | None:
        """An error that eager raises too becomes a guard, unless the model may catch it. Any other is tracing's."""
        trace = self._trace
        is_of_a_wrong_kind = trace.choosing and isinstance(error, _OF_A_WRONG_KIND)
        if not (isinstance(error, Certain) or is_of_a_wrong_kind or _is_deliberate(error)):
            trace.errors += [error] * (error not in trace.errors)
        elif any(map(catches_errors, trace.frames())):
            self.result.put(_Raised(error))
            self._variables.exit.put(Unread.VALUE)
            return None
        return error

    def ended(self, outcome: Changes | Failure) -> tuple[Any, Changes]:
        self.heap.restore()
        if isinstance(outcome, Failure):
            raise outcome.error
        return outcome.pop(self.result), outcome

    def follow(self, forced: list[Decision]) -> Changes | Failure | None:
        """None if the first run made no open test, and so needs no joining."""
        self._count += 1
        if self._count > _MOST_PATHS:
            self._trace.refuse(f"the statement has over {_MOST_PATHS} paths. Give its tests statements of their own.")
        path = Path(self._trace.recorder.last_node, forced)
        error = self._run_once(path)
        if not path.forks and not forced:
            return None
        outcome = Failure(error) if error else self.heap.changes()
        for fork in reversed(path.forks):
            with nullcontext() if fork is path.forks[0] else within(fork.parent):
                self.heap.restore()
                with self._trace.region(fork.sides[1]):
                    other = self.follow(fork.other_way)
                assert other is not None
                outcome = self._merged(fork, outcome, other)
        return outcome

    def _merged(self, fork: Fork, then: Changes | Failure, otherwise: Changes | Failure) -> Changes | Failure:
        if isinstance(otherwise, Failure):
            return then if isinstance(then, Failure) else self._guarded(fork, 0, then, otherwise)
        if fork.follows_a_write:
            self._trace.refuse(
                "the statement changes a tensor in place, and then tests data or a dynamic size in a way that needs "
                "the whole statement twice. Put the change and the test in statements of their own."
            )
        return (
            self._guarded(fork, 1, otherwise, then)
            if isinstance(then, Failure)
            else self._joined(fork, then, otherwise)
        )

    def _guarded(self, fork: Fork, side: int, changes: Changes, failure: Failure) -> Changes:
        """The call fails on the other side, so this one needs no branch."""
        recorder = self._trace.recorder
        condition: Any = torch.sym_not(fork.condition) if side else fork.condition
        [node] = recorder.nodes_of([condition])
        recorder.add(Check(node, _message(failure.error), fork.node.meta))
        recorder.add(fork.sides[side])
        recorder.assume(sympy.Not(fork.condition.node.expr) if side else fork.condition.node.expr)
        return changes

    def _joined(self, fork: Fork, *outcomes: Changes) -> Changes:
        recorder = self._trace.recorder
        samples = list(map(Sample, outcomes, fork.sides))
        outside = Outside(recorder, fork.older, self.heap.has)
        join = Join(samples, self.heap, outside, self._variables, self._live, fork.condition)
        for number, side in enumerate(fork.sides):
            with within(side):
                side.results = recorder.nodes_of(join.packed(number))
        outputs: list[Any] = []
        bodies: list[Block] = list(fork.sides)
        site = fork.other_way[-1].site
        test = "" if site is None else "whole" if isinstance(site, int) else "part"
        recorder.add(Branch(fork.node.args[0], bodies, outputs, fork.node.meta, self._line, test))
        tensors, outputs[:] = new_tensors(join.carried)
        return join.unpacked(iter(tensors))


def outcome_of(run: Callable[[], Any], variables: Variables, live: Live | None = None) -> tuple[Any, Changes]:
    """The result of `run` and its changes, which are taken back. Any of them may be a Choice."""
    exploration = _Exploration(active(), run, variables, live)
    return exploration.ended(exploration.follow([]) or exploration.heap.changes())


def explore(run: Callable[[], Any], variables: Variables, live: Live | None = None) -> Any:
    """The result of `run`, which may be a Choice. Only the variables that are `live` are carried."""
    trace = ACTIVE.get()
    if trace is None:  # Another thread has called a rewritten function.
        return run()
    exploration = _Exploration(trace, run, variables, live)
    if (outcome := exploration.follow([])) is None:
        return exploration.result.get()
    result, changes = exploration.ended(outcome)
    put_all(changes, variables)
    for condition, option in options(result):
        if isinstance(option, _Raised) and trace.decide(condition):
            variables.exit.put(Exit.NONE)
            raise option.error
    return choice([(condition, option) for condition, option in options(result) if not isinstance(option, _Raised)])


def choose_in(places: list[Place]) -> None:
    """Branches on each that holds a Choice, within the statement that is being explored."""
    for place in places:
        if isinstance(value := place.get(), Choice):
            place.put(chosen(value))
            active().choosing += 1
