"""Work that a neighbouring layer can absorb: scales, shifts, padding, and masks that mask nothing."""

import torch

from ptec import ops
from ptec.dtypes import FLOATS
from ptec.ir import Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Attention, Conv, Slice
from ptec.ops.layers import Masks
from ptec.passes.arithmetic import uniform
from ptec.passes.contents import is_plain
from ptec.passes.layout import unexpanded
from ptec.passes.rewrite import Rules

RULES = Rules()
_MASKS_NOTHING = {"keep": 1, "bias": 0, "alive": 1}


def channel_vector(b: Builder, constant: Value, layer: Node) -> Value | None:
    """`constant` with one element for each output channel, if it varies along nothing else."""
    result = layer.output
    is_channels_first = isinstance(layer.attrs, Conv) and not layer.attrs.channels_last
    axis = 1 if is_channels_first else result.rank - 1
    if not constant.is_constant or constant.rank > result.rank or not isinstance(result.shape[axis], int):
        return None
    shape = (1,) * (result.rank - constant.rank) + constant.shape
    if any(dim != 1 for other, dim in enumerate(shape) if other != axis) or shape[axis] not in (1, result.shape[axis]):
        return None
    type = result.type._replace(shape=(result.shape[axis],))
    return b.derive(type, lambda tensor: tensor.flatten().expand(type.bounds), constant)


