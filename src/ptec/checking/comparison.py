"""Running a file and its model on the same calls."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch.utils import _pytree as pytree

from ptec.api.model import Model
from ptec.checking.difference import Difference, result_difference
from ptec.checking.eager import Call, Eager, Result, cloned
from ptec.checking.following import Endless
from ptec.checking.reaching import Reach
from ptec.checking.samples import Sampler, example_inputs
from ptec.checking.sizes import SizeSpace, file_bounds, placeholders
from ptec.errors import PtecError
from ptec.frontend import Bounds
from ptec.recipes import Recipe
from ptec.runtime.session import Session

_SHAPES_TRIED = 24  # For each target, before concluding that the model takes none near it.


@dataclass(frozen=True)
class Outcome:
    call: Call
    label: str
    detail: str
    was_run: bool = False
    differs: bool = False

    @property
    def word(self) -> str:
        if self.differs:
            return "DIFFERS"
        return "ok" if self.was_run else "skipped"


def run_file(session: Session, call: Call) -> Result:
    inputs = cloned(call.inputs)
    return Result(session.call(call.method, inputs), inputs)


def file_difference(session: Session, call: Call, want: Result, tolerance: float | None) -> Difference:
    try:
        return result_difference(run_file(session, call), want, tolerance)
    except PtecError as error:
        return Difference(torch.inf, str(error))


class _Comparison:
    def __init__(self, session: Session, model: Model, bounds: Bounds, tolerance: float | None, reach: Reach) -> None:
        self.reach = reach
        self.session, self.model, self.bounds, self.tolerance = session, model, bounds, tolerance
        self.eager = Eager(model, shares_state=session.shares_state)

    def judged(self, call: Call, label: str, want: Result) -> Outcome:
        found = file_difference(self.session, call, want, self.tolerance)
        detail = found.problem or f"error {found.error:.1e}"
        return Outcome(call, label, detail, was_run=True, differs=bool(found.problem))

    def _first_valid(self, name: str, label: str, guesses: Iterable[list[object]]) -> Outcome:
        skipped = Outcome(Call(name, []), label, "no sizes near these meet what export assumed")
        for inputs in guesses:
            call = Call(name, inputs)
            try:
                run = self.reach.follow(call, is_known_to_end=label == "example")
                want = self.eager.call(call, must_say_something=True)
            except Endless as error:
                reason = str(error)
            except Exception as error:  # The model's own code runs here, and may raise anything.
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
            else:
                self.reach.note(call, run)
                return self.judged(call, label, want)
            if not skipped.call.inputs:
                skipped = Outcome(call, label, f"eager fails: {reason}")
        return skipped

    def _space(self, name: str) -> SizeSpace:
        program = self.model.methods[name]
        return SizeSpace(program, file_bounds(program, self.session.methods[name], self.bounds))

    def outcomes(self, name: str) -> Iterator[Outcome]:
        space, example = self._space(name), example_inputs(self.model.methods[name])
        sampler = Sampler(space.fakes, example)
        for label, target in space.targets():
            candidates = islice(space.near(target), _SHAPES_TRIED)
            guesses = (guess for sizes in candidates for guess in sampler.guesses(space.shapes_at(sizes)))
            yield self._first_valid(name, label if target else "resampled", guesses)
        if example is not None and space.covers(example):
            yield self._first_valid(name, "example", [example])

    def of_other_sides(self, name: str) -> Iterator[Outcome]:
        space = self._space(name)
        sampler = Sampler(space.fakes, example_inputs(self.model.methods[name]))
        resized = (next(sampler.guesses(space.shapes_at(sizes))) for sizes in space.scattered())
        for call in self.reach.search(name, resized):
            if (outcome := self._first_valid(name, "branch", [list(call.inputs)])).was_run:
                yield outcome


def _constants(session: Session, model: Model) -> dict[str, object]:
    """A file from an earlier release lacks some, and has others in an earlier form."""
    is_current = model._recent <= session.methods.keys()
    return {name: value for name, value in model.constants.items() if is_current or name not in model._recent}


def _mismatched_methods(session: Session, model: Model) -> Iterator[Outcome]:
    for name in [*model.methods, *_constants(session, model)]:
        if name not in session.methods:
            has = ", ".join(session.methods)
            yield Outcome(Call(name, []), "method", f"the file lacks this method. It has: {has}", differs=True)


def _in_turns(streams: list[Iterator[Outcome]]) -> Iterator[Outcome]:
    """So that each method sees the state that the others leave."""
    while streams:
        for stream in list(streams):
            if outcome := next(stream, None):
                yield outcome
            else:
                streams.remove(stream)


def compare(
    session: Session, model: Model, bounds: Bounds, tolerance: float | None, recipe: Recipe | None, reach: Reach
) -> Iterator[Outcome]:
    """One outcome for each call. All are made on one loaded program, in this order."""
    if missing := list(_mismatched_methods(session, model)):
        yield from missing
        return
    names = [name for program in model.methods.values() for name in placeholders(program)]
    if unknown := bounds.keys() - names:
        raise PtecError(f"A bound names the input {min(unknown)!r}, but the inputs are {', '.join(names)}.")
    comparison = _Comparison(session, model, bounds, tolerance, reach)
    for name, value in _constants(session, model).items():
        yield comparison.judged(Call(name, []), "constant", Result(pytree.tree_leaves(value), []))
    if model._trials is None:
        yield from _in_turns([comparison.outcomes(name) for name in model.methods])
        for name in model.methods if reach.has_branches else ():
            yield from comparison.of_other_sides(name)
        return
    for number, (method, inputs, outputs) in enumerate(model._trials(recipe), 1):
        yield comparison.judged(Call(method, inputs), f"call {number}", Result(outputs, list(inputs)))
