"""Recovers a memory plan from a file alone: which bytes of each arena hold something needed, and when."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from ptec.analysis import accesses
from ptec.analysis.accesses import Region
from ptec.flatbuffer import Budget
from ptec.notes import BufferNote, Origin
from ptec.pte.delegates import Interfaces
from ptec.pte.model import Method, Tensor


def occupancy(method: Method, interfaces: Interfaces, budget: Budget) -> list[BufferNote]:
    """Buffers that never overlap in both time and space. Needs a sound structure."""
    steps = accesses.trace(method, interfaces, budget)
    loop_ends = accesses.loops(method)
    open_loops: list[int] = []
    arenas: dict[int, _Arena] = defaultdict(lambda: _Arena(budget))
    for number, step in enumerate(steps):
        while open_loops and loop_ends[open_loops[-1]] < number:
            open_loops.pop()
        if number in loop_ends:
            open_loops.append(number)
        for region in step.updates:  # It may be uninitialized, so must not keep alive what was there before.
            if not region.moved and not arenas[region.arena].holds(region):
                arenas[region.arena].write(region, number)
        for region in step.reads:
            for stay in arenas[region.arena].read(region):
                # What was there before a loop began is needed again in its next round.
                outer = bisect_right(open_loops, stay.first)
                needed_until = loop_ends[open_loops[outer]] if outer < len(open_loops) else number
                stay.last = max(stay.last, needed_until)
        for region in (*step.begins, *step.writes):
            if not region.moved and region not in step.updates:
                arenas[region.arena].write(region, number)
    count = max(len(method.instructions), 1)
    notes = (_note(method, arena, stay, count) for arena in sorted(arenas) for stay in arenas[arena].stays)
    return [note for note in notes if note.start < note.end]


@dataclass
class _Stay:
    """Bytes that hold one value from step `first` to step `last`."""

    value: int
    start: int
    end: int
    first: int
    last: int
    broken: bool = False  # Some of it has been overwritten.


def _note(method: Method, arena: int, stay: _Stay, count: int) -> BufferNote:
    tensor = method.values[stay.value]
    assert isinstance(tensor, Tensor)
    is_state = bool(tensor.data or tensor.external) and not stay.broken
    part = "" if stay.end - stay.start == tensor.nbytes else "part of "
    # The steps that set the inputs and return the outputs share the first and last instructions' time.
    start = min(max(stay.first - 1, 0), count - 1)
    last = stay.last if stay.broken else max(stay.last, 1)
    end = count if is_state else min(last, count)
    label = f"{part}{tensor.name or f'value {stay.value}'}: {tensor}"
    return BufferNote(arena, stay.start, stay.end - stay.start, start, end, label, Origin())


class _Piece(NamedTuple):
    start: int
    end: int
    stay: _Stay


class _Arena:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.stays: list[_Stay] = []
        self._pieces: list[_Piece] = []  # What was last written where: disjoint, and in order.

    def _under(self, region: Region) -> range:
        first = bisect_right(self._pieces, region.start, key=attrgetter("end"))
        found = range(first, bisect_left(self._pieces, region.end, key=attrgetter("start")))
        self._budget.spend(len(found))
        return found

    def _begin(self, value: int, start: int, end: int, step: int) -> _Piece:
        self.stays.append(_Stay(value, start, end, step, step))
        return _Piece(start, end, self.stays[-1])

    def holds(self, region: Region) -> bool:
        return any(self._pieces[index].stay.value == region.value for index in self._under(region))

    def write(self, region: Region, step: int) -> None:
        under = self._under(region)
        covered = self._pieces[under.start : under.stop]
        for piece in covered:
            piece.stay.last = min(piece.stay.last, step - 1)
            piece.stay.broken = True
        before = [piece._replace(end=region.start) for piece in covered[:1] if piece.start < region.start]
        after = [piece._replace(start=region.end) for piece in covered[-1:] if piece.end > region.end]
        written = self._begin(region.value, region.start, region.end, step)
        self._pieces[under.start : under.stop] = [*before, written, *after]

    def read(self, region: Region) -> list[_Stay]:
        if not self._under(region):  # Nothing has written it, so it is left from an earlier call.
            self.write(region, 0)
        for index in self._under(region):
            start, end, stay = self._pieces[index]
            if stay.broken:  # The rest of it lives on.
                self._pieces[index] = self._begin(stay.value, start, end, max(stay.last + 1, stay.first))
        return [self._pieces[index].stay for index in self._under(region)]
