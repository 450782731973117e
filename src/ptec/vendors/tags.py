"""Corrections to the tags by which any partitioner marks its partitions."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ptec.frontend.graphs import all_nodes
from ptec.vendors import vulkan_runtime

TAG = "delegation_tag"


def _returns_tensor(node: fx.Node) -> bool:
    is_result = any(user.meta.get(TAG) != node.meta[TAG] for user in node.users)
    is_tensor = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(node.meta.get("val")))
    return node.op == "call_function" and is_result and is_tensor


def drop_partitions_of_sizes(result: Any) -> None:
    """Backends fail on a partition that returns no tensor, and sizes are cheap."""
    partitions = defaultdict(list)
    for node in all_nodes(result.tagged_exported_program.graph_module):
        partitions[node.meta.get(TAG)].append(node)
    for tag in list(result.partition_tags):
        if not any(map(_returns_tensor, partitions[tag])):
            del result.partition_tags[tag]
            for node in partitions[tag]:
                del node.meta[TAG]


def _delegate_keeps(buffer: fx.Node, new_value: fx.Node, backend: str) -> bool:
    """Whether the delegate will carry the buffer from call to call, and nothing outside needs it."""
    readers = [*buffer.users, new_value, *(user for user in new_value.users if user.op != "output")]
    if any(reader.meta.get(TAG) != buffer.meta[TAG] for reader in readers):
        return False
    if any("auto_functionalized" in str(user.target) for user in buffer.users):
        return True  # The backend's own operator writes it in place.
    # Stock takes a buffer for a constant unless its new value is computed straight from it. Vulkan always does.
    return new_value in buffer.users and backend != vulkan_runtime.BACKEND


def keep_state_on_host(result: Any) -> None:
    """A buffer that is not tagged goes into the delegate as an argument, and its new value comes out as a result."""
    program = result.tagged_exported_program
    signature = program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes}
    new_values = {target: nodes[name] for name, target in signature.buffers_to_mutate.items()}
    for name, target in signature.inputs_to_buffers.items():
        buffer = nodes[name]
        spec = result.partition_tags.get(buffer.meta.get(TAG))
        if spec and target in new_values and not _delegate_keeps(buffer, new_values[target], spec.backend_id):
            del buffer.meta[TAG]
