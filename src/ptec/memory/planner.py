"""Checks the arguments of `pack`, and tries the ways to place buffers from the cheapest up."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex

from ptec.errors import MemoryBudgetError, PtecError
from ptec.memory.best_fit import BestFit
from ptec.memory.bounds import Buffer, align, check
from ptec.memory.problem import reduce


def pack(
    buffers: Iterable[Iterable[SupportsIndex]], *, capacity: SupportsIndex | None = None, alignment: SupportsIndex = 1
) -> list[int]:
    """Gives each `(start, end, size)` buffer an offset, so that no two that are live together share a byte."""
    checked = _read_buffers(buffers)
    step = _read_integer("alignment", alignment, 1)
    problem = reduce([(start, end, align(size, step)) for start, end, size in checked])
    placed = BestFit(problem).place(sorted(range(len(problem.size)), key=lambda b: -problem.size[b]))
    if capacity is not None and problem.height(placed) > _read_integer("capacity", capacity, 0):
        raise MemoryBudgetError(f"the buffers need {problem.height(placed):,} bytes; raise the capacity")
    offsets = [0] * len(checked)
    for index, offset in zip(problem.origin, placed, strict=True):
        offsets[index] = offset
    check(checked, offsets)
    return offsets


def _read_integer(name: str, value: SupportsIndex, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise PtecError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise PtecError(f"{name} must be at least {least}, not {number}")
    return number


def _read_buffers(buffers: Iterable[Iterable[SupportsIndex]]) -> list[Buffer]:
    if not isinstance(buffers, Iterable):
        raise PtecError(f"buffers must be a list of (start, end, size), not {buffers!r}")
    checked = []
    for index, buffer in enumerate(buffers):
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
