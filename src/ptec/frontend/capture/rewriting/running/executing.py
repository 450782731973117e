"""Running the statements of a rewritten function."""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch

from ptec.frontend.capture.rewriting.python import statements as kinds
from ptec.frontend.capture.rewriting.python.source import described
from ptec.frontend.capture.rewriting.python.statements import Body, Exit, Live, Statement
from ptec.frontend.capture.rewriting.running.forms import Choice, choice, chosen, options
from ptec.frontend.capture.rewriting.running.heap import Place
from ptec.frontend.capture.rewriting.running.joining import Variables
from ptec.frontend.capture.rewriting.running.loops import Turns, end_exits, goes_on, repeat, unless_exited
from ptec.frontend.capture.rewriting.running.paths import choose_in, explore
from ptec.frontend.capture.rewriting.running.sequences import is_varying, items_of
from ptec.frontend.capture.rewriting.running.small import compared
from ptec.frontend.capture.rewriting.running.trace import ACTIVE, active
from ptec.frontend.capture.rewriting.stops import Certain


class Returned(NamedTuple):
    value: Any


def truth(value: Any) -> Any:
    """As `bool`, but symbolic where the value is."""
    if ACTIVE.get() is None:
        return bool(value)
    if isinstance(value, torch.Tensor):
        if not active().decide(value.numel() == 1):
            raise Certain("Boolean value of a tensor without exactly one element is ambiguous")
        return value.bool().item()
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return compared(value, operator.ne, 0)
    return value if isinstance(value, torch.SymBool) else bool(value)


def for_each(iterable: Any, step: Callable[[Any], Any], variables: Variables, live: Live | None) -> None:
    is_rollable = ACTIVE.get() and (is_varying(iterable) or isinstance(iterable, range | torch.Tensor))
    if is_rollable and (items := items_of(iterable)) is not None:
        repeat(Turns(items.length, lambda index: step(items.item(index)), variables, live))
        return
    turns = Turns(None, step, variables, live)
    for item in iterable:
        unless_exited(variables, live, partial(turns.run, item))
        if goes_on(variables.exit.get()) is False:
            break


class _Call:
    def __init__(self, body: Body, pieces: Sequence[Callable[..., Any]], cells: FunctionType) -> None:
        self._body, self._pieces = body, pieces
        by_name = dict(zip(cells.__code__.co_freevars, cells.__closure__ or (), strict=True))
        self._places = {name: Place(cell) for name, cell in by_name.items() if name in body.variables}
        others = [cell for name, cell in by_name.items() if name not in body.variables]
        self._variables = Variables({place: name for name, place in self._places.items()}, others=others)
        self._exit = self._variables.exit

    def result(self) -> Any:
        self.block(self._body.statements)
        if any(isinstance(self._places[name].get(), Choice) for name in self._body.captured & self._places.keys()):
            choose_in([self._places[name] for name in sorted(self._body.captured & self._places.keys())])
        ways = options(self._exit.get())
        return choice([(condition, way.value if isinstance(way, Returned) else None) for condition, way in ways])

    def block(self, statements: Sequence[Statement]) -> None:
        for at, statement in enumerate(statements):
            if self._exit.get() is not Exit.NONE:
                unless_exited(self._variables, statements[-1].live, partial(self.block, statements[at:]))
                return
            self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        if isinstance(statement, kinds.Jump):
            self._exit.put(statement.exit)
            return
        if trace := ACTIVE.get():
            trace.line = described(self._body.filename, statement.line)
        names = (statement.reads | self._body.captured) & self._places.keys()

        def run() -> None:
            choose_in([self._places[name] for name in sorted(names)])
            self._dispatch(statement)

        explore(run, self._variables, statement.live)

    def _dispatch(self, statement: Statement) -> None:
        match statement:
            case kinds.Return():
                self._exit.put(Returned(self._piece(statement)()))
            case kinds.If():
                self._if(statement)
            case kinds.Loop():
                self._loop(statement)
            case kinds.Compound():
                self._piece(statement)(partial(self._part, statement))
            case _:
                self._piece(statement)()

    def _piece(self, statement: Statement) -> Callable[..., Any]:
        assert statement.piece is not None
        return self._pieces[statement.piece]

    def _if(self, statement: kinds.If) -> None:
        """The test is a statement of its own, so that it is not run again for the other side."""
        condition = chosen(explore(lambda: truth(self._piece(statement)()), self._variables))

        def side() -> None:
            is_true = condition if isinstance(condition, bool) else active().decide(condition, statement.line)
            self.block(statement.body if is_true else statement.otherwise)

        side() if isinstance(condition, bool) else explore(side, self._variables, statement.live)

    def _loop(self, loop: kinds.Loop) -> None:
        if loop.assign is None:
            repeat(Turns(None, lambda _: self.block(loop.body), self._variables, loop.turn))
        else:
            self._for(loop, self._pieces[loop.assign])
        end_exits(self._variables, Exit.DONE)
        if not loop.otherwise:
            end_exits(self._variables, Exit.BREAK)
            return
        # A `break` within the `else` belongs to an outer loop, so this loop's own goes by another name.
        self._exit.put(choice([(c, Exit.DONE if way is Exit.BREAK else way) for c, way in options(self._exit.get())]))
        unless_exited(self._variables, loop.live._replace(on_done=loop.live.after), partial(self.block, loop.otherwise))
        end_exits(self._variables, Exit.DONE)

    def _for(self, loop: kinds.Loop, assign: Callable[[Any], None]) -> None:
        iterable = self._piece(loop)()

        def step(item: Any) -> None:
            assign(item)
            self.block(loop.body)

        for_each(iterable, step, self._variables, loop.turn)
        is_shared = loop.is_over_a_variable and hasattr(type(iterable), "__next__") and not is_varying(iterable)
        if is_shared and isinstance(self._exit.get(), Choice):
            active().refuse("the loop may leave an iterator part spent. Loop over a list of its items instead.")

    def _part(self, compound: kinds.Compound, number: int) -> None:
        if number != compound.final:
            self.block(compound.blocks[number])
            return
        pending = self._exit.get()
        self._exit.put(Exit.NONE)
        self.block(compound.blocks[number])
        if isinstance(self._exit.get(), Choice):
            active().refuse("`finally` is left under a condition that depends on data. Move that out of it.")
        if self._exit.get() is Exit.NONE:
            self._exit.put(pending)


def call(body: Body, pieces: Sequence[Callable[..., Any]], cells: FunctionType) -> Any:
    """What each rewritten function does."""
    trace = ACTIVE.get()
    if trace is None:
        return _Call(body, pieces, cells).result()
    line, frame = trace.line, sys._getframe(1)
    result = _Call(body, pieces, cells).result()
    if isinstance(result, Choice) and not trace.is_outermost(frame):
        trace.demand_rewriting(beyond=frame)
        result = chosen(result)
    trace.line = line or trace.line
    return result