def _scaled_weight(b: Builder, layer: Node, scale: Value) -> Value:
    weight = layer.inputs[1]

    def compute(tensor: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        if not (transposed := layer.matching(ops.CONV_TRANSPOSE)):
            return tensor * factors.view(-1, *[1] * (tensor.ndim - 1))
        groups = transposed.attrs.groups
        grouped: torch.Tensor = tensor.unflatten(0, (groups, -1))
        return (grouped * factors.view(groups, 1, -1, *[1] * (tensor.ndim - 2))).flatten(0, 1)

    return b.derive(weight.type, compute, weight, scale)


def _is_exact_step(node: Node, vector: Value) -> bool:
    numbers = vector.weight.tensor()
    if node.op is ops.ADD:
        return bool((numbers == numbers.round()).all())
    return bool((torch.frexp(numbers).mantissa.abs() == 0.5).all())


def _can_scale_weights(node: Node, vector: Value) -> bool:
    """A product with 0 keeps the sign of the whole sum, which `atan2` or a division shows unless a shift follows."""
    numbers, user = vector.weight.tensor(), node.output.only_user
    return bool(numbers.isfinite().all() and (numbers.all() or (user and user.op is ops.ADD)))


@RULES.on(ops.ADD, ops.MUL)
def fold_into_layer(b: Builder, node: Node) -> Value | None:
    """A constant scale or shift after a linear layer or a convolution, such as batch normalization leaves.

    It assumes that the layer's sums are rounded anyway. Those of a fixed filter are exact, and must stay so.
    """
    x, constant = node.inputs if node.inputs[1].is_constant else node.inputs[::-1]
    layer = x.made_by(ops.LINEAR, ops.CONV, ops.CONV_TRANSPOSE)
    if not layer or x.only_user is not node or x.dtype not in FLOATS:
        return None
    source, weight, *bias = layer.inputs
    if not all(part.is_constant for part in bias) or not (vector := channel_vector(b, constant, layer)):
        return None
    if is_plain(weight) and not _is_exact_step(node, vector):
        return None
    if node.op is ops.ADD:
        bias = [b.add(bias[0], vector) if bias else vector]
    elif weight.is_constant and weight.only_user is layer and _can_scale_weights(node, vector):
        weight, bias = _scaled_weight(b, layer, vector), [b.mul(part, vector) for part in bias]
    else:
        return None  # A weight that is used elsewhere would be stored twice.
    b.origin = layer.origin
    return b.copy(layer, source, weight, *bias)


def _is_sliced_projection(node: Node) -> bool:
    if node.op is not ops.LINEAR or not all(x.is_constant and x.only_user is node for x in node.inputs[1:]):
        return False
    users = node.output.users
    return bool(users) and all(
        isinstance(user.attrs, Slice) and user.attrs.axis == node.output.rank - 1 for user in users
    )


@RULES.on(ops.LINEAR)
def merge_projections(b: Builder, node: Node) -> Value | None:
    """Layers on one input become one, where their results are cut into heads anyway, so that it copies nothing."""
    x = node.inputs[0]
    layers = [user for user in x.users if user.block is node.block and _is_sliced_projection(user)]
    if len(layers) < 2 or node not in layers:
        return None
    earlier = node.previous
    while earlier not in (x.node, *layers) and node.block and earlier is not node.block.end:
        earlier = earlier.previous
    if earlier in layers:  # Only the first may merge the others, or their users would come before it.
        return None
    weights = [layer.inputs[1] for layer in layers]
    sizes = [weight.shape[0] for weight in weights]
    weight = b.derive(weights[0].type._replace(shape=(sum(sizes), x.shape[-1])), lambda *ws: torch.cat(ws), *weights)
    biases = [(*layer.inputs, b.full([size], 0, x.dtype))[2] for layer, size in zip(layers, sizes, strict=True)]
    merged = b.linear(x, weight, b.concat(biases, 0) if any(len(layer.inputs) > 2 for layer in layers) else None)
    parts = {layer: b.slice(merged, -1, sum(sizes[:at]), sizes[at]) for at, layer in enumerate(layers)}
    for layer in layers:
        if layer is not node:
            layer.output.replace_with(parts[layer])
    return parts[node]


@RULES.on(ops.CONV)
def fold_padding(b: Builder, node: Node[Conv]) -> Value | None:
    pad = node.inputs[0].made_by(ops.PAD)
    if not pad or pad.attrs.value != 0 or node.attrs.channels_last or pad.attrs.pads[:2] != ((0, 0), (0, 0)):
        return None
    if not all(isinstance(amount, int) for pair in pad.attrs.pads for amount in pair):
        return None
    if any(map(b.function.may_be_zero, pad.inputs[0].shape[2:])):  # No backend convolves padding alone.
        return None
    pads = tuple((a + c, z + d) for (a, z), (c, d) in zip(pad.attrs.pads[2:], node.attrs.pads, strict=True))
    return b.apply(ops.CONV, node.attrs._replace(pads=pads), pad.inputs[0], *node.inputs[1:])


def _ungrouped(x: Value) -> Value | None:
    """The heads that `x` repeats, each several times in a row, as models do for grouped queries."""
    if (source := unexpanded(x)) is not x:
        return source if source.shape == ops.with_dim(x.shape, 1, 1) else None
    merge = x.made_by(ops.RESHAPE)
    if not merge or (copies := merge.inputs[0]).rank != 5 or (source := unexpanded(copies)) is copies:
        return None
    batch, heads, _, rows, width = copies.shape
    fits = source.shape == (batch, heads, 1, rows, width) and x.shape == (batch, x.shape[1], rows, width)
    return source if fits else None


@RULES.on(ops.ATTENTION)
def trim_attention(b: Builder, node: Node[Attention]) -> Value | None:
    q, k, v = node.inputs[:3]
    keys, values = _ungrouped(k), _ungrouped(v)
    if keys and values and keys.shape[1] == values.shape[1]:
        k, v = (b.squeeze(x, 2) if x.rank == 5 else x for x in (keys, values))
    given = Masks.of(node).map(unexpanded).given
    masks = {name: mask for name, mask in given.items() if uniform(mask) != _MASKS_NOTHING[name]}
    operands = (q, k, v, *masks.values())
    return (
        None if operands == node.inputs else b.apply(ops.ATTENTION, node.attrs._replace(masks=tuple(masks)), *operands)
    )
