"""Looking through an exported program's graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec
from torch.fx.node import map_aggregate

# In a node's custom meta, which outlasts saving: it is a check, a branch or a loop that was captured from Python.
WRITTEN_IN_PYTHON = "ptec_python"
# In a program's: it has buffers that stand for plain attributes.
KEEPS_ATTRIBUTES = "ptec_attributes"
KEPT_PREFIX = "kept_"  # Of the names of those buffers.
SMALL_FACTOR = 1 << 10  # An integer's product with a larger one is checked for overflow where it is made.

_SIZE_PARAMETERS = ("size", "sizes", "shape", "repeats")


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


def map_sizes(op: OpOverload, args: Any, change: Callable[[Any], Any]) -> Any:
    """A call's arguments, with `change` applied to the sizes of the tensor that it makes."""
    if op is torch.ops.aten.arange.default:
        return (change(args[0]),)
    pairs = zip(op._schema.arguments, args, strict=False)
    return tuple(map_aggregate(x, change) if p.name in _SIZE_PARAMETERS else x for p, x in pairs)
