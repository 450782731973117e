"""One depth-first run of the skyline search, which fills the arena from the bottom up.

Each step takes the most constrained valley of the skyline and places one buffer on its floor; if that fails, it bans
the buffer from there. Sections, components and bounding by unplaced bytes are ideas from Google's MiniMalloc.

The same code runs as plain Python on lists and under numba on arrays, so it keeps to what numba can compile.
"""

from typing import NamedTuple

FOUND, GAVE_UP, IMPOSSIBLE = 0, 1, 2
SKY = 1 << 60  # the `lowest` of a placed buffer, and the `floor` of a finished section
BLAME = 64  # the weight of a section that has never failed, and what each failure adds
STEPS, TRAIL_TOP = 0, 1  # the places in `State.counters`
FRAME = 4  # a decision is a buffer, the trail's top before it, and its component's first and last section


class State(NamedTuple):
    """Only the first group must be filled in; the others need just their lengths."""

    # For each buffer.
    first: list[int]
    last: list[int]
    size: list[int]
    ceiling: list[int]  # the highest offset at which it fits
    priority: list[int]
    # For each section, and one more.
    weight: list[int]  # grows when the section fails, and is kept from run to run
    opening: list[int]  # the first buffer that starts here or later
    # The lists of each section's buffers and of each buffer's conflicts, end to end, and where each begins.
    members: list[int]
    members_at: list[int]
    rivals: list[int]
    rivals_at: list[int]

    # For each buffer.
    offset: list[int]
    lowest: list[int]  # the lowest offset still open to it
    banned: list[int]  # the offset it must lie above, while no placed buffer can carry it there; otherwise -1
    # For each section.
    floor: list[int]  # the least `lowest` of its buffers
    support: list[int]  # how many of them have that least
    unplaced: list[int]  # bytes
    links: list[int]  # unplaced buffers that reach into the next section

    trail: list[int]  # what to undo: (buffer, lowest, banned) or (~section, floor, support)
    decisions: list[int]
    counters: list[int]


def run(state: State, top: int, fail_limit: int, step_limit: int) -> int:
    """Tries to place every buffer under `top`, until `fail_limit` dead ends or until the steps reach `step_limit`."""
    _reset(state)
    decisions = state.decisions
    depth = fails = start = 0
    end = len(state.floor)
    alive = _settle(state, 0, end, top)
    while fails <= fail_limit and state.counters[STEPS] < step_limit and state.counters[TRAIL_TOP] < len(state.trail):
        if alive:
            start, end, valley = _choose_valley(state, start, top)
            if valley < 0:
                return FOUND
            buffer = _choose_buffer(state, valley)
            decisions[depth] = buffer
            decisions[depth + 1] = state.counters[TRAIL_TOP]
            decisions[depth + 2] = start
            decisions[depth + 3] = end
            depth += FRAME
            alive = _place(state, buffer, top)
        else:
            fails += 1
            while True:  # skip the decisions made in other components: they cannot have caused this failure
                depth -= FRAME
                if depth < 0:
                    return IMPOSSIBLE
                _count(state, decisions[depth], 1)
                if decisions[depth + 2] < end and start < decisions[depth + 3]:
                    break
            _undo(state, decisions[depth + 1])
            start, end = decisions[depth + 2], decisions[depth + 3]
            alive = _ban(state, decisions[depth], top)
        alive = alive and _lift_banned(state, start, end, top)
    return GAVE_UP


def _reset(state: State) -> None:
    state.counters[TRAIL_TOP] = 0
    state.counters[STEPS] += len(state.members)
    for section in range(len(state.floor)):
        state.floor[section] = state.support[section] = state.unplaced[section] = state.links[section] = 0
    for buffer in range(len(state.size)):
        state.lowest[buffer] = 0
        state.banned[buffer] = -1
        _count(state, buffer, 1)


def _count(state: State, buffer: int, sign: int) -> None:
    """Adds a buffer to the unplaced ones, or takes it from them."""
    unplaced, links, size = state.unplaced, state.links, state.size[buffer]
    for section in range(state.first[buffer], state.last[buffer]):
        unplaced[section] += sign * size
        links[section] += sign
    links[state.last[buffer] - 1] -= sign


def _choose_valley(state: State, start: int, top: int) -> tuple[int, int, int]:
    """The first unfinished component, and its section in a valley that has the fewest options for its weight."""
    floor, links = state.floor, state.links
    while start < len(floor) and floor[start] == SKY:
        start += 1
    best, best_options = -1, 0
    end = start
    more = start < len(floor)
    while more:
        left, level = end, floor[end]
        while links[end] and floor[end + 1] == level:
            end += 1
        more = links[end] > 0
        end += 1
        if (left == start or floor[left - 1] > level) and (not more or floor[end] > level):
            for section in range(left, end):
                options = state.support[section]
                if level + state.unplaced[section] < top:  # a gap is an option too
                    options += 1
                if best < 0 or options * state.weight[best] < best_options * state.weight[section]:
                    best, best_options = section, options
    state.counters[STEPS] += 2 * (end - start)
    return start, end, best


