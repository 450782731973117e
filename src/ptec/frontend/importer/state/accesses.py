"""Where an exported program reads and writes its stored tensors, told from the graph alone.

Whatever may be a view is taken for one, so a write can be reported that only reaches a copy. Importing finds out.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from ptec.frontend.graphs import input_nodes

# The results of these do not depend on the values of their first operand.
_FILLS = ("zero", "fill", "copy", "sym_size", "sym_numel", "_assert_tensor_metadata")

Names = frozenset[str]


@dataclass
class Accesses:
    is_read: bool = False  # As the call found it, not after overwriting it.
    writes: list[fx.Node] = field(default_factory=list)
    is_surely_written: bool = False  # Not through a view.

    @property
    def is_used(self) -> bool:
        return self.is_read or bool(self.writes)


def _ignores_first(name: str) -> bool:
    return name.removesuffix("_") in _FILLS or name.endswith("_like") or name.startswith("new_")


class _Walk:
    def __init__(self, root: fx.Graph) -> None:
        self.root = root
        self.overwritten: set[str] = set()
        self.found: dict[str, Accesses] = defaultdict(Accesses)
        self.views: dict[fx.Node, Names] = {}  # For each node, the stored tensors whose memory it may be in.

    def _viewed(self, operands: object) -> Names:
        nodes = (x for x in tree_leaves(operands) if isinstance(x, fx.Node))
        return Names().union(*(self.views.get(node, ()) for node in nodes))

    def read(self, operands: object) -> None:
        for name in self._viewed(operands) - self.overwritten:
            self.found[name].is_read = True

    def graph(self, module: fx.GraphModule, operands: Sequence[Names]) -> None:
        # A region's parameters are the last operands of the call that runs it.
        self.views |= zip(reversed(module.graph.find_nodes(op="placeholder")), reversed(operands), strict=False)
        for node in module.graph.nodes:
            if node.op != "call_function" or not any(map(self.views.get, node.all_input_nodes)):
                continue
            if isinstance(node.target, torch._ops.OpOverload):
                self._operator(node, node.target)
            elif getattr(node.target, "__name__", "") == "getitem":
                self.views[node] = self._viewed(node.args)
            else:
                self._higher_order(node, module)

    def _operator(self, node: fx.Node, op: torch._ops.OpOverload) -> None:
        for position, parameter in enumerate(op._schema.arguments):
            operand = node.args[position] if position < len(node.args) else node.kwargs.get(parameter.name)
            names = self._viewed(operand)
            is_write = parameter.is_write and torch.Tag.inplace_view not in op.tags
            if parameter.alias_info:
                self.views[node] = self.views.get(node, Names()) | names
            for name in names if is_write else ():
                self.found[name].writes.append(node)
                self.found[name].is_surely_written |= getattr(operand, "op", "") == "placeholder"
            is_view = parameter.alias_info and not is_write
            if not is_view and not (position == 0 and _ignores_first(op._opname)):
                self.read(operand)
        self._note_fill(node, op)

    def _note_fill(self, node: fx.Node, op: torch._ops.OpOverload) -> None:
        """Of a whole tensor, and outside any branch."""
        target = node.args[0] if op._opname in ("zero_", "fill_", "copy_") else None
        if isinstance(target, fx.Node) and target.op == "placeholder" and node.graph is self.root:
            self.overwritten |= self._viewed(target)

    def _higher_order(self, node: fx.Node, module: fx.GraphModule) -> None:
        attributes = [getattr(module, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr"]
        regions = [attribute for attribute in attributes if isinstance(attribute, fx.GraphModule)]
        for region in regions:
            self.graph(region, [self._viewed(operand) for operand in tree_leaves(node.args)])
        self.views[node] = self._viewed([region.graph.output_node().args for region in regions])
        # Only these two hand their operands to the region and do nothing else with them.
        if getattr(node.target, "__name__", "") not in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            self.read((node.args, node.kwargs))


def accesses(program: ExportedProgram) -> dict[str, Accesses]:
    """By the tensor's name. One that is never used has an empty entry."""
    walk, end = _Walk(program.graph), program.graph.output_node()
    walk.graph(program.graph_module, [Names([spec.target] if spec.target else ()) for spec, _ in input_nodes(program)])
    walk.read(end.args)
    for spec in program.graph_signature.output_specs:
        if spec.target and spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
            walk.found[spec.target].writes.append(end)
            walk.found[spec.target].is_surely_written = True
    return walk.found
