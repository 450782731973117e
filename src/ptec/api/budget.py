"""Making a method fit its memory budget: tilings are tried, and each is emitted to be measured."""

import copy
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from ptec.analysis.xnnpack_memory import Heaps
from ptec.backends.tiling.fitting import Plan, Tiler, tile
from ptec.emit import EmitOptions, emit
from ptec.emit.arenas import OverBudgetError
from ptec.errors import MemoryBudgetError, PtecWarning, UnsupportedError
from ptec.ir import Function
from ptec.ir.copying import copied
from ptec.notes import Tiling
from ptec.passes import SCHEDULE, Pass, runner, sweeping
from ptec.passes.layout import UNJOINING
from ptec.passes.runner import Listener
from ptec.pte.model import Method
from ptec.target import Target
from ptec.target.profile import Profile

_RUNG = 1.03  # Between two limits that are tried.
_TIGHTEST = (0, 4, 12)  # Estimates err, so the least of these rungs counts as the least that fits.
_NOTABLE_WORK = 0.01
_NEVER = 1 << 62


class _Choice(NamedTuple):
    plan: Plan
    profile: Profile


class _Size(NamedTuple):
    arenas: float
    workspace: float = 0
    extra_work: float = 0

    @property
    def total(self) -> float:
        return self.arenas + self.workspace


Lowered = tuple[Function, list[Tiling]]


def _warn_of_workspace(method: str, size: _Size, budget: int, advice: str) -> None:
    warnings.warn(
        f"The arenas of {method} take {size.arenas:,} bytes and fit the budget of {budget:,}, but XNNPACK's workspace "
        f"takes about {size.workspace:,} more.{advice}",
        PtecWarning,
        stacklevel=2,
    )


