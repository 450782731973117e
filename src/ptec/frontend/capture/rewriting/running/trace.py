"""One attempt to trace a model, and the decisions that its statements make on symbolic conditions."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice, takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ptec.frontend.capture.rewriting.graph.blocks import Block, Check
from ptec.frontend.capture.rewriting.graph.recording import Recorder
from ptec.frontend.capture.rewriting.graph.sizes import conjuncts
from ptec.frontend.capture.rewriting.graph.writes import changes_older_tensor
from ptec.frontend.capture.rewriting.python.source import described, frames_from, has_source, is_authors, is_models
from ptec.frontend.capture.rewriting.python.swapping import Rewritten
from ptec.frontend.capture.rewriting.running.heap import Heap, Place, Special, is_same
from ptec.frontend.capture.rewriting.stops import Again, Refusal, Stop

_MOST_FORKS = 4000


@dataclass
class Plan:
    """What earlier attempts have found out."""

    rewritten: Rewritten
    # Paths that leave different constants, or different tensors from before them, then stay apart.
    keeps_apart: bool = False
    rewrites_readers: bool = False  # Each function that calls `item`.
    watched: Place | None = None  # It is changed where it must not be.


class Decision(NamedTuple):
    site: Any
    answer: bool
    is_open: bool  # The other answer is possible too.


class Fork(NamedTuple):
    condition: torch.SymBool
    node: fx.Node
    parent: Block
    sides: tuple[Block, Block]
    older: set[sympy.Symbol]
    other_way: list[Decision]
    follows_a_write: bool


@dataclass
class Path:
    """One run of a statement. It repeats the `forced` decisions, and takes every further one for true."""

    start: fx.Node
    forced: list[Decision]
    made: list[Decision] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)
    sides: ExitStack = field(default_factory=ExitStack)


class Trace:
    def __init__(self, plan: Plan, shared: Heap, line: str) -> None:
        self.plan, self.shared = plan, shared
        self._outermost: FrameType | None = None
        self.recorder = Recorder(lambda: self.line)
        self.attributes: set[int] = set()  # The ids of the modules' dictionaries.
        self.writing_line = ""  # The first that changes the place which the plan watches.
        self.paths: list[Path] = []
        self.line = line
        self.forgotten = False  # Whether a changed attribute was put back unseen.
        self.depth = 0  # Of the branches and loops that are open.
        self.constructs = 0
        self.choosing = 0  # How many open branches are on what kind of value a variable holds.
        # Errors on some path. They are forgiven if they arose in a loop's body before its types had settled.
        self.errors: list[Exception] = []
        self.optional_indices: set[sympy.Symbol] = set()  # Of the loops that could be unrolled instead.
        self.suspects: list[CodeType] = []  # Functions that made PyTorch fix a size, or ask for data.
        self.warnings: dict[str, None] = {}
        self.stop: Stop | None = None  # In case a bare `except` swallows it.

    def frames(self, beyond: FrameType | None = None) -> list[FrameType]:
        """The model's, from the innermost.

        No local may hold this frame. The cycle would keep tensors alive, and export would lose track of them.
        """
        if self._outermost is None:
            return []
        outwards = frames_from(beyond.f_back if beyond else sys._getframe(1))
        inner = takewhile(lambda frame: frame is not self._outermost, outwards)
        return [frame for frame in inner if is_models(frame.f_code.co_filename)]

    def call_model(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._outermost = sys._getframe()
        try:
            return forward(*args, **kwargs)
        finally:
            self._outermost = None

    def end(self, stop: Stop) -> NoReturn:
        self.stop = stop
        raise stop

    def warn(self, message: str) -> None:
        self.warnings[f"At {self.line}: {message}"] = None

    def refuse(self, message: str) -> NoReturn:
        self.end(Refusal(f"At {self.line}: {message}"))

    def is_outermost(self, frame: FrameType) -> bool:
        return frame.f_back is self._outermost

    def demand_rewriting(self, *, of_layers: bool = False, beyond: FrameType | None = None) -> None:
        """Starts again if the innermost function that can be rewritten has not been."""
        for frame in self.frames(beyond):
            code = frame.f_code
            if self.plan.rewritten.owns(code):
                return
            if not (of_layers or is_authors(code.co_filename)):
                continue
            if self.plan.rewritten.add(code):
                self.end(Again())
            if not has_source(code):
                self.line = described(code.co_filename, frame.f_lineno)
                self.refuse(
                    f"{code.co_name} tests a tensor's values or a dynamic size, but its source cannot be read, or has "
                    "changed since it was imported. Define it in a file, and import that afresh."
                )

    def suspect(self) -> None:
        """In case the trace fails: the function that called an operator may have given it a symbolic flag."""
        codes = (frame.f_code for frame in self.frames() if is_authors(frame.f_code.co_filename))
        self.suspects += islice(codes, 1)

    def demand_rewriting_of_all(self) -> None:
        """For a list that one of them has made."""
        codes = [frame.f_code for frame in self.frames() if is_authors(frame.f_code.co_filename)]
        if any([self.plan.rewritten.add(code) for code in codes]):  # noqa: C419 (each is to be added)
            self.end(Again())

    def here(self) -> str:
        """The line that is running, which may lie in a function that is not rewritten."""
        frame = next((frame for frame in self.frames() if is_authors(frame.f_code.co_filename)), None)
        is_plain = frame is not None and not self.plan.rewritten.owns(frame.f_code)
        return described(frame.f_code.co_filename, frame.f_lineno) if frame and is_plain else self.line

    @contextmanager
    def region(self, block: Block, condition: sympy.Basic = sympy.true) -> Iterator[None]:
        """Code that may run no times, or many."""
        if not self.depth:
            self.shared.renew()
        before = self.shared.changes() if self.depth else {}
        self.depth += 1
        try:
            with self.recorder.inside(block):
                self.recorder.assume(condition)
                yield
            self._refuse_shared_changes(before)
        finally:
            self.depth -= 1

    def _refuse_shared_changes(self, before: dict[Place, Any]) -> None:
        """One more trace finds the line that makes the change."""
        after = self.shared.changes()
        changed = (place for place in before | after if not is_same(before.get(place, self), after.get(place, self)))
        if (place := next(changed, None)) is None:
            return
        if self.plan.watched is None:
            self.plan.watched = place
            self.end(Again())
        self.line = self.writing_line or self.line
        name = f"the {type(place.holder).__name__}" if place.key is Special.WHOLE else repr(place.key)
        self.refuse(
            f"{name}, which a global, a class or a closure holds, is changed under a condition or in a loop that "
            "depends on data or on a dynamic size. A file cannot do that. Keep it in a variable or in an attribute."
        )

    def is_two_sided(self, condition: torch.SymBool) -> bool:
        """Whether there are sizes to trace each side with."""
        expr = condition.node.expr
        return all(self.recorder.example_where(side) is not None for side in (expr, sympy.Not(expr)))

    def settled(self, condition: bool | torch.SymBool, *, leaves_small_sizes: bool = False) -> bool | None:
        """The answer, if there can be only one at the sizes that can be traced."""
        if isinstance(condition, bool):
            return condition
        for answer, claim in ((True, condition), (False, torch.sym_not(condition))):
            if statically_known_true(claim):
                return answer
        if not self.recorder.sizes.is_of_inputs(condition.node.expr) or self.is_two_sided(condition):
            return None
        answer = bool(self.recorder.sizes.typically(condition.node.expr))
        if leaves_small_sizes and self._turns_when_small(condition, answer):
            return answer
        return bool(condition.node.guard_bool("", 0))  # The search may have missed a size, so this is checked.

    def decide(self, condition: bool | torch.SymBool, site: Any = None) -> bool:
        if isinstance(condition, bool):
            return condition
        path = self.paths[-1]
        if len(path.made) < len(path.forced):
            decision = self._repeat(path.forced[len(path.made)], condition, site)
        elif (answer := self.settled(condition, leaves_small_sizes=True)) is None:
            decision = self._fork(path, exact(condition), site)
        elif self._turns_when_small(condition, answer):
            decision = self._fork(path, opaque(condition), site)
        else:
            decision = Decision(site, answer, is_open=False)
        path.made.append(decision)
        return decision.answer

    def _turns_when_small(self, condition: torch.SymBool, answer: bool) -> bool:
        expr = condition.node.expr
        return self.recorder.sizes.fails_when_small(expr if answer else sympy.Not(expr), self.recorder.assumed)

    def _repeat(self, decision: Decision, condition: torch.SymBool, site: Any) -> Decision:
        if decision.site != site:
            self.refuse("the statement does not make the same tests each time. Give each test an `if` of its own.")
        if decision.is_open and not _has_floats(condition):
            expr = condition.node.expr
            self.recorder.assume(expr if decision.answer else sympy.Not(expr))
        return decision

    def _fork(self, path: Path, condition: torch.SymBool, site: Any) -> Decision:
        self.constructs += 1
        if self.constructs > _MOST_FORKS:
            self.refuse(f"the model has over {_MOST_FORKS} branches. Use torch.where for some of its tests.")
        recorder, expr = self.recorder, condition.node.expr
        follows_a_write = changes_older_tensor(recorder.nodes_after(path.start))
        other_way = [*path.made, Decision(site, False, is_open=True)]
        node, sides = recorder.hold(condition), (Block(), Block())
        for side, claim in zip(sides, (expr, sympy.Not(expr)), strict=True):
            facts = filter(self._may_bound_an_integer, conjuncts(claim))
            side.items += [Check(fact, "", node.meta, is_needed=False) for fact in facts]
        path.forks.append(Fork(condition, node, recorder.block, sides, recorder.symbols(), other_way, follows_a_write))
        path.sides.enter_context(self.region(sides[0], expr))
        return Decision(site, True, is_open=True)

    def _may_bound_an_integer(self, expr: sympy.Basic) -> bool:
        """As `if n < 100` does for a tensor of `n` elements within it."""
        is_order = isinstance(expr, sympy.Rel) and not isinstance(expr, sympy.Eq | sympy.Ne)
        return is_order and not self.recorder.sizes.is_of_inputs(expr)


def _has_floats(condition: torch.SymBool) -> bool:
    return not all(symbol.is_integer for symbol in condition.node.expr.free_symbols)


def opaque(condition: torch.SymBool) -> Any:
    """The same condition, in a form that PyTorch cannot reason about."""
    return torch.scalar_tensor(condition, dtype=torch.bool).item()  # type: ignore[arg-type]


def exact(condition: torch.SymBool) -> Any:
    """Algebra would simplify a test of floats as if there were no NaN."""
    return opaque(condition) if _has_floats(condition) else condition


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def active() -> Trace:
    trace = ACTIVE.get()
    assert trace
    return trace
