"""Places buffers one at a time, each in the tightest gap that those before it leave."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from ptec.memory.problem import Problem

_LOOKAHEAD = 64  # sections searched for a buffer's fullest one, so that ordering stays linear
_MOST_RETRIES = 8
_RETRY_BUDGET = 16_000  # buffers placed


def best_fit(problem: Problem, target: int) -> list[int]:
    """The first placement that is no higher than `target`, or else the lowest of those tried."""
    placer = _Placer(problem)
    tried = []
    for order in _orders(problem):
        offsets = placer.place(order)
        if problem.height(offsets) <= target:
            return offsets
        tried.append((problem.height(offsets), offsets, order))
    _, best, order = min(tried)
    offsets = best
    for _ in range(min(_MOST_RETRIES, _RETRY_BUDGET // len(order))):
        # What stuck out goes earlier next time.
        turn = {b: at if offsets[b] + problem.bare_size[b] > target else 2 * at for at, b in enumerate(order)}
        order = sorted(order, key=turn.__getitem__)
        offsets = placer.place(order)
        best = min(best, offsets, key=problem.height)
        if problem.height(best) <= target:
            break
    return best


def _orders(problem: Problem) -> Iterator[list[int]]:
    size, first, last = problem.size, problem.first, problem.last
    buffers = range(len(size))
    yield sorted(buffers, key=lambda b: -size[b])
    yield sorted(buffers, key=lambda b: -size[b] * problem.duration[b])
    # A buffer that lasts, such as a mask, splits the free space of every layer unless it lies at the bottom.
    brief = [2 * (last[b] - first[b]) <= problem.sections for b in buffers]
    load = problem.per_section(size)
    fullest = [max(load[first[b] : min(last[b], first[b] + _LOOKAHEAD)]) for b in buffers]
    yield sorted(buffers, key=lambda b: (brief[b], -fullest[b], -size[b]))
    yield sorted(buffers, key=lambda b: (brief[b], -size[b]))
    yield sorted(buffers, key=lambda b: (-last[b], -size[b]))


class _Placer:
    """A segment tree over the sections holds the address ranges in use, merged.

    So the cost of placing a buffer follows the number of gaps around it, not the number of its conflicts.
    """

    def __init__(self, problem: Problem) -> None:
        self._size = problem.size
        leaves = 1 << problem.sections.bit_length()
        self._own = [
            _tile(first + leaves, last + leaves) for first, last in zip(problem.first, problem.last, strict=True)
        ]
        self._used = {node for nodes in self._own for node in nodes}
        ancestors: list[tuple[int, ...]] = [()] * (2 * leaves)
        for node in range(2, 2 * leaves):
            parent = node >> 1
            ancestors[node] = (*ancestors[parent], parent) if parent in self._used else ancestors[parent]
        self._above = [{above for node in nodes for above in ancestors[node]} for nodes in self._own]

    def place(self, order: Iterable[int]) -> list[int]:
        throughout: dict[int, list[int]] = {node: [] for node in self._used}  # in use in all of the node's sections
        sometime: dict[int, list[int]] = {node: [] for node in self._used}  # in use in any of them
        offsets = [0] * len(self._size)
        for buffer in order:
            own, above = self._own[buffer], self._above[buffer]
            taken = [sometime[node] for node in own] + [throughout[node] for node in above]
            low = offsets[buffer] = _tightest_gap(taken, self._size[buffer])
            high = low + self._size[buffer]
            for node in own:
                _add(throughout[node], low, high)
                _add(sometime[node], low, high)
            for node in above:
                _add(sometime[node], low, high)
        return offsets


def _tile(low: int, high: int) -> list[int]:
    """The fewest tree nodes that cover the leaves from `low` to `high - 1`."""
    nodes = []
    while low < high:
        if low & 1:
            nodes.append(low)
        if high & 1:
            nodes.append(high - 1)
        low, high = (low + 1) >> 1, high >> 1
    return nodes


def _add(edges: list[int], low: int, high: int) -> None:
    """Merges a range into disjoint ranges, kept as a flat sorted list of their edges."""
    left, right = bisect_left(edges, low), bisect_right(edges, high)
    # An end that falls within a range, after an odd number of edges, is no edge.
    start = [] if left & 1 else [low]
    end = [] if right & 1 else [high]
    edges[left:right] = start + end


def _tightest_gap(taken: list[list[int]], size: int) -> int:
    edges = [edge for ranges in taken for edge in ranges]
    best = room = -1
    top = 0
    for low, high in zip(sorted(edges[::2]), sorted(edges[1::2]), strict=True):
        if size <= low - top and (best < 0 or low - top < room):
            best, room = top, low - top
        top = high
    return top if best < 0 else best
