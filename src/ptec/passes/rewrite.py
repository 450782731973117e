"""The driver of rewrite rules: small functions, indexed by the operation at the root of their pattern."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from typing_extensions import TypeVar

from ptec import ops
from ptec.ir import Attributes, Block, Function, Node, Op, Trait, Value
from ptec.ops import Builder
from ptec.shapes import same_shape
from ptec.target import Target

# Gives the values that replace the node's results, built before the node, or None if it does not apply.
Rule = Callable[[Builder, Node[Any]], Value | Sequence[Value] | None]
_Result = TypeVar("_Result", bound=Value | Sequence[Value] | None)
_Attrs = TypeVar("_Attrs", bound=Attributes, default=Attributes)
Facts = TypeVar("Facts")
InformedRules = Mapping[Op, Callable[[Builder, Node[Any], Facts], Value | None]]

_LONGEST_LINEAGE = 200


class Registration(Protocol[_Attrs]):
    """A decorator that takes only a rule for nodes with these attributes."""

    def __call__(
        self, rule: Callable[[Builder, Node[_Attrs]], _Result], /
    ) -> Callable[[Builder, Node[_Attrs]], _Result]: ...


class Rules:
    def __init__(self, entries: Sequence[tuple[Op | Trait, Rule]] = ()) -> None:
        self._entries = list(entries)
        self._by_op: dict[Op, list[Rule]] = {}

    def __add__(self, other: Rules) -> Rules:
        return Rules(self._entries + other._entries)

    def wrapped(self, wrap: Callable[[Rule], Rule]) -> Rules:
        return Rules([(root, wrap(rule)) for root, rule in self._entries])

    def on(self, *roots: Op[_Attrs] | Trait) -> Registration[_Attrs]:
        def register(rule: Any) -> Any:
            self._entries += [(root, rule) for root in roots]
            return rule

        return register

    def __getitem__(self, op: Op) -> list[Rule]:
        if op not in self._by_op:
            self._by_op[op] = [
                rule for root, rule in self._entries if root is op or (isinstance(root, Trait) and root in op.traits)
            ]
        return self._by_op[op]


def erase_unused(node: Node) -> None:
    """Erases `node`, and then whatever only it needed, so that rules see true numbers of users."""
    pending = [node]
    while pending:
        node = pending.pop()
        producers = [value.node for value in node.inputs if value.node]
        node.erase()
        pending += [p for p in dict.fromkeys(producers) if _is_unused(p)]


def _is_unused(node: Node) -> bool:
    return not (node.has_effect or node.binds or node.regions or any(value.users for value in node.outputs))


def _folded(b: Builder, node: Node) -> Sequence[Value] | None:
    if node.inputs and (node.inputs[0].is_constant or node.inputs[0].op is ops.EXPAND):
        return b.fold(node.op, node.inputs, [value.type for value in node.outputs], node.attrs._asdict()) or None
    return None


def _replacement(b: Builder, node: Node, rules: Rules) -> tuple[Rule, Sequence[Value]] | None:
    b.anchor, b.origin = node, node.origin
    previous = node.previous
    for rule in (_folded, *rules[node.op]):
        if (result := rule(b, node)) is not None:
            return rule, [result] if isinstance(result, Value) else result
        while node.previous is not previous:  # What a rule built before it gave up.
            node.previous.erase()
    return None


def _drop(b: Builder, node: Node) -> tuple[()]:
    return ()


def _refuse_cycle(lineage: tuple[Rule, ...]) -> None:
    if len(lineage) > _LONGEST_LINEAGE:
        names = dict.fromkeys(rule.__name__ for rule in lineage[_LONGEST_LINEAGE // 2 :])
        raise RuntimeError(f"these rules go round in a cycle: {', '.join(names)}")


def _rewrite_block(b: Builder, block: Block, rules: Rules, inherited: tuple[Rule, ...] = ()) -> None:
    lineages: dict[Node, tuple[Rule, ...]] = {}  # For each new node, the rules that led to it.
    node = block.end.next
    while node is not block.end:
        lineage = lineages.pop(node, inherited)
        for region in node.regions:
            _rewrite_block(b, region, rules, lineage)
        previous = node.previous
        found = (_drop, ()) if node.outputs and _is_unused(node) else _replacement(b, node, rules)
        if found is None:
            node = node.next
            continue
        rule, results = found
        _refuse_cycle(lineage := (*lineage, rule))
        for old, new in zip(node.outputs, results, strict=False):
            assert old.dtype is new.dtype and old.rank == new.rank, f"{rule.__name__} made {new} of {old}"
            old.replace_with(new if same_shape(old.shape, new.shape) else b.respell(new, old.shape))
        # New nodes are visited next. Erasing may take any of them, and any before them, but never the node after.
        fresh, following = [], previous.next
        while following is not node.next:
            fresh.append(following)
            following = following.next
        erase_unused(node)
        lineages |= dict.fromkeys(fresh, lineage)
        node = next((candidate for candidate in fresh if candidate.block), following)


def rewrite(function: Function, target: Target, rules: Rules) -> None:
    """One sweep from first node to last, in which every new node is itself rewritten."""
    _rewrite_block(Builder(function, target), function.body, rules)


def rewrite_once(function: Function, target: Target, rules: InformedRules[Facts], facts: Facts) -> None:
    """Applies rules that consult `facts` about the function as it is now, and so not to the nodes that they make."""
    b = Builder(function, target)
    replacements: dict[Value, Value] = {}
    for node in [node for node in function.body.walk() if node.op in rules]:
        b.anchor, b.origin = node, node.origin
        if result := rules[node.op](b, node, facts):
            replacements[node.output] = result
    # Last first, since a replacement may itself be replaced.
    for old, new in reversed(replacements.items()):
        old.replace_with(new)
        assert old.node
        old.node.erase()
