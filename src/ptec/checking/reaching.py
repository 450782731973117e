"""Which sides of its branches the compared calls have taken, and a search for calls that take the others."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from ptec.api.model import Model
from ptec.checking.eager import Call, Eager
from ptec.checking.following import Endless, Follower, Trail
from ptec.checking.sides import Side, never_taken, sides_of
from ptec.checking.variations import Change, Variations

Inputs = list[Any]

_PATIENCE = 200_000  # Steps of a loop without a count, before it is taken for endless.
_LEAST_PATIENCE = 3000
_MOST_TRIALS, _MOST_SECONDS = 400, 20  # For each method's search.
_MOST_REPEATS = 32


class Run(NamedTuple):
    sides: set[Side]
    after: Eager


class Reach:
    """Follows the calls on the exported graphs, with state of its own."""

    def __init__(self, model: Model, *, shares_state: bool) -> None:
        self._model = model
        self._sides = {name: sides_of(program) for name, program in model.methods.items()}
        self._taken: set[Side] = set()
        self._seeds: dict[str, list[Inputs]] = {name: [] for name in model.methods}
        self._graphs = Eager(Model(model.methods), shares_state=shares_state) if self.has_branches else None
        self._longest, self._has_given_up = 0, False

    @property
    def has_branches(self) -> bool:
        """A model that knows its valid inputs is called on those alone."""
        return self._model._trials is None and any(self._sides.values())

    def _run(self, call: Call, before: Eager, trail: Trail) -> Run:
        after = before.fork()
        after.call(call, interpreter=partial(Follower, trail))
        return Run(trail.sides, after)

    @property
    def _short_patience(self) -> int:
        return max(_LEAST_PATIENCE, 4 * self._longest)

    def follow(self, call: Call, *, is_known_to_end: bool = False) -> Run | None:
        """Raises Endless, since eager and the file would then never return. Other faults are theirs to show."""
        if self._graphs is None:
            return None
        trail = Trail() if is_known_to_end else Trail(self._short_patience if self._has_given_up else _PATIENCE)
        try:
            run = self._run(call, self._graphs, trail)
        except Endless:
            self._has_given_up = True
            raise
        except Exception:  # An operator of the graph may raise anything.
            return None
        self._longest = max(self._longest, trail.steps)
        return run

    def note(self, call: Call, run: Run | None) -> None:
        """For each call that is compared, in order."""
        if run:
            self._taken |= run.sides
            self._graphs = run.after
            self._seeds[call.method].append(list(call.inputs))

    def _missing(self, name: str) -> set[Side]:
        return set(self._sides[name]) - self._taken

    def _trial(self, call: Call, before: Eager) -> Run | None:
        with suppress(Exception):  # Made-up inputs may be invalid in any way.
            return self._run(call, before, Trail(self._short_patience, trusts_counts=False))
        return None

    def _candidates(self, name: str, resized: Iterator[Inputs]) -> Iterator[Inputs]:
        seeds, variations = self._seeds[name], Variations(self._model.methods[name])
        base = seeds[-1]
        own = [[{at: change} for change in variations.changes(x)] for at, x in enumerate(base)]
        singles = (_changed(base, change) for change in chain.from_iterable(zip_longest(*own)) if change)
        yield from filter(None, chain.from_iterable(zip_longest(singles, resized)))
        generator = random.Random(0)
        while any(own):
            inputs = generator.choice(seeds)
            for _ in range(generator.randint(1, 3)):
                inputs = _changed(inputs, generator.choice(generator.choice(list(filter(None, own)))))
            yield inputs

    def _repeats(self, call: Call, has_time: Callable[[], bool]) -> int:
        """How often to make the call until its state leads to a new side, or 0."""
        state = self._graphs
        for count in range(1, _MOST_REPEATS + 1):
            if state is None or not has_time() or not (run := self._trial(call, state)):
                break
            if run.sides & self._missing(call.method):
                return count
            state = run.after
        return 0

    def search(self, name: str, resized: Iterator[Inputs]) -> Iterator[Call]:
        """Calls that take a side which no noted call has. `resized` gives inputs of other shapes."""
        if not self._seeds[name] or not self._missing(name):
            return
        deadline = time.process_time() + _MOST_SECONDS

        def goes_on() -> bool:
            return bool(self._missing(name)) and time.process_time() < deadline

        for inputs in islice(self._candidates(name, resized), _MOST_TRIALS):
            if self._graphs is None or not goes_on():
                return
            run = self._trial(call := Call(name, inputs), self._graphs)
            if run and run.sides & self._missing(name):
                yield call
        call = Call(name, self._seeds[name][-1])
        yield from [call] * self._repeats(call, goes_on)

    def never_taken(self) -> list[str]:
        if not self.has_branches:
            return []
        found = {name: never_taken(sides, self._taken) for name, sides in self._sides.items()}
        return [f"{text}, in {name}" if len(found) > 1 else text for name, texts in found.items() for text in texts]


def _changed(inputs: Inputs, changes: dict[int, Change]) -> Inputs:
    """A change that the type cannot hold, such as -1 in bytes, is left out."""
    changed = list(inputs)
    for at, change in changes.items():
        with suppress(RuntimeError, IndexError, OverflowError):
            changed[at] = change(inputs[at])
    return changed
