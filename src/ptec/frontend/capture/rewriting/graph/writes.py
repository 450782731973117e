"""Writes in place, and whether one would show that a branch or loop gives copies where eager gives the tensors."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress

import torch
from torch import fx
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch.utils._pytree import tree_leaves

from ptec.frontend.capture.rewriting.graph.blocks import Block, Branch, Link, Loop
from ptec.frontend.capture.rewriting.stops import Refusal
from ptec.frontend.origins import origin_of

_VIEW_OR_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


def _storages(nodes: Iterable[fx.Node]) -> set[Hashable]:
    found: set[Hashable] = set()
    for node in nodes:
        tensors = [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
        found |= {node.target} if node.op == "get_attr" else {x.untyped_storage()._cdata for x in tensors}
    return found


def _is_strided(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.ndim > 1 and not is_contiguous_or_false(value)


def written_by(node: fx.Node) -> list[fx.Node]:
    op = node.target
    if not isinstance(op, OpOverload) or not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    given = dict(zip((a.name for a in op._schema.arguments), node.args, strict=False)) | dict(node.kwargs)
    written = tree_leaves([given.get(argument.name) for argument in op._schema.arguments if argument.is_write])
    return [operand for operand in written if isinstance(operand, fx.Node)]


def _made_by(node: fx.Node) -> set[Hashable]:
    return set() if node.op == "get_attr" else _storages([node]) - _storages(node.all_input_nodes)


def changes_older_tensor(nodes: Iterable[fx.Node]) -> bool:
    nodes = list(nodes)
    written = _storages(operand for node in nodes for operand in written_by(node))
    return bool(written and written.difference(*map(_made_by, nodes)))


class _Sharing:
    """Follows which tensors may be one in eager, though they are apart in the graph."""

    def __init__(self) -> None:
        self.partners: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self.stale: dict[Hashable, fx.Node] = {}  # With the write that they missed.
        self.strided: set[Hashable] = set()  # Dense in the graph, but perhaps not in eager.
        self.perhaps_copied: set[Hashable] = set()

    def read(self, nodes: Iterable[fx.Node]) -> None:
        for storage in _storages(nodes) & self.stale.keys():
            raise Refusal(
                f"The model changes a tensor in place {origin_of(self.stale[storage])}, and later uses another that "
                "may be the same one, by way of a branch, a loop or a list. Use .clone() where the two are made "
                "one, or assign a new tensor instead of changing it."
            )

    def _renew(self, storages: set[Hashable]) -> None:
        """In a loop, one node makes a new tensor on each turn."""
        for storage in storages:
            self.stale.pop(storage, None)
            for partner in self.partners.pop(storage, ()):
                self.partners[partner].discard(storage)

    def _link(self, a: Hashable, b: Hashable) -> None:
        if a != b:
            self.partners[a].add(b)
            self.partners[b].add(a)

    def assign(self, targets: Sequence[fx.Node], sources: Sequence[Sequence[fx.Node]]) -> None:
        """All at once. Each target may be any of its sources."""
        direct = list(map(_storages, sources))
        reach = [found.union(*(self.partners[storage] for storage in found)) for found in direct]
        missed = [next((self.stale[s] for s in found if s in self.stale), None) for found in direct]
        own = [_storages([target]).pop() for target in targets]
        are_strided = [
            any(map(_is_strided, nodes)) or not self.strided.isdisjoint(_storages(nodes)) for nodes in sources
        ]
        self._renew(set(own))
        self.strided.update(compress(own, are_strided))
        for storage, found, write in zip(own, reach, missed, strict=True):
            for other in found.difference(own):
                self._link(storage, other)
            for sibling, theirs in zip(own, direct, strict=True):
                if found & theirs:
                    self._link(storage, sibling)
            if write:
                self.stale[storage] = write

    def copy(self) -> "_Sharing":
        made = _Sharing()
        made.absorb(self)
        return made

    def absorb(self, other: "_Sharing") -> None:
        self.stale |= other.stale
        self.strided |= other.strided
        self.perhaps_copied |= other.perhaps_copied
        for storage, partners in other.partners.items():
            self.partners[storage] |= partners

    def follow(self, block: Block, live: set[object]) -> None:
        for item in (item for item in block.in_line() if item in live or isinstance(item, Link)):
            if isinstance(item, fx.Node) and item.target is not torch.ops.aten.sym_size.int:
                self._node(item)
            elif isinstance(item, Link) and item.holder in live:
                self.assign([item.holder], [item.sources])
            elif isinstance(item, Branch):
                self._branch(item, live)
            elif isinstance(item, Loop):
                self._loop(item, live)

    def _node(self, node: fx.Node) -> None:
        if node.all_input_nodes or isinstance(node.target, OpOverload):
            self.read(node.all_input_nodes)
            self._renew(_made_by(node))
        if getattr(node.target, "_opname", "") in _VIEW_OR_COPY:
            self.perhaps_copied |= _storages(node.all_input_nodes) & self.strided
        for storage in _storages(written_by(node)):
            self.stale |= {storage: node} if storage in self.perhaps_copied else {}
            self.stale |= dict.fromkeys(self.partners[storage], node)

    def _take(self, targets: Sequence[fx.Node], sources: Sequence[fx.Node], live: set[object]) -> None:
        pairs = [(target, [source]) for target, source in zip(targets, sources, strict=True) if target in live]
        self.assign([target for target, _ in pairs], [source for _, source in pairs])

    def _branch(self, branch: Branch, live: set[object]) -> None:
        other = self.copy()
        for state, side in zip((self, other), branch.bodies, strict=True):
            state.follow(side, live)
            state._take(branch.outputs, side.results, live)
        self.absorb(other)

    def _loop(self, loop: Loop, live: set[object]) -> None:
        [body] = loop.bodies
        self._take(body.parameters, loop.first, live)
        for _ in range(3):
            turn = self.copy()
            turn.follow(body, live)
            turn._take(body.parameters, body.results, live)
            self.absorb(turn)
        self._take(loop.outputs, body.parameters, live)


def refuse_lost_writes(root: Block, live: set[object], graph: fx.Graph) -> None:
    if any(map(written_by, graph.nodes)):
        sharing = _Sharing()
        sharing.follow(root, live)
        lasting = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
        sharing.read([*graph.output_node().all_input_nodes, *lasting])
