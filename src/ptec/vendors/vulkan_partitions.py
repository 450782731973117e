"""Stock's Vulkan partitions, less what the target's runtime would reject or compute otherwise than eager."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from ptec.frontend.symbolic import SYMBOLIC
from ptec.vendors import vulkan_runtime
from ptec.vendors.tags import TAG

# Stock removes these. Two results of a delegate may then be one value, which it lists only once.
_COPIES = frozenset(
    {
        "aten.alias_copy.default",
        "aten.clone.default",
        "dim_order_ops._clone_dim_order.default",
    }
)
_CONVERSIONS = frozenset({"aten.expand_copy.default", "dim_order_ops._to_dim_order_copy.default"})
# Stock folds these into other operators.
_FOLDED_NAMESPACES = ("quantized_decomposed.", "torchao.", "llama.", "auto_functionalized")


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", ""))


def _differs_from_eager(node: fx.Node) -> bool:
    match _name(node):
        case "aten.eq.Tensor":  # The shader for integers is misnamed, and that for floats allows 1e-5.
            return True
        case "aten.gelu.default":
            return node.kwargs.get("approximate") != "tanh"
        case "aten.div.Tensor_mode":
            return node.kwargs.get("rounding_mode") != "floor"
    return False


def _runs(node: fx.Node, release: str) -> bool:
    name = _name(node)
    if node.target is operator.getitem or name in _COPIES or name.startswith(_FOLDED_NAMESPACES):
        return True
    return name in vulkan_runtime.operators(release) and not _differs_from_eager(node)


def _is_removed(node: fx.Node) -> bool:
    if _name(node) not in _CONVERSIONS:
        return _name(node) in _COPIES
    before, after = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return (before.dtype, str(before.shape)) == (after.dtype, str(after.shape))


def _can_cross(node: fx.Node, release: str) -> bool:
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt):
        return vulkan_runtime.passes_integers(release)
    return not isinstance(value, (*SYMBOLIC, int, float, list, tuple))


def _misfits(partition: set[fx.Node], release: str) -> Iterator[fx.Node]:
    """The nodes at a partition's boundary that take or give what cannot cross it."""
    for node in partition:
        is_result = not partition.issuperset(node.users)
        crossing = [operand for operand in node.all_input_nodes if operand not in partition]
        if is_result:
            crossing.append(node)
        is_lost = is_result and _is_removed(node)
        if is_lost or not all(_can_cross(value, release) for value in crossing):
            yield node


def _fused_groups(module: fx.GraphModule) -> list[set[fx.Node]]:
    """Stock takes each for the one operator that it becomes, even if it has none for the parts."""
    from executorch.backends.vulkan.patterns import get_all_fusable_subgraphs

    groups = (match.all_nodes for match in get_all_fusable_subgraphs(module))
    return [{node for node in group if getattr(node, "op", None) == "call_function"} for group in groups]


def _partitions(module: fx.GraphModule, taken: set[fx.Node], release: str) -> list[set[fx.Node]]:
    """A node that leaves may cut its partition in two, which makes new boundaries. So this repeats until all fit."""
    groups = [group for group in _fused_groups(module) if group <= taken]
    fused = set().union(*groups)
    kept = {node for node in taken if node in fused or _runs(node, release)}
    support = create_op_support(lambda _, node: node in kept)
    while True:
        proposed = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True).propose_partitions()
        partitions = [set(partition.nodes) for partition in proposed]
        leaving = {node for partition in partitions for node in _misfits(partition, release)}
        for group in groups:
            if not any(group <= partition for partition in partitions):
                leaving |= group
        if kept.isdisjoint(leaving):
            return partitions
        kept -= leaving


def keep_runnable(result: Any, release: str) -> None:
    """Tags the program of a partitioner's result anew. Vulkan's partitioner does not look inside control flow."""
    tags = {tag: spec for tag, spec in result.partition_tags.items() if spec.backend_id == vulkan_runtime.BACKEND}
    if not tags:
        return
    from executorch.exir.backend.utils import tag_constant_data

    program = result.tagged_exported_program
    specs = {node: tags[node.meta.pop(TAG)] for node in program.graph.nodes if node.meta.get(TAG) in tags}
    for tag in tags:
        del result.partition_tags[tag]
    taken = {node for node in specs if node.op == "call_function"}
    for number, partition in enumerate(_partitions(program.graph_module, taken, release)):
        tag = f"vulkan{number}"
        result.partition_tags[tag] = specs[min(partition & taken)]
        for node in partition:
            node.meta[TAG] = tag
    tag_constant_data(program)
