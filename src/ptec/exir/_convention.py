"""How stock's files are called, where that differs from eager: apps are written against it."""

from contextlib import suppress
from enum import Enum
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from ptec.frontend.importer.constants import constant_method
from ptec.ir import Function, Output, Value
from ptec.ops import Builder, from_torch
from ptec.target import Target
from ptec.vendors.delegates import dim_order

_LAYOUT_CODES = {torch.strided: 0, torch.sparse_coo: 1}
_KEEP_LAYOUT = ("to", "contiguous", "detach", "alias")  # Views by their schemas, which stock does not turn into copies.


def return_mutated_inputs(function: Function, inputs_are_planned: bool) -> None:
    """They come first among the outputs. A planned input is a copy, so the caller's own tensor does not change."""
    mutated = [(x.value, x.dim_order) for x in function.inputs if isinstance(x.value, Value)]
    mutated = [(value, order) for value, order in mutated if value in function.updates]
    function.outputs[:0] = [Output(function.updates[value], dim_order=order) for value, order in mutated]
    if inputs_are_planned:
        for value, _ in mutated:
            del function.updates[value]


def _channels_last_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those that are so in stock's file. It makes each view a row-major copy, which ends such a layout."""
    found: set[fx.Node] = set()
    by_view: set[fx.Node] = set()
    for node in graph.nodes:
        if any(isinstance(x, torch.Tensor) and dim_order(x) for x in pytree.tree_leaves(node.meta.get("val"))):
            is_view = getattr(node.target, "is_view", False) and node.target._opname not in _KEEP_LAYOUT
            sources = {*node.all_input_nodes}
            is_inherited = sources & by_view and not sources & found and "memory_format" not in node.kwargs
            (by_view if is_view or is_inherited else found).add(node)
    return found


def keep_output_layouts(function: Function, program: ExportedProgram, target: Target) -> None:
    """An app reads an output's memory directly, so what is channels-last in stock's file must be so in ours."""
    pairs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    nodes = [node for spec, node in pairs if spec.kind is OutputKind.USER_OUTPUT]
    fakes = [getattr(node, "meta", {}).get("val") for node in nodes]
    orders = {at: order for at, x in enumerate(fakes) if isinstance(x, torch.Tensor) and (order := dim_order(x))}
    channels_last = _channels_last_nodes(program.graph) if orders else set()
    b, results = Builder(function, target), list(function.body.results)
    for at, order in orders.items():
        if nodes[at] in channels_last and (index := function.outputs[at].index) is not None:
            results[index] = b.permute(results[index], order)
            function.outputs[at] = Output(index, dim_order=order)
    function.body.end.set_inputs(results)


def metadata_method(name: str, constant: Any) -> Function:
    """A constant method, in which dtypes, layouts and enums are their numbers in the file format."""

    def encoded(leaf: Any) -> Any:
        if isinstance(leaf, torch.dtype):
            return from_torch(leaf).value
        if isinstance(leaf, torch.layout):
            return _LAYOUT_CODES.get(leaf, leaf)
        if isinstance(leaf, Enum):
            return leaf.value
        return float(leaf) if isinstance(leaf, float) else leaf  # NumPy's are a subclass.

    function = constant_method(name, pytree.tree_map(encoded, constant))
    with suppress(NotImplementedError):  # A container without a registered name.
        function.output_tree = pytree.treespec_dumps(pytree.tree_structure(constant))
    return function
