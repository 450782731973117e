"""Choosing the chains that go by strips: those with which about so many bytes suffice, for the least extra work."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ptec import ops
from ptec.backends.tiling import costs
from ptec.backends.tiling.chains import Chain
from ptec.ir import Block, Function, Node, Value
from ptec.notes import Tiling
from ptec.ops import Builder
from ptec.passes import remove_dead
from ptec.passes.lifetimes import Lifetimes, all_lifetimes
from ptec.shapes import upper
from ptec.target import Target

_LONGEST_CHAIN = 96
_MOST_INSTRUCTIONS = 10_000_000  # The runtime then stops a call.
_NODE_INSTRUCTIONS = 6  # With those that compute a strip's sizes.
_MOST_TURNS = 256
_CALL_WORK = 4096  # What starting one operator costs, in multiplications.

# Whether a node may go by strips along this axis of its result.
Permission = Callable[[Node, int], bool]


class _Option(NamedTuple):
    """A chain, with what its memory and its cost follow from."""

    start: int
    end: int
    axis: int
    whole_bytes: int  # Live throughout the loop.
    strip_bytes: int  # The peak inside it, if one strip were the whole.
    reach: int
    units: float  # In the longest tensor.
    work: int

    def share(self, turns: int) -> float:
        """Of the whole, that one strip is."""
        return 1 - (self.reach - math.ceil(self.reach / turns)) / self.units

    def bytes(self, turns: int) -> float:
        return self.whole_bytes + self.strip_bytes * self.share(turns)

    @property
    def least_bytes(self) -> float:
        return self.bytes(min(self.reach, _MOST_TURNS))

    def turns_within(self, limit: float) -> int | None:
        step = math.floor(self.reach - self.units * (1 - (limit - self.whole_bytes) / self.strip_bytes))
        turns = max(2, math.ceil(self.reach / step)) if step > 0 else None
        return turns if turns and turns <= _MOST_TURNS else None

    def extra_work(self, turns: int) -> float:
        return self.work * max(0, turns * self.share(turns) - 1)

    def cost(self, turns: int) -> float:
        return self.extra_work(turns) + turns * (self.end - self.start) * _CALL_WORK + self.whole_bytes


class Loop(NamedTuple):
    block: int  # Its place in `all_lifetimes`.
    option: _Option
    turns: int


Plan = tuple[Loop, ...]


def _options(lifetimes: Lifetimes, start: int, axis: int, on_kernels: bool, permits: Permission) -> Iterator[_Option]:
    """The chain from `start`, at each length."""
    chain, last = Chain(lifetimes, start), min(len(lifetimes.nodes), start + _LONGEST_CHAIN)
    if not permits(lifetimes.nodes[start], axis) or not chain.begin(axis):
        return
    outer, peak, work, extent = lifetimes.before[start], 0, 0, float(upper(chain.length))
    live: dict[Value, int] = {}
    while True:
        node = lifetimes.nodes[chain.end - 1]
        if node not in chain.members:
            outer += sum(map(costs.held_bytes, node.outputs))
        elif not permits(node, chain.members[node][0]):
            return
        else:
            pairs = zip(node.inputs, chain.members[node][1].axes, strict=True)
            live |= {x: x.type.max_bytes for x, own in pairs if own is not None}
            before, live[node.output] = sum(live.values()), node.output.type.max_bytes
            live = {x: size for x, size in live.items() if lifetimes.outlives(x, chain.end)}
            peak = max(peak, costs.peak_bytes(node, before, sum(live.values()), on_kernels))
            work, rows = work + costs.work(node), chain.rows[node.output]
            extent = max(extent, float(rows.size * rows.stride))
            results = sum(x.type.max_bytes for x in chain.results)
            if (reach := chain.reach) > 1 and peak:
                inner = max(peak, results if chain.is_row_by_row else 2 * results)  # A copy drops the wrong rows.
                yield _Option(start, chain.end, axis, outer + results, inner, reach, extent / chain.unit, work)
        if chain.end == last or not chain.grow():
            return


class _Block:
    def __init__(self, lifetimes: Lifetimes, on_kernels: bool, permits: Permission) -> None:
        nodes, before = lifetimes.nodes, lifetimes.before
        self.peaks = [costs.peak_bytes(node, before[at], before[at + 1], on_kernels) for at, node in enumerate(nodes)]
        self._ending: list[list[_Option]] = [[] for _ in nodes]
        for start, node in enumerate(nodes):
            for axis in range(node.output.rank) if len(node.outputs) == 1 and not node.regions else ():
                for option in _options(lifetimes, start, axis, on_kernels, permits):
                    if option.least_bytes < max(self.peaks[start : option.end]):
                        self._ending[option.end - 1].append(option)

    def least_bytes(self) -> float:
        least = [0.0]  # For the nodes before each position.
        for peak, options in zip(self.peaks, self._ending, strict=True):
            tiled = (max(least[option.start], option.least_bytes) for option in options)
            least.append(min([max(least[-1], peak), *tiled]))
        return least[-1]

    def cheapest(self, limit: float) -> tuple[tuple[_Option, int], ...]:
        best: list[tuple[float, tuple[tuple[_Option, int], ...]]] = [(0, ())]  # For the nodes before each position.
        for peak, options in zip(self.peaks, self._ending, strict=True):
            cost, loops = best[-1] if peak <= limit else (math.inf, ())
            for option in options:
                earlier_cost, earlier = best[option.start]
                if (turns := option.turns_within(limit)) and earlier_cost + option.cost(turns) < cost:
                    cost, loops = earlier_cost + option.cost(turns), (*earlier, (option, turns))
            best.append((cost, loops))
        return best[-1][1]


def _lifetimes(function: Function) -> list[Lifetimes]:
    return [lifetimes for _, lifetimes in all_lifetimes(function.body, size=costs.held_bytes)]


def _loops_around(block: Block, function: Function) -> list[Node]:
    loops = (node for node in function.body.walk() if node.regions and node.op is not ops.IF)
    return [loop for loop in loops if any(block is region for x in (loop, *loop.nested()) for region in x.regions)]


def _most_turns(loop: Node) -> float:
    counted = loop.matching(ops.LOOP)
    return float(upper(counted.attrs.turns)) if counted else math.inf


class Tiler:
    """For a function that is scheduled. Its bytes are estimates: only the emitter knows the true ones."""

    def __init__(self, function: Function, on_kernels: bool, permits: Permission = lambda *_: True) -> None:
        self._blocks = [_Block(lifetimes, on_kernels, permits) for lifetimes in _lifetimes(function)]
        self._owners = [_loops_around(block, function) for block, _ in all_lifetimes(function.body)]
        self.most_bytes = max(max(block.peaks, default=0) for block in self._blocks)
        self.least_bytes = math.ceil(max(block.least_bytes() for block in self._blocks)) + 1

    def plan(self, limit: float) -> Plan:
        """For a limit of at least `least_bytes`."""
        return tuple(Loop(at, *loop) for at, block in enumerate(self._blocks) for loop in block.cheapest(limit))

    def shortened_loops(self, plan: Plan) -> dict[Node, int]:
        """The model's own loops that may no longer run to their end, with about how many turns are left to them."""
        found = {}
        for block, option, turns in plan:
            owners = self._owners[block]
            wanted = math.prod(map(_most_turns, owners))
            allowed = _MOST_INSTRUCTIONS // (turns * (option.end - option.start) * _NODE_INSTRUCTIONS)
            if owners and wanted > allowed:
                found[owners[-1]] = allowed
        return found


def tile(function: Function, target: Target, plan: Plan, on_kernels: bool = True) -> list[Tiling]:
    """Carries out a plan for this function, or for a copy of it."""
    lifetimes, work = _lifetimes(function), max(1, sum(map(costs.work, function.body.walk())))
    chains, notes = [], []
    for block, option, turns in plan:
        chains.append(chain := Chain(lifetimes[block], option.start))
        chain.begin(option.axis)
        while chain.end < option.end:
            chain.grow()
        members = list(chain.members)
        notes.append(Tiling(members[0].origin, members[-1].origin, turns, option.extra_work(turns) / work))
    for chain, loop in zip(chains[::-1], plan[::-1], strict=True):  # Last first, since each replaces its results.
        chain.make_loop(Builder(function, target), loop.turns, channels_last=not on_kernels)
    remove_dead(function)
    return notes
