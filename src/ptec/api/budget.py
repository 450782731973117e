"""Making a method fit its memory budget: tilings are tried, and each is emitted to be measured."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ptec.analysis.xnnpack_memory import Heaps
from ptec.backends.tiling.fitting import Plan, Tiler, tile
from ptec.emit import EmitOptions, emit
from ptec.emit.arenas import OverBudgetError
from ptec.errors import MemoryBudgetError, PtecWarning, UnsupportedError
from ptec.ir import Function
from ptec.ir.copying import copied
from ptec.notes import Tiling
from ptec.passes import SCHEDULE, Pass, runner
from ptec.passes.runner import Listener
from ptec.target import Target
from ptec.target.profile import Profile

_RUNG = 1.03  # Between two limits that are tried.
_TIGHTEST = (0, 4, 12)  # Estimates err, so the least of these rungs counts as the least that fits.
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


class Fitter:
    """Holds a function as it is before its backend's passes, which are `lowering`."""

    def __init__(self, function: Function, lowering: Sequence[Pass], target: Target, options: EmitOptions) -> None:
        self._function, self._lowering, self._target = copied(function), lowering, target
        self._options, self._budget = replace(options, memory_budget=None), options.memory_budget or 0
        self._sizes: dict[_Choice, _Size] = {}
        self._state_bytes = 0
        self._obstacle = ""

    def _lowered(self, choice: _Choice, listeners: Sequence[Listener] = ()) -> tuple[Function, list[Tiling]]:
        function, target, tilings = copied(self._function), copy.copy(self._target), []
        target.profile = choice.profile
        tiling = Pass("tile for the budget", lambda *_: tilings.extend(tile(function, target, choice.plan)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PtecWarning)  # The first lowering has given them.
            runner.resume([tiling, *self._lowering], function, target, listeners)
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

    def _ladder(self, on_kernels: bool) -> tuple[Callable[[int], _Choice], int]:
        """The choice for each rung, and how many there are. They do not depend on the budget."""
        tiler, profile = Tiler(self._function, on_kernels), self._target.profile

        def choice(rung: int) -> _Choice:
            limit = tiler.least_bytes * _RUNG**rung
            scale = 1 << int(limit).bit_length()  # Coarse, so that neighbouring rungs often make the same choice.
            tight = {"cached_score_bytes": scale // 32, "cut_bytes": scale // 256}
            smaller = {name: min(value, getattr(profile, name)) for name, value in tight.items()}
            return _Choice(tiler.plan(limit), replace(profile, **smaller))

        return choice, math.ceil(math.log(max(1, tiler.most_bytes / tiler.least_bytes), _RUNG)) + 1

    def _fits(self, choice: _Choice) -> bool:
        return self._size(choice).total <= self._budget

    def fit(
        self, miss: OverBudgetError, on_kernels: bool, listeners: Sequence[Listener]
    ) -> tuple[Function, list[Tiling]]:
        """The function lowered anew, so that its arenas and XNNPACK's workspace together are within the budget."""
        self._state_bytes = miss.state_bytes
        runner.resume([SCHEDULE], self._function, self._target)
        choice, count = self._ladder(on_kernels)
        fitting = next((rung for rung in _TIGHTEST if self._fits(choice(rung))), None)
        if fitting is None:
            least = min((self._size(choice(rung)) for rung in _TIGHTEST), key=lambda size: size.total)
            return self._lowered(self._last_resort(miss, least, on_kernels), listeners)
        while count - fitting > 1:
            middle = (fitting + count) // 2
            fitting, count = (middle, count) if self._fits(choice(middle)) else (fitting, middle)
        return self._lowered(choice(fitting), listeners)

    def _last_resort(self, miss: OverBudgetError, least: _Size, on_kernels: bool) -> _Choice:
        """The budget is for the arenas, so whole delegates may meet it by keeping their tensors to themselves."""
        profile = replace(self._target.profile, cut_bytes=_NEVER, delegate_weight_bytes=_NEVER, batch_bytes=_NEVER)
        whole = _Choice((), profile)
        arenas = miss.needed if on_kernels else self._size(whole).arenas
        if not on_kernels and arenas <= self._budget:
            both = f" The least budget that holds both is {least.total:,} bytes." if least.total < math.inf else ""
            warnings.warn(
                f"The arenas of {miss.method} fit in {self._budget:,} bytes, but XNNPACK's workspace takes about "
                f"{self._size(whole).workspace:,} more.{both}",
                PtecWarning,
                stacklevel=2,
            )
            return whole
        smallest = min(least.total, arenas, miss.needed)
        cost = f", with {least.extra_work:.0%} more arithmetic" if smallest == least.total and least.extra_work else ""
        raise MemoryBudgetError(f"{miss}\nThe least that fits is {smallest:,} bytes{cost}.{self._obstacle}")
