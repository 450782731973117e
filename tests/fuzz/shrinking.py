"""Making a failing graph as short as it can be while it fails in the same way."""

import re
from dataclasses import replace

from tests.fuzz.graphs import assigned, variables
from tests.fuzz.oracle import Runs, Unsound


def _pruned(graph):
    """Without the lines that no output and no write needs."""
    needed, lines = set(graph.outputs), []
    for line in reversed(graph.lines):
        if assigned(line) in (None, *needed):
            lines.insert(0, line)
            needed.update(variables(line))
    return replace(graph, lines=lines)


def _bypassing(graph, line, other):
    def renamed(text):
        return re.sub(rf"\b{assigned(line)}\b", other, text)

    lines = [renamed(kept) for kept in graph.lines if kept != line]
    return replace(graph, lines=lines, outputs=list(map(renamed, graph.outputs)))


def _simpler(graph):
    """The boldest first."""
    for name in filter(None, map(assigned, graph.lines)):
        if graph.outputs != [name]:
            yield replace(graph, outputs=[name])
    for at, line in reversed(list(enumerate(graph.lines))):
        if not assigned(line):
            yield replace(graph, lines=graph.lines[:at] + graph.lines[at + 1 :])
            continue
        for other in dict.fromkeys(name for name in variables(line)[1:] if name[0] != "w"):
            yield _bypassing(graph, line, other)
    if graph.small_tiles:
        yield replace(graph, small_tiles=False)
    if graph.learned:
        yield replace(graph, learned=False)


def _is_sound(graph):
    try:
        Runs(graph)
    except (Unsound, TypeError):
        return False
    return True


def shrunk(graph, verdict, judge):
    """The shortest graph found for which `judge` gives the same outcome, and its verdict."""
    tried = set()
    while True:
        for candidate in map(_pruned, _simpler(graph)):
            if str(candidate) not in tried and _is_sound(candidate):
                tried.add(str(candidate))
                if (found := judge(candidate)).outcome == verdict.outcome:
                    graph, verdict = candidate, found
                    break
        else:
            return graph, verdict
