"""Cutting delegates, so that XNNPACK's workspace stays small and few weights are held twice while they load.

What crosses a cut lies in the arena, which is packed far better than the workspace. Delegates share one workspace, so a
method needs the largest arena of any moment plus the largest workspace of any delegate. A cut changes no result.
"""

import heapq
import math
from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import accumulate, count

from ptec import ops
from ptec.analysis.workspace import Step, packed_matrices, workspace_bytes
from ptec.backends.xnnpack.plain import plain
from ptec.ir import Function, Node, Trait
from ptec.ops.attributes import Matmul
from ptec.passes.aliases import is_free
from ptec.passes.lifetimes import Lifetimes, all_lifetimes
from ptec.passes.schedule import IN_PLACE
from ptec.target import Target

_LAYERS = (ops.LINEAR, ops.CONV, ops.CONV_TRANSPOSE)
_CLAMPING = (*_LAYERS, ops.MAX_POOL, ops.AVG_POOL)
_LOPSIDED = 0.25  # A cut at the very end of a piece counts as this much wider than one in its middle.
_SHORTEST_SHARE = 16  # No part is less than a sixteenth of its piece, so that cutting takes n log n steps.
_WEIGHT_SHARES = 8  # However large the model, no more delegates than about this are made for the sake of loading.


def _scratch(node: Node) -> int:
    if plain(node) not in (ops.MATMUL, ops.LINEAR) or node.inputs[1].is_constant:
        return 0
    *batch, columns, depth = node.inputs[1].type.bounds
    if isinstance(node.attrs, Matmul) and not node.attrs.transpose_b:
        columns, depth = depth, columns
    return packed_matrices(math.prod(batch), depth, columns)


def _is_fused(node: Node) -> bool:
    """Whether it is a clamp that is written into the layer before it."""
    if plain(node) is not ops.CLAMP:
        return False
    x = node.inputs[0]
    return x.node is not None and plain(x.node) in _CLAMPING and x.only_user is node


class _Run:
    """Consecutive nodes that one delegate could take."""

    def __init__(self, nodes: list[Node], lifetimes: Lifetimes) -> None:
        self.nodes, self.lifetimes, self.start = nodes, lifetimes, lifetimes.time[nodes[0]]
        self.sizes = [node.output.type.max_bytes for node in nodes]
        self.last_uses = [lifetimes.last_use[node.output] - self.start for node in nodes]
        self.steps = [Step(x.inputs, x.output, self._is_in_place(x), _scratch(x)) for x in nodes]
        self.fused = {
            at for at, node in enumerate(nodes) if at and _is_fused(node) and nodes[at - 1] is node.inputs[0].node
        }
        self.weights = [
            sum(x.type.max_bytes for x in node.inputs if x.is_constant) if plain(node) in _LAYERS else 0
            for node in nodes
        ]

    @staticmethod
    def _is_in_place(node: Node) -> bool:
        return Trait.ELEMENTWISE in plain(node).traits or plain(node) in (ops.SOFTMAX, ops.RESHAPE)

    def live_before(self, at: int) -> int:
        return self.lifetimes.before[self.start + at]


class _Piece:
    def __init__(self, run: _Run, start: int, end: int) -> None:
        self.run, self.start, self.end = run, start, end
        self.parts: list[_Piece] = []

    @cached_property
    def arena(self) -> int:
        run = self.run
        results = sum(run.sizes[at] for at in range(self.start, self.end) if run.last_uses[at] >= self.end)
        return run.live_before(self.start) + results

    @cached_property
    def workspace(self) -> int:
        run = self.run
        steps: list[Step] = []
        sizes: dict[Hashable, int] = {}
        for at in range(self.start, self.end):
            step = run.steps[at]
            if at in run.fused:
                layer = steps.pop()
                sizes.pop(layer.output)
                step = layer._replace(output=step.output)
            steps.append(step)
            if run.last_uses[at] < self.end:
                sizes[step.output] = run.sizes[at]
        return workspace_bytes(steps, sizes)

    def halves(self, lo: int, hi: int) -> list["_Piece"]:
        """Cut before one of the nodes from `lo` to `hi`, where the fewest bytes cross. Nothing if there is none."""
        run, length = self.run, self.end - self.start

        def cost(at: int) -> float:
            return run.live_before(at) * (1 + _LOPSIDED * abs(2 * (at - self.start) / length - 1))

        places = [at for at in range(lo, hi + 1) if plain(run.nodes[at]) is not ops.CLAMP]
        if not places:
            return []
        best = min(places, key=cost)
        return [_Piece(run, self.start, best), _Piece(run, best, self.end)]

    def leaves(self) -> Iterator["_Piece"]:
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()


