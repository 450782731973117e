"""Checks the arguments of `pack`, and tries the ways to place buffers from the cheapest up."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex

from ptec.errors import MemoryBudgetError, PtecError
from ptec.memory.best_fit import best_fit
from ptec.memory.bounds import Buffer, check, lower_bound
from ptec.memory.problem import Problem, simplify
from ptec.memory.search import Search, worth_trying

# A second is about 10 million steps in plain Python, and 300 million under numba.
_PLAIN_STEPS = 7_000_000  # about as long as loading numba from its cache
_COMPILED_STEPS = 50_000_000
_STEPS_FOR_A_CAPACITY = 3_000_000_000
_BISECTIONS = 3
_WORTH_NUMBA = 4096  # bytes; a smaller saving does not repay the wait for its import


def pack(
    buffers: Iterable[Iterable[SupportsIndex]], *, capacity: SupportsIndex | None = None, alignment: SupportsIndex = 1
) -> list[int]:
    """Gives each buffer an offset, so that no two that are live together share a byte.

    The same arguments always give the same offsets.

    Args:
        buffers: `(start, end, size)` for each buffer. It is live from `start` up to, but not including, `end`.
        capacity: The bytes that there are. The first placement that fits is returned. With no capacity, a short
            search aims for 1% above the most bytes that are live at once.
        alignment: Every offset is a multiple of this.

    Raises:
        MemoryBudgetError: No placement within `capacity` was found.
        PtecError: An argument is not valid.
    """
    checked = _read_buffers(buffers)
    problem = simplify(checked, _read_integer("alignment", alignment, 1))
    if capacity is None:
        placed = _minimize(problem)
    else:
        placed = _fit(problem, _read_integer("capacity", capacity, 0), lower_bound(checked))
    offsets = [0] * len(checked)
    for index, offset in zip(problem.origin, placed, strict=True):
        offsets[index] = offset
    check(checked, offsets)
    return offsets


def _fit(problem: Problem, capacity: int, live: int) -> list[int]:
    if live > capacity:
        raise MemoryBudgetError(
            f"{live:,} bytes are live at once, more than the capacity of {capacity:,}; "
            "raise the capacity, or make the buffers smaller or shorter-lived"
        )
    offsets = best_fit(problem, capacity)
    if problem.height(offsets) <= capacity:
        return offsets
    verdict = "was found"
    for compiled, steps in (False, _PLAIN_STEPS), (True, _STEPS_FOR_A_CAPACITY):
        if worth_trying(problem, steps):
            search = Search(problem, compiled=compiled)
            if found := search.fit(capacity, steps):
                return found
            if search.impossible:
                verdict = "exists"
                break
    raise MemoryBudgetError(
        f"no placement within the capacity of {capacity:,} bytes {verdict}, though only {live:,} are live at once; "
        f"raise the capacity ({problem.height(offsets):,} is enough)"
    )


def _minimize(problem: Problem) -> list[int]:
    bound = max(problem.per_section(problem.size), default=0)
    goal = bound + bound // 100 // problem.alignment * problem.alignment
    best = best_fit(problem, goal)
    if problem.height(best) <= goal:
        return best
    if worth_trying(problem, _PLAIN_STEPS):
        search = Search(problem, compiled=False)
        if found := search.fit(goal, _PLAIN_STEPS):
            return found
        if search.impossible or problem.height(best) - goal < _WORTH_NUMBA:
            return _bisect(problem, search, goal, best, _PLAIN_STEPS // _BISECTIONS)
    if problem.height(best) - goal < _WORTH_NUMBA or not worth_trying(problem, _COMPILED_STEPS):
        return best
    search = Search(problem, compiled=True)
    return search.fit(goal, _COMPILED_STEPS) or _bisect(problem, search, goal, best, _COMPILED_STEPS)


def _bisect(problem: Problem, search: Search, missed: int, best: list[int], steps: int) -> list[int]:
    """Looks for a placement between a height that the search missed and the best one known."""
    for _ in range(_BISECTIONS):
        middle = (missed + problem.height(best)) // 2
        if found := search.fit(middle, steps):
            best = found
        else:
            missed = middle
    return best


def _read_integer(name: str, value: SupportsIndex, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise PtecError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise PtecError(f"{name} must be at least {least}, not {number}")
    return number


def _read_buffers(buffers: Iterable[Iterable[SupportsIndex]]) -> list[Buffer]:
    try:
        rows = iter(buffers)
    except TypeError:
        raise PtecError(f"buffers must be a list of (start, end, size), not {buffers!r}") from None
    checked = []
    for index, buffer in enumerate(rows):
        try:
            start, end, size = map(operator.index, buffer)
        except (TypeError, ValueError):
            raise PtecError(f"buffer {index} must be three integers (start, end, size), not {buffer!r}") from None
        if end < start:
            raise PtecError(f"buffer {index} ends at {end}, before its start at {start}; give (start, end, size)")
        if size < 0:
            raise PtecError(f"buffer {index} has size {size}; a size must be zero or more")
        checked.append((start, end, size))
    return checked