class Fitter:
    """Holds a function as it is before its backend's passes, which are `lowering`."""

    def __init__(
        self, function: Function, lowering: Sequence[Pass], target: Target, options: EmitOptions, on_kernels: bool
    ) -> None:
        self._function, self._lowering, self._target = copied(function), lowering, target
        self._options, self.budget = replace(options, memory_budget=None), options.memory_budget or 0
        self._on_kernels = on_kernels
        self._sizes: dict[_Choice, _Size] = {}
        self._state_bytes = 0
        self._obstacle = ""

    def _lowered(self, choice: _Choice, listeners: Sequence[Listener] = ()) -> Lowered:
        function, target = copied(self._function), copy.copy(self._target)
        tilings: list[Tiling] = []
        target.profile = choice.profile

        def tile_by_plan(function: Function, target: Target) -> None:
            tilings.extend(tile(function, target, choice.plan, self._on_kernels))

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PtecWarning)  # The first lowering has given them.
            runner.resume([Pass("tile for the budget", tile_by_plan), *self._lowering], function, target, listeners)
        return function, tilings

    def _size(self, choice: _Choice) -> _Size:
        if choice not in self._sizes:
            try:
                function, tilings = self._lowered(choice)
                [method] = emit([(function, self._target, self._options)])[0].methods
                extra_work = sum(tiling.extra_work for tiling in tilings)
                size = _Size(method.arenas[0] + self._state_bytes, Heaps().of(method).workspace, extra_work)
            except UnsupportedError as error:  # A selective build may lack the kernels that cut and join strips.
                size, self._obstacle = _Size(math.inf), f"\nIt cannot go by strips: {error}"
            self._sizes[choice] = size
        return self._sizes[choice]

    @cached_property
    def _tiler(self) -> Tiler:
        runner.resume([sweeping("keep axes apart", UNJOINING), SCHEDULE], self._function, self._target)
        return Tiler(self._function, self._on_kernels)

    def _choice(self, rung: int) -> _Choice:
        """Rungs do not depend on the budget, so the least that a refusal names will fit."""
        limit, profile = self._tiler.least_bytes * _RUNG**rung, self._target.profile
        scale = 1 << int(limit).bit_length()  # Coarse, so that neighbouring rungs often make the same choice.
        tight = {"cached_score_bytes": scale // 32, "cut_bytes": scale // 256}
        smaller: dict[str, Any] = {name: min(value, getattr(profile, name)) for name, value in tight.items()}
        return _Choice(self._tiler.plan(limit), replace(profile, **smaller))

    def _cheapest(self) -> _Choice | None:
        """With which the arenas and XNNPACK's workspace together are within the budget."""

        def fits(rung: int) -> bool:
            return self._size(self._choice(rung)).total <= self.budget

        if (fitting := next(filter(fits, _TIGHTEST), None)) is None:
            return None
        beyond = math.ceil(math.log(max(1, self._tiler.most_bytes / self._tiler.least_bytes), _RUNG)) + 1
        while beyond - fitting > 1:
            middle = (fitting + beyond) // 2
            fitting, beyond = (middle, beyond) if fits(middle) else (fitting, middle)
        return self._choice(fitting)

    def _least(self) -> _Size:
        return min((self._size(self._choice(rung)) for rung in _TIGHTEST), key=lambda size: size.total)

    def _least_arenas(self) -> float:
        return min(self._size(self._choice(rung)).arenas for rung in _TIGHTEST)

    def warn_if_workspace_exceeds(self, method: Method) -> None:
        """For a method whose arenas fit as they are, so that the budget must not change it."""
        size, self._state_bytes = _Size(sum(method.arenas), Heaps().of(method).workspace), sum(method.arenas[1:])
        if size.total > self.budget:
            advice = f" Only a budget below {size.arenas:,} makes layers go by strips."
            _warn_of_workspace(method.name, size, self.budget, advice * (self._least_arenas() < size.arenas))

    def _tiled(self, choice: _Choice, listeners: Sequence[Listener]) -> Lowered:
        for loop, turns in self._tiler.shortened_loops(choice.plan).items():
            warnings.warn(
                f"The budget makes layers go by strips inside the loop {loop.origin}. The runtime limits a call's "
                f"instructions, so one fails after about {turns:,} turns of that loop. A larger budget allows more.",
                PtecWarning,
                stacklevel=2,
            )
        return self._lowered(choice, listeners)

    def after(self, miss: OverBudgetError, listeners: Sequence[Listener], *, has_others: bool) -> Lowered:
        """For a method whose arenas do not fit. Whole delegates may get by, since they keep tensors to themselves."""
        self._state_bytes = miss.state_bytes
        if choice := self._cheapest():
            return self._tiled(choice, listeners)
        whole = replace(self._target.profile, cut_bytes=_NEVER, delegate_weight_bytes=_NEVER, batch_bytes=_NEVER)
        choices = [*map(self._choice, _TIGHTEST), *([] if self._on_kernels else [_Choice((), whole)])]
        if fitting := [choice for choice in choices if self._size(choice).arenas <= self.budget]:
            choice = min(fitting, key=lambda choice: self._size(choice).total)
            total = self._least().total
            advice = f" With strips the two take at least {total:,} bytes." * (total < math.inf)
            _warn_of_workspace(self._function.name, self._size(choice), self.budget, advice)
            return self._tiled(choice, listeners)
        least = min([_Size(miss.needed), *map(self._size, choices)], key=lambda size: size.arenas)
        cost = f", with {least.extra_work:.0%} more arithmetic" * (least.extra_work >= _NOTABLE_WORK)
        total = self._least().total if least.arenas < miss.needed else 0  # Any budget that fits leaves it whole.
        both = f" With XNNPACK's workspace it is {total:,}." * bool(
            total and not self._on_kernels and not self._obstacle
        )
        others = " Another method may need more." * has_others
        advice = f"The least that fits is {least.arenas:,} bytes{cost}.{both}{others}{self._obstacle}"
        raise MemoryBudgetError(f"{miss}\n{advice}") from None
