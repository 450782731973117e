"""Finds tensors that are read after another has overwritten them, by liveness and one sweep over the instructions."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from ptec import target
from ptec.analysis.accesses import Region, Step
from ptec.analysis.structure import Fault
from ptec.flatbuffer import Budget
from ptec.pte.model import KernelCall, Method

_PLAIN_COPIES = frozenset({"aten::clone.out", "aten::copy_", "aten::view_copy.out", "aten::alias_copy.out"})
_BITS_PER_ITEM = 512  # Sets of regions are integers, and this many of their bits cost one item of the budget.


def overwrite_faults(method: Method, steps: list[Step], budget: Budget) -> Iterator[Fault]:
    def name(region: Region) -> str:
        return f"value {region.value} ({method.values[region.value]}, arena {region.arena} at {region.start:,})"

    for number, written, victim in _Sweep(steps, budget).run():
        if number:
            yield Fault("overwrite", f"it writes {name(written)} over {name(victim)}, which is read later", number - 1)
        else:
            yield Fault("overwrite", f"the input {name(written)} overwrites {name(victim)}, which is read later")
    for position, (instruction, step) in enumerate(zip(method.instructions, steps[1:-1], strict=True)):
        in_place = isinstance(instruction, KernelCall) and _may_run_in_place(instruction.operator)
        for written, victim in _overlaps_within(step, budget):
            if not (in_place and written.start == victim.start):
                yield Fault("overwrite", f"it writes {name(written)} over its own input, {name(victim)}", position)


def _may_run_in_place(operator: str) -> bool:
    kernel = target.find(operator)
    return kernel is None or kernel.in_place or operator in _PLAIN_COPIES


def _overlaps_within(step: Step, budget: Budget) -> Iterator[tuple[Region, Region]]:
    if step.writes and step.reads:
        inputs = _RegionSet(budget, step.reads)
        for written in step.writes:
            yield from ((written, read) for read in inputs.overlapping(written))


class _RegionSet:
    """Regions sorted by start within classes of similar size, so that a search looks only at near neighbours."""

    def __init__(self, budget: Budget, regions: Iterable[Region] = ()) -> None:
        self._budget = budget
        self._members: set[Region] = set()
        self._classes: dict[int, dict[int, list[tuple[int, int, int, Region]]]] = defaultdict(lambda: defaultdict(list))
        for region in regions:
            self.add(region)

    def _place(self, region: Region) -> tuple[list[tuple[int, int, int, Region]], tuple[int, int, int, Region]]:
        entries = self._classes[region.arena][(region.end - region.start).bit_length()]
        return entries, (region.start, region.value, id(region), region)

    def add(self, region: Region) -> None:
        if region not in self._members:
            self._members.add(region)
            insort(*self._place(region))

    def discard(self, region: Region) -> None:
        if region in self._members:
            self._members.remove(region)
            entries, entry = self._place(region)
            del entries[bisect_left(entries, entry[:3])]

    def overlapping(self, region: Region) -> list[Region]:
        found: list[Region] = []
        for bits, entries in self._classes[region.arena].items():
            near = entries[bisect_left(entries, (region.start - (1 << bits),)) : bisect_left(entries, (region.end,))]
            self._budget.spend(len(near))
            found += (other for *_, other in near if other.end > region.start and other is not region)
        return found


@dataclass(eq=False)
class _Block:
    """Steps that always run together. Its sets of regions are bit masks."""

    steps: range
    successors: list["_Block"] = field(default_factory=list)
    predecessors: list["_Block"] = field(default_factory=list)
    needs: int = 0  # Read before the block fills them.
    replaces: int = 0
    fills: int = 0
    live_in: int = 0
    live_out: int = 0
    filled_in: int = 0  # Filled on some path to here.
    reached: bool = False


class _Sweep:
    def __init__(self, steps: list[Step], budget: Budget) -> None:
        self._steps = steps
        self._budget = budget
        # A view is never filled, so is never a victim: what it shows is whatever was last written there.
        self._regions = list(dict.fromkeys(region for step in steps for region in (*step.writes, *step.begins)))
        self._bits = {region: bit for bit, region in enumerate(self._regions)}
        self._mask_cost = 1 + len(self._regions) // _BITS_PER_ITEM
        self._blocks = self._split()

    def run(self) -> Iterator[tuple[int, Region, Region]]:
        """Each step that writes over a live region, with what it writes and the victim."""
        self._solve_liveness()
        self._solve_filled()
        held, held_mask = _RegionSet(self._budget), 0
        for block in self._blocks:
            if not (block.reached and block.fills):
                continue
            wanted = block.live_in & block.filled_in
            for region in self._members(held_mask & ~wanted):
                held.discard(region)
            for region in self._members(wanted & ~held_mask):
                held.add(region)
            yield from self._walk(block, held)
            held_mask = block.live_out & (block.filled_in | block.fills)

    def _walk(self, block: _Block, held: _RegionSet) -> Iterator[tuple[int, Region, Region]]:
        for number, dead in zip(block.steps, self._deaths(block), strict=True):
            step = self._steps[number]
            for region in dead:
                held.discard(region)
            for region in step.begins:
                if region not in dead:
                    held.add(region)
            for region in sorted(step.writes, key=dead.__contains__):  # Unused results last, to meet the used ones.
                for victim in held.overlapping(region):
                    held.discard(victim)
                    yield number, region, victim
                if region not in dead:
                    held.add(region)

    def _deaths(self, block: _Block) -> list[set[Region]]:
        """For each step, the regions that it touches and that are not needed after it."""
        needed: dict[Region, bool] = {}
        live_out = block.live_out.to_bytes(len(self._regions) // 8 + 1, "little")

        def is_needed(region: Region) -> bool:
            bit = self._bits.get(region)
            return needed.get(region, bit is not None and bool(live_out[bit // 8] >> bit % 8 & 1))

        deaths = []
        for number in reversed(block.steps):
            step = self._steps[number]
            replaced = (*step.writes, *step.begins, *step.ends)
            deaths.append({region for region in (*step.reads, *replaced) if not is_needed(region)})
            needed.update(dict.fromkeys(replaced, False))
            needed.update(dict.fromkeys(step.reads, True))
        return deaths[::-1]

    def _split(self) -> list[_Block]:
        starts = {0, len(self._steps)}
        for number, step in enumerate(self._steps):
            if step.successors != (number + 1,):
                starts.update(step.successors, (number + 1,))
        blocks = {start: self._summarize(range(start, end)) for start, end in pairwise(sorted(starts))}
        for block in blocks.values():
            block.successors = [blocks[start] for start in self._steps[block.steps[-1]].successors]
            for successor in block.successors:
                successor.predecessors.append(block)
        return list(blocks.values())

    def _summarize(self, numbers: range) -> _Block:
        needs: set[Region] = set()
        replaces: set[Region] = set()
        fills: set[Region] = set()
        for step in map(self._steps.__getitem__, numbers):
            self._budget.spend(len(step.ends))
            needs.update(region for region in step.reads if region not in replaces)
            replaces.update(step.writes, step.begins, step.ends)
            fills.update(step.writes, step.begins)
        return _Block(numbers, needs=self._mask(needs), replaces=self._mask(replaces), fills=self._mask(fills))

    def _mask(self, regions: set[Region]) -> int:
        self._budget.spend(self._mask_cost)
        flags = bytearray(len(self._regions) // 8 + 1)
        for region in regions:
            if (bit := self._bits.get(region)) is not None:
                flags[bit // 8] |= 1 << bit % 8
        return int.from_bytes(flags, "little")

    def _members(self, mask: int) -> Iterator[Region]:
        while mask:
            self._budget.spend(self._mask_cost)
            bit = mask.bit_length() - 1
            mask ^= 1 << bit
            yield self._regions[bit]

    def _solve_liveness(self) -> None:
        pending = dict.fromkeys(self._blocks)
        while pending:
            block, _ = pending.popitem()
            self._budget.spend(self._mask_cost + len(block.predecessors))
            for successor in block.successors:
                block.live_out |= successor.live_in
            live_in = block.needs | block.live_out & ~block.replaces
            if live_in != block.live_in:
                block.live_in = live_in
                for predecessor in block.predecessors:
                    pending.setdefault(predecessor)

    def _solve_filled(self) -> None:
        self._blocks[0].reached = changed = True
        while changed:
            changed = False
            for block in self._blocks:
                self._budget.spend(self._mask_cost)
                for successor in block.successors if block.reached else ():
                    filled = successor.filled_in | block.filled_in | block.fills
                    changed |= filled != successor.filled_in or not successor.reached
                    successor.filled_in, successor.reached = filled, True