def _by_weights(piece: _Piece, most: int) -> list[_Piece]:
    totals = list(accumulate(piece.run.weights[piece.start : piece.end]))
    if totals[-1] <= most:
        return [piece]
    # `most` is at least twice any layer's weights, so some sum of layers lies in the middle half.
    middle = [at for at, total in enumerate(totals, piece.start + 1) if totals[-1] <= 4 * total <= 3 * totals[-1]]
    halves = piece.halves(middle[0], middle[-1])
    return [part for half in halves for part in _by_weights(half, most)] or [piece]


def _arena_outside(lifetimes: Lifetimes, delegated: set[Node]) -> int:
    """The most that any other node of a block needs."""
    needs = [lifetimes.before[len(lifetimes.nodes)]]
    for time, node in enumerate(lifetimes.nodes):
        if node not in delegated:
            shares = node.regions or node.op in IN_PLACE or Trait.ELEMENTWISE in node.op.traits or is_free(node)
            made = sum(x.type.max_bytes for x in node.outputs)
            needs.append(lifetimes.before[time + 1] if shares else lifetimes.before[time] + made)
    return max(needs)


def _cut_for_workspace(pieces: list[_Piece], least_arena: int, cut_bytes: int) -> None:
    """Halves the piece with the largest workspace again and again, and keeps the cuts up to the best moment."""
    order = count()
    by_workspace = [(-piece.workspace, next(order), piece) for piece in pieces]
    by_arena = [(-piece.arena, next(order), piece) for piece in pieces]
    heapq.heapify(by_workspace)
    heapq.heapify(by_arena)
    halved: list[_Piece] = []
    best_cost, best_count = math.inf, 0
    while True:
        while by_arena[0][2].parts:
            heapq.heappop(by_arena)
        piece, price = heapq.heappop(by_workspace)[2], len(halved) * cut_bytes
        cost = max(least_arena, by_arena[0][2].arena) + piece.workspace + price
        if cost < best_cost:
            best_cost, best_count = cost, len(halved)
        margin = max(1, (piece.end - piece.start) // _SHORTEST_SHARE)
        if not piece.workspace or least_arena + price + cut_bytes >= best_cost:
            break
        piece.parts = piece.halves(piece.start + margin, piece.end - margin)
        if not piece.parts:
            break
        halved.append(piece)
        for part in piece.parts:
            heapq.heappush(by_workspace, (-part.workspace, next(order), part))
            heapq.heappush(by_arena, (-part.arena, next(order), part))
    for piece in halved[best_count:]:
        piece.parts = []


def cut(function: Function, target: Target, runs: list[list[Node]]) -> list[list[Node]]:
    if not runs:
        return []
    lifetimes = dict(all_lifetimes(function.body))
    wholes = [_Piece(_Run(nodes, lifetimes[nodes[0].block or function.body]), 0, len(nodes)) for nodes in runs]
    weights = [size for whole in wholes for size in whole.run.weights]
    most = max(target.profile.delegate_weight_bytes, 2 * max(weights), sum(weights) // _WEIGHT_SHARES)
    pieces = [piece for whole in wholes for piece in _by_weights(whole, most)]
    delegated = {node for nodes in runs for node in nodes}
    least_arena = max(_arena_outside(block, delegated) for block in lifetimes.values())
    _cut_for_workspace(pieces, least_arena, target.profile.cut_bytes)
    return [leaf.run.nodes[leaf.start : leaf.end] for piece in pieces for leaf in piece.leaves()]