def _choose_buffer(state: State, section: int) -> int:
    best = -1
    for at in range(state.members_at[section], state.members_at[section + 1]):
        buffer = state.members[at]
        if state.lowest[buffer] == state.floor[section] and (best < 0 or state.priority[buffer] > state.priority[best]):
            best = buffer
    return best


def _place(state: State, buffer: int, top: int) -> bool:
    state.offset[buffer] = state.lowest[buffer]
    roof = state.offset[buffer] + state.size[buffer]
    start, end = state.first[buffer], state.last[buffer]
    _count(state, buffer, -1)
    if state.offset[buffer] > state.ceiling[buffer]:
        return False
    _lift(state, buffer, SKY, -1)
    for at in range(state.rivals_at[buffer], state.rivals_at[buffer + 1]):
        rival = state.rivals[at]
        if state.lowest[rival] < roof or 0 <= state.banned[rival] < roof:
            _lift(state, rival, max(roof, state.lowest[rival]), -1)
            start, end = min(start, state.first[rival]), max(end, state.last[rival])
    return _settle(state, start, end, top)


def _ban(state: State, buffer: int, top: int) -> bool:
    """Bans a buffer from its lowest offset, and its twins too: they would fail there in the same way."""
    start, end, level = state.first[buffer], state.last[buffer], state.lowest[buffer]
    for twin in range(state.opening[start], state.opening[start + 1]):
        same = state.size[twin] == state.size[buffer] and state.ceiling[twin] == state.ceiling[buffer]
        if same and state.last[twin] == end and state.lowest[twin] == level:
            _lift(state, twin, level + 1, level)
    return _settle(state, start, end, top)


def _lift_banned(state: State, start: int, end: int, top: int) -> bool:
    """Nothing gains by floating, so a banned buffer must rest on a rival that is still to be placed."""
    lowest, banned = state.lowest, state.banned
    state.counters[STEPS] += (state.opening[end] - state.opening[start]) // 4
    for buffer in range(state.opening[start], state.opening[end]):
        if banned[buffer] < 0:
            continue
        rest = SKY
        for at in range(state.rivals_at[buffer], state.rivals_at[buffer + 1]):
            rest = min(rest, lowest[state.rivals[at]] + state.size[state.rivals[at]])
        state.counters[STEPS] += state.rivals_at[buffer + 1] - state.rivals_at[buffer]
        if rest > state.ceiling[buffer]:
            state.weight[state.first[buffer]] += BLAME
            return False
        if rest > lowest[buffer]:
            _lift(state, buffer, rest, banned[buffer])
            if not _settle(state, state.first[buffer], state.last[buffer], top):
                return False
    return True


def _lift(state: State, buffer: int, lowest: int, banned: int) -> None:
    """Raises a buffer's lowest offset. The sections that lose their support must then be settled."""
    floor, support, before = state.floor, state.support, state.lowest[buffer]
    _remember(state, buffer, before, state.banned[buffer])
    state.lowest[buffer], state.banned[buffer] = lowest, banned
    if lowest > before:
        state.counters[STEPS] += 8 + state.last[buffer] - state.first[buffer]
        for section in range(state.first[buffer], state.last[buffer]):
            if floor[section] == before:
                _remember(state, ~section, before, support[section])
                support[section] -= 1


def _settle(state: State, start: int, end: int, top: int) -> bool:
    """Raises the floors that have no support, and says whether the unplaced bytes still fit above them."""
    lowest, members = state.lowest, state.members
    fits = True
    for section in range(start, end):
        if state.support[section] or state.floor[section] == SKY:
            continue
        floor, support = SKY, 0
        for at in range(state.members_at[section], state.members_at[section + 1]):
            level = lowest[members[at]]
            if level <= floor:
                support = support + 1 if level == floor else 1
                floor = level
        state.counters[STEPS] += 8 + state.members_at[section + 1] - state.members_at[section]
        _remember(state, ~section, state.floor[section], 0)
        state.floor[section], state.support[section] = floor, support
        if floor < SKY and floor + state.unplaced[section] > top:
            state.weight[section] += BLAME
            fits = False
    return fits


def _remember(state: State, key: int, level: int, detail: int) -> None:
    at = state.counters[TRAIL_TOP]
    if at < len(state.trail):  # a full trail ends the run
        state.trail[at], state.trail[at + 1], state.trail[at + 2] = key, level, detail
        state.counters[TRAIL_TOP] = at + 3


def _undo(state: State, mark: int) -> None:
    trail = state.trail
    state.counters[STEPS] += state.counters[TRAIL_TOP] - mark
    for at in range(state.counters[TRAIL_TOP] - 3, mark - 1, -3):
        key = trail[at]
        if key >= 0:
            state.lowest[key], state.banned[key] = trail[at + 1], trail[at + 2]
        else:
            state.floor[~key], state.support[~key] = trail[at + 1], trail[at + 2]
    state.counters[TRAIL_TOP] = mark
