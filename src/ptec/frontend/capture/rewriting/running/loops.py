"""Tracing a loop's body once for all turns.

The body is traced again, on more general values, until what it leaves has the types of what it was given.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import sympy
import torch

from ptec.frontend.capture.rewriting.graph.blocks import Block, Loop
from ptec.frontend.capture.rewriting.python.statements import Exit, Live
from ptec.frontend.capture.rewriting.running.forms import Choice, Condition, both, boxed, choice, either, options
from ptec.frontend.capture.rewriting.running.heap import Heap, Place
from ptec.frontend.capture.rewriting.running.joining import Join, Sample, Variables, new_tensors, within
from ptec.frontend.capture.rewriting.running.layout import Carried, Outside
from ptec.frontend.capture.rewriting.running.paths import explore, outcome_of, put_all
from ptec.frontend.capture.rewriting.running.trace import ACTIVE, active
from ptec.frontend.capture.rewriting.stops import Refusal

_MOST_PASSES = 8
_MOST_FORMS = 6
_MOST_UNROLLED = 16  # Turns of a loop of fixed length that holds a branch.
_GOES_ON = Carried(torch.bool, [], is_number=True)
_INDEX = Carried(torch.int64, [], is_number=True, is_natural=True)


def goes_on(exit: Any) -> Condition:
    found: Condition = False
    for condition, way in options(exit):
        found = either(found, condition) if way is Exit.NONE else found
    return found


def end_exits(variables: Variables, *ended: Exit) -> None:
    ways = options(variables.exit.get())
    variables.exit.put(choice([(c, Exit.NONE if isinstance(way, Exit) and way in ended else way) for c, way in ways]))


def _without_going_on(exit: Any) -> Any:
    return choice([(condition, way) for condition, way in options(exit) if way is not Exit.NONE])


def unless_exited(variables: Variables, live: Live | None, run: Callable[[], Any]) -> None:
    exit = variables.exit.get()

    def on_either_side() -> None:
        if active().decide(goes_on(exit)):
            variables.exit.put(Exit.NONE)
            run()
        else:
            variables.exit.put(_without_going_on(exit))

    if exit is Exit.NONE:
        run()
    elif goes_on(exit) is not False:
        explore(on_either_side, variables, live)


class Turns(NamedTuple):
    """`turn` runs the body, given its number. `count` is None if only the body ends the loop."""

    count: Any
    turn: Callable[[Any], None]
    variables: Variables
    live: Live | None  # At the end of a turn.

    def run(self, index: Any) -> None:
        self.turn(index)
        end_exits(self.variables, Exit.CONTINUE)


class Settled(NamedTuple):
    join: Join
    body: Block
    index: Any


class _Rolling:
    def __init__(self, turns: Turns, is_optional: bool) -> None:
        self._turns, self._is_optional = turns, is_optional
        self._trace = trace = active()
        self._heap = Heap(turns.variables.roots, trace.shared)
        self._outside = Outside(trace.recorder, trace.recorder.symbols(), self._heap.has)
        self._samples = [Sample({}, Block())]

    def _joined(self) -> Join:
        self._samples[0] = Sample({}, Block())
        return Join(self._samples, self._heap, self._outside, self._turns.variables, self._turns.live)

    def _pass(self, join: Join) -> tuple[Block, Any]:
        """The body as traced on the values that `join` allows, and the index that it was given."""
        trace, turns, body = self._trace, self._turns, Block()
        trace.recorder.forget_values()
        with within(body):
            (_, counter, *tensors), body.parameters = new_tensors([_GOES_ON, _INDEX, *join.carried])
            index = _INDEX.unboxed(counter, trace.recorder)
            changes = join.unpacked(iter(tensors))
        if self._is_optional:
            trace.optional_indices.add(index.node.expr)
        in_range = sympy.true if turns.count is None else (index < turns.count).node.expr

        def turn() -> None:
            put_all(changes | {turns.variables.exit: Exit.NONE}, turns.variables)
            turns.run(index)

        body.items.append(steps := Block())
        try:
            with trace.region(steps, in_range):
                self._samples.append(Sample(outcome_of(turn, turns.variables, turns.live)[1], body))
        finally:
            self._heap.restore()
        return body, index

    def settle(self) -> Settled:
        join, errors = self._joined(), len(self._trace.errors)
        for _ in range(_MOST_PASSES):
            del self._trace.errors[errors:]
            body, index = self._pass(join)
            earlier, join = join, self._joined()
            if join.signature == earlier.signature:
                break
            if join.most_forms > _MOST_FORMS:
                self._refuse(join.unlike(earlier))
        else:
            self._refuse(join.unlike(earlier))
        return Settled(join, body, index)

    def _refuse(self, place: Place) -> NoReturn:
        name = self._turns.variables.names.get(place) or (place.key if isinstance(place.key, str) else "a list")
        self._trace.refuse(
            f"each turn of the loop leaves another kind of value in {name}, and their number depends on data or on a "
            "dynamic size. A loop can carry tensors, numbers, None, containers of a fixed shape, and lists made with "
            "[] whose items are alike. Keep the rest outside the loop."
        )

    def _end_body(self, join: Join, body: Block, index: Any) -> bool:
        """Gives whether only the count ends the loop."""
        count, exit = self._turns.count, self._samples[-1].changes.get(self._turns.variables.exit, Exit.NONE)
        with within(body):
            has_more = both(goes_on(exit), count is None or index + 1 < count)
            body.results = self._trace.recorder.nodes_of([boxed(has_more), boxed(index + 1), *join.packed(-1)])
        return exit is Exit.NONE and count is not None

    def finish(self, settled: Settled) -> None:
        recorder, (count, _, variables, _), join = self._trace.recorder, self._turns, settled.join
        self._trace.constructs += 1
        slots = [_GOES_ON, _INDEX, *join.carried]
        is_counted = self._end_body(*settled)
        recorder.add(self._samples[0].block)
        first = recorder.nodes_of([boxed(count is None or count > 0), boxed(0), *join.packed(0)])
        control = recorder.hold(None if count is None else boxed(count))
        varying = [slot.varying for slot in slots]
        loop = Loop(control.args[0], [settled.body], [], control.meta, self._trace.line, first, varying, is_counted)
        recorder.add(loop)
        is_entered = count is None or recorder.sizes.least(count) > 0
        if is_entered:
            slots = [
                slot.as_large_as(node.meta.get("val"), recorder)
                for slot, node in zip(slots, settled.body.results, strict=True)
            ]
        tensors, loop.outputs = new_tensors(slots)
        changes = join.unpacked(iter(tensors[2:]), like=-1 if is_entered else None)
        if count is None and isinstance(exit := changes.get(variables.exit), Choice):
            changes[variables.exit] = _without_going_on(exit)
        put_all(changes, variables)


def _roll(turns: Turns) -> None:
    rolling = _Rolling(turns, is_optional=False)
    rolling.finish(rolling.settle())


def _has_rolled(turns: Turns) -> bool:
    """A loop of fixed length can still be unrolled, as it must be if its index picks a layer."""
    trace = active()
    errors, line = len(trace.errors), trace.line
    rolling, settled = _Rolling(turns, is_optional=True), None
    with suppress(Refusal, Exception):
        settled = rolling.settle()
    if settled and len(trace.errors) == errors:
        rolling.finish(settled)
        return True
    del trace.errors[errors:]
    trace.line, trace.stop = line, None
    trace.shared.restore()
    return False


def _wants_rolling(turns: Turns, index: int) -> bool:
    """Runs one turn. If it shows that the loop should be a real one, it is taken back."""
    trace, block = active(), Block()
    heap, constructs, errors = Heap(turns.variables.roots, trace.shared), trace.constructs, len(trace.errors)
    if not trace.depth:
        trace.shared.renew()
    try:
        with within(block):
            trace.recorder.assume()
            _, changes = outcome_of(lambda: turns.run(index), turns.variables, turns.live)
    except Exception:
        trace.recorder.add(block)
        raise
    is_long = (index if turns.count is None else turns.count) > _MOST_UNROLLED
    may_end = isinstance(goes_on(changes.get(turns.variables.exit, Exit.NONE)), torch.SymBool)
    if (may_end or (is_long and trace.constructs > constructs)) and heap.moved_stream() is None:
        trace.shared.restore()
        del trace.errors[errors:]
        return True
    trace.recorder.add(block)
    put_all(changes, turns.variables)
    return False


def _from(turns: Turns, first: int) -> Turns:
    count = None if turns.count is None else turns.count - first
    return turns._replace(count=count, turn=lambda index: turns.turn(index + first))


def repeat(turns: Turns) -> None:
    """Unrolled for as long as Python can tell whether the loop goes on."""
    if isinstance(turns.count, torch.SymInt):
        return _roll(turns)
    index, may_roll, exit = 0, ACTIVE.get() is not None, turns.variables.exit
    while (turns.count is None or index < turns.count) and goes_on(exit.get()) is not False:
        may_roll = may_roll and (turns.count is None or turns.count - index > 2)
        if turns.count is None and isinstance(exit.get(), Choice):
            return unless_exited(turns.variables, turns.live, partial(_roll, _from(turns, index)))
        if not may_roll:
            unless_exited(turns.variables, turns.live, partial(turns.run, index))
        elif _wants_rolling(turns, index):
            if _has_rolled(_from(turns, index)):
                return None
            may_roll = False
            continue
        index += 1
    return None
