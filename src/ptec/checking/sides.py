"""The sides of a program's branches and loops, and the words for those that no call has taken."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from enum import Enum
from typing import NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram

from ptec.frontend.graphs import all_nodes, python_notes
from ptec.frontend.origins import origin_of

COND, WHILE = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop


class Way(Enum):
    TRUE = "was never true"
    FALSE = "was never false"
    TURN = "never made a turn"
    EARLY = "was never left early"
    LATE = "never ran to its end"


class Side(NamedTuple):
    node: fx.Node
    way: Way


def has_count(loop: fx.Node) -> bool:
    """Then its first operand is the most turns that it makes."""
    return bool((python_notes(loop) or {}).get("has_count"))


def _ways(node: fx.Node) -> list[Way]:
    if node.target is COND:
        return [Way.TRUE, Way.FALSE]
    if node.target is not WHILE:
        return []
    may_break = has_count(node) and not python_notes(node)["is_counted"]
    return [Way.TURN, Way.EARLY, Way.LATE] if may_break else [Way.TURN]


def sides_of(program: ExportedProgram) -> list[Side]:
    return [Side(node, way) for node in all_nodes(program.graph_module) for way in _ways(node)]


def _is_own_flag(condition: object) -> bool:
    """Whether it comes from what the capture hands between branches, to remember such things as a `return`."""
    pending, seen = [condition], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, fx.Node) or node in seen or len(getattr(node.meta.get("val"), "shape", ())):
            continue
        seen.add(node)
        is_in_a_body = node.op == "placeholder" and node.name.startswith("operand")
        if is_in_a_body or node.target in (COND, WHILE):
            return True
        pending += node.all_input_nodes
    return False


def _decision(branch: fx.Node) -> object:
    condition = branch.args[0]
    while isinstance(condition, fx.Node) and condition.target is torch.sym_not:
        condition = condition.args[0]
    return condition


def _subject(node: fx.Node, tested: Collection[object]) -> str | None:
    """None for a branch that only repeats what the model's own tests have decided."""
    notes = python_notes(node)
    if not notes:
        name = "The condition of torch.cond" if node.target is COND else "torch.while_loop"
        return f"{name} {origin_of(node)}".strip()
    if node.target is WHILE:
        return f"The loop at {notes['line']}"
    if test := notes.get("test"):
        return f"{'The test' if test == 'whole' else 'A test within the statement'} at {notes['line']}"
    is_repeated = _decision(node) in tested or _is_own_flag(node.args[0])
    return None if is_repeated else f"The statement at {notes['line']}"


def _is_test(node: fx.Node) -> bool:
    return node.target is COND and bool((python_notes(node) or {"test": True}).get("test"))


def _sentences(subject: str, sides: list[Side], taken: Collection[Side]) -> Iterator[str]:
    """A line is compiled once for each layer that shares it, and for each turn of a loop that is unrolled."""
    nodes = list(dict.fromkeys(side.node for side in sides))
    missed = [side for side in sides if side not in taken]
    if len(missed) == len(sides) and nodes[0].target is COND:
        yield f"{subject} was never reached"
    elif missed and nodes[0].target is COND and not _is_test(nodes[0]):
        yield f"{subject} has a case that never came up"
    elif len(missed) == len(sides):
        yield f"{subject} {Way.TURN.value}"
    else:
        for way in Way:
            if count := sum(side.way is way for side in missed):
                places = f", in {count} of the {len(nodes)} places where it runs" if count < len(nodes) else ""
                yield f"{subject} {way.value}{places}"


def never_taken(sides: list[Side], taken: Collection[Side]) -> list[str]:
    tested = {_decision(side.node) for side in sides if _is_test(side.node)}
    by_subject: defaultdict[str, list[Side]] = defaultdict(list)
    for side in sides:
        if subject := _subject(side.node, tested):
            by_subject[subject].append(side)
    return [sentence for subject, own in by_subject.items() for sentence in _sentences(subject, own, taken)]
