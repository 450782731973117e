"""Restarts the skyline search with new priorities until it succeeds or its budget is spent.

The budget counts steps of the inner loops, never time, so the same problem always gets the same answer.
"""

import random
from bisect import bisect_left
from itertools import accumulate, chain, count

from ptec.memory import skyline
from ptec.memory.problem import Problem

_FAILS_PER_RUN = 100
_MOST_ENTRIES = 1_000_000  # of the tables of members and rivals; each costs some hundred bytes with its trail


def worth_trying(problem: Problem, steps: int) -> bool:
    """Whether the search's tables are small, and `steps` may be enough to place every buffer once."""
    crowd = problem.per_section([1] * len(problem.size))
    entries = sum(crowd) + 2 * sum(crowd[first] for first in problem.first)
    fits_int64 = 2 * sum(problem.size) < skyline.SKY
    return fits_int64 and entries <= _MOST_ENTRIES and 10 * entries + len(problem.size) * problem.sections // 4 <= steps


class Search:
    def __init__(self, problem: Problem, *, compiled: bool) -> None:
        self._problem = problem
        self._state = _initial_state(problem)
        self._run = skyline.run
        if compiled:
            from ptec.memory.compiled import on_arrays, run

            self._state, self._run = on_arrays(self._state), run
        spans = [last - first for first, last in zip(problem.first, problem.last, strict=True)]
        self._merits = [
            [size * duration for size, duration in zip(problem.size, problem.duration, strict=True)],
            problem.duration,
            [size * span for size, span in zip(problem.size, spans, strict=True)],
            problem.size,
        ]
        self.impossible = False
        """Whether the last `fit` proved that nothing fits."""

    def fit(self, capacity: int, steps: int) -> list[int] | None:
        problem, state = self._problem, self._state
        alignment = problem.alignment
        state.ceiling[:] = [(capacity - size) // alignment for size in problem.bare_size]
        top = int(max(ceiling + size for ceiling, size in zip(state.ceiling, state.size, strict=True)))
        state.weight[:] = [skyline.BLAME] * len(state.weight)
        state.counters[skyline.STEPS] = 0
        rng = random.Random(0)
        for attempt in count():
            lap, kind = divmod(attempt, len(self._merits))
            self._prioritize([merit * rng.randrange(600, 1600) if lap else merit for merit in self._merits[kind]])
            patience = (lap + 1) & -(lap + 1)  # 1, 2, 1, 4, 1, 2, 1, 8, ...
            outcome = self._run(state, top, _FAILS_PER_RUN * patience, steps)
            if outcome != skyline.GAVE_UP or state.counters[skyline.STEPS] >= steps:
                break
            state.weight[:] = [(7 * weight + 3 * skyline.BLAME) // 10 for weight in state.weight]  # old failures fade
        self.impossible = outcome == skyline.IMPOSSIBLE
        return [int(offset) * alignment for offset in state.offset] if outcome == skyline.FOUND else None

    def _prioritize(self, merits: list[int]) -> None:
        for rank, buffer in enumerate(sorted(range(len(merits)), key=merits.__getitem__)):
            self._state.priority[buffer] = rank


def _initial_state(problem: Problem) -> skyline.State:
    buffers, sections = len(problem.size), problem.sections
    members: list[list[int]] = [[] for _ in range(sections)]
    for buffer, (first, last) in enumerate(zip(problem.first, problem.last, strict=True)):
        for section in range(first, last):
            members[section].append(buffer)
    opening = [bisect_left(problem.first, section) for section in range(sections + 1)]
    rivals = [
        [other for other in chain(members[first], range(opening[first + 1], opening[last])) if other != buffer]
        for buffer, (first, last) in enumerate(zip(problem.first, problem.last, strict=True))
    ]
    entries = sum(map(len, members)) + sum(map(len, rivals))
    return skyline.State(
        first=problem.first,
        last=problem.last,
        size=[size // problem.alignment for size in problem.size],  # in these units every offset is aligned
        ceiling=[0] * buffers,
        priority=[0] * buffers,
        weight=[0] * sections,
        opening=opening,
        members=list(chain.from_iterable(members)),
        members_at=list(accumulate(map(len, members), initial=0)),
        rivals=list(chain.from_iterable(rivals)),
        rivals_at=list(accumulate(map(len, rivals), initial=0)),
        offset=[0] * buffers,
        lowest=[0] * buffers,
        banned=[0] * buffers,
        floor=[0] * sections,
        support=[0] * sections,
        unplaced=[0] * sections,
        links=[0] * sections,
        trail=[0] * 3 * (8 * entries + 4096),
        decisions=[0] * skyline.FRAME * buffers,
        counters=[0, 0],
    )
