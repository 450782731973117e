"""Taking a batch of large images a few at a time, so that the tensors between layers stay small and in cache."""

import math

from ptec import ops
from ptec.backends.tiling.fitting import Tiler, tile
from ptec.ir import Function, Node
from ptec.passes.schedule import schedule
from ptec.target import Target

_KERNELS = ("slice_copy.Tensor_out", "arange.start_out", "index_put_", "empty.out")
_SLACK = 1.1  # So much more memory than the least is allowed, for fewer loops.


def by_images(function: Function, target: Target) -> None:
    """Nothing is computed twice. Only weights are read again, so each layer must have enough pixels in one image."""
    profile = target.profile

    def permits(node: Node, axis: int) -> bool:
        if axis or node.op in (ops.LINEAR, ops.MATMUL, ops.ATTENTION):
            return False
        is_layer = node.op in (ops.CONV, ops.CONV_TRANSPOSE)
        return not is_layer or (node.output.rank == 4 and _pixels(node) >= profile.least_pixels)

    images = [node.output.type for node in function.body if node.op is ops.CONV and permits(node, 0)]
    if not any(type.bounds[0] > 1 and type.max_bytes > profile.batch_bytes for type in images):
        return
    if all(target.kernel(f"aten::{name}") for name in _KERNELS):
        schedule(function)
        tiler = Tiler(function, False, permits)
        tile(function, target, tiler.plan(max(profile.batch_bytes, tiler.least_bytes * _SLACK)), on_kernels=False)


def _pixels(layer: Node) -> int:
    return math.prod(layer.output.type.bounds[2:])
