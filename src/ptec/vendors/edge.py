"""Stock's edge dialect, restated in the ATen operators that the frontend imports."""

import copy
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ptec.frontend.graphs import all_nodes, input_nodes
from ptec.vendors.delegates import CALL_DELEGATE, Lowered

# Layouts are ours to choose, so these are the plain operators again.
_WITHOUT_DIM_ORDER = {
    "_to_dim_order_copy": (torch.ops.aten._to_copy.default, ("dtype",)),
    "_clone_dim_order": (torch.ops.aten.clone.default, ()),
    "_empty_dim_order": (torch.ops.aten.empty.memory_format, ("dtype",)),
}


def _is_edge_operator(target: Any) -> bool:
    return type(target).__module__.startswith("executorch.exir.dialects.")


def is_edge(program: ExportedProgram) -> bool:
    return any(_is_edge_operator(node.target) for node in all_nodes(program.graph_module))


def _is_delegate(target: Any) -> bool:
    return getattr(target, "__name__", "") == CALL_DELEGATE


def lowered_modules(program: ExportedProgram) -> list[Any]:
    """Stock's record of each delegate that the program calls."""
    calls: list[Any] = [node for node in all_nodes(program.graph_module) if _is_delegate(node.target)]
    return [getattr(node.graph.owning_module, node.args[0].target) for node in calls]


def _restate(node: fx.Node) -> None:
    node.target = op = node.target._op  # type: ignore[union-attr]
    if op.namespace == "dim_order_ops":
        node.target, kept = _WITHOUT_DIM_ORDER[op._opname]
        node.kwargs = {name: value for name, value in node.kwargs.items() if name in kept}


def _restated(module: fx.GraphModule) -> fx.GraphModule:
    graph, attributes = fx.Graph(), {}
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    for old, new in copies.items():
        new.name = old.name
    for node in graph.find_nodes(op="get_attr"):
        attribute = fx.graph_module._get_attr(module, node.target)
        attributes[node.target] = _restated(attribute) if isinstance(attribute, fx.GraphModule) else attribute
    for node in list(graph.nodes):
        if _is_edge_operator(node.target):
            _restate(node)
        elif _is_delegate(node.target):
            # One for each call, since the same module may be called with other shapes.
            name = f"lowered_for_{node.name}"
            attributes[name] = Lowered(attributes[node.args[0].target], node)
            with graph.inserting_before(node):
                node.update_arg(0, graph.get_attr(name))
    return fx.GraphModule(attributes, graph)


def _input_shapes(program: ExportedProgram) -> list[str]:
    fakes = [node.meta.get("val") for spec, node in input_nodes(program) if spec.kind is InputKind.USER_INPUT]
    return [str(getattr(fake, "shape", None)) for fake in fakes]


def _restore_inputs(program: ExportedProgram, source: ExportedProgram) -> None:
    """Stock renames some inputs, raises each minimum size to 2, and drops what export assumed of the sizes."""
    program._guards_code = source._guards_code
    program._range_constraints = program.range_constraints | source.range_constraints
    program._graph_signature = signature = copy.deepcopy(program.graph_signature)
    ours, theirs = (
        [spec.arg for spec in each.input_specs if spec.kind is InputKind.USER_INPUT]
        for each in (signature, source.graph_signature)
    )
    names = {new.name: old.name for new, old in zip(ours, theirs, strict=True)}
    for argument in ours:
        argument.name = names[argument.name]
    for spec in signature.output_specs:
        if spec.kind is OutputKind.USER_INPUT_MUTATION and spec.target in names:
            spec.target = names[spec.target]


def importable(program: ExportedProgram, source: ExportedProgram | None = None) -> ExportedProgram:
    """`program` itself, if stock has had no hand in it. `source` is the export that it was made from."""
    if source is None and not is_edge(program) and not lowered_modules(program):
        return program
    restated = copy.copy(program)
    restated._graph_module = _restated(program.graph_module)
    if source is not None and _input_shapes(source) == _input_shapes(program):
        _restore_inputs(restated, source)
    return restated
