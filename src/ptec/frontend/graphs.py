"""Looking through an exported program's graphs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec

# In a node's custom meta, which outlasts saving: it is a check, a branch or a loop that was captured from Python.
WRITTEN_IN_PYTHON = "ptec_python"
# In a program's: it has buffers that stand for plain attributes.
KEEPS_ATTRIBUTES = "ptec_attributes"


def python_notes(node: fx.Node) -> Any:
    return (node.meta.get("custom") or {}).get(WRITTEN_IN_PYTHON)


def keeps_attributes(program: ExportedProgram) -> bool:
    return KEEPS_ATTRIBUTES in program.graph_module.meta.get("custom", {})


def all_nodes(root: fx.GraphModule) -> list[fx.Node]:
    """Those of its own graph, and of its branches and loops."""
    return [node for module in root.modules() if isinstance(module, fx.GraphModule) for node in module.graph.nodes]


def mutates(root: fx.GraphModule) -> bool:
    return any(isinstance(node.target, OpOverload) and node.target._schema.is_mutable for node in all_nodes(root))


def input_nodes(program: ExportedProgram) -> list[tuple[InputSpec, fx.Node]]:
    """Each input of the graph, weights and buffers too, with its placeholder."""
    return list(zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True))


def can_affect_results(program: ExportedProgram, prefix: str) -> bool:
    """Whether the buffers whose names begin so reach an output, a check or any other tensor that is written."""
    own = {node for spec, node in input_nodes(program) if (spec.target or "").startswith(prefix)}
    reached = set(own)
    for node in program.graph.nodes:
        if reached.isdisjoint(node.all_input_nodes):
            continue
        reached.add(node)
        op = node.target
        is_view = isinstance(op, OpOverload) and any(result.alias_info for result in op._schema.returns)
        if is_view and node.args[0] in own:
            own.add(node)
        elif node.op == "output" or node.is_impure() or isinstance(op, HigherOrderOperator):
            return True
    return False


def fixed_axes(program: ExportedProgram) -> Iterator[str]:
    """Those of a derived Dim, such as `2 * n`, which export lets the model fix without a word."""
    for _, node in input_nodes(program):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            is_derived = isinstance(size, torch.SymInt) and not size.node._expr.is_Atom
            if is_derived and size.node.expr.is_number:
                yield f"{node.name}.shape[{axis}]"
