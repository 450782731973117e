"""Views and transposes: chains are shortened, and transposes and broadcasts move later until they cancel."""

from ptec import ops
from ptec.ir import Node, Trait, Value
from ptec.ops import Builder, inverse
from ptec.passes.factors import Factors
from ptec.passes.rewrite import Rules
from ptec.shapes import lower, same_shape

CHAINS = Rules()
_SINKING = Rules()
_LONGEST_CHAIN = 8


@CHAINS.on(ops.RESHAPE)
def merge_reshapes(b: Builder, node: Node) -> Value | None:
    [x] = node.inputs
    if inner := x.made_by(ops.RESHAPE):
        return b.respell(inner.inputs[0], node["shape"])
    return x if same_shape(x.shape, node["shape"]) else None


@CHAINS.on(ops.PERMUTE)
def merge_permutes(b: Builder, node: Node) -> Value | None:
    if inner := node.inputs[0].made_by(ops.PERMUTE):
        return b.permute(inner.inputs[0], [inner["order"][axis] for axis in node["order"]])
    return None


def _factored(value: Value, permutes: int) -> tuple[Value, Factors] | None:
    """The source of the chain of reshapes and permutes that ends in `value`, back to the last so many permutes."""
    chain: list[Node] = []
    while permutes and len(chain) < _LONGEST_CHAIN and (step := value.made_by(ops.RESHAPE, ops.PERMUTE)):
        chain.insert(0, step)
        permutes -= step.op is ops.PERMUTE
        value = step.inputs[0]
    if permutes:
        return None
    factors = Factors(value.shape)
    for step in chain:
        if step.op is ops.PERMUTE:
            factors.permute(step["order"])
        elif not factors.reshape(step["shape"]):
            return None
    return value, factors


@CHAINS.on(ops.PERMUTE)
def merge_permutes_across_reshapes(b: Builder, node: Node) -> Value | None:
    if not (found := _factored(node.output, permutes=2)):
        return None
    source, factors = found
    shape, order = factors.as_permutation() or factors.plan()
    return b.respell(b.permute(b.respell(source, shape), order), node.output.shape)


@_SINKING.on(ops.RESHAPE)
def sink_permute_past_reshape(b: Builder, node: Node) -> Value | None:
    if node.inputs[0].op is ops.PERMUTE and (found := _factored(node.output, permutes=1)):
        source, factors = found
        if plan := factors.as_permutation():
            return b.permute(b.respell(source, plan[0]), plan[1])
    return None


@CHAINS.on(ops.SLICE)
def merge_slices(b: Builder, node: Node) -> Value | None:
    [x], axis = node.inputs, node["axis"]
    if (inner := x.made_by(ops.SLICE)) and inner["axis"] == axis:
        start = inner["start"] + node["start"] * inner["step"]
        return b.slice(inner.inputs[0], axis, start, node["length"], node["step"] * inner["step"])
    write = x.made_by(ops.WRITE_SLICE)
    if write and write.inputs[1].type == node.output.type and write.attrs.items() <= node.attrs.items():
        return write.inputs[1]
    if x.op is ops.ARANGE and x.node and node["step"] == 1:
        return b.arange(node["length"], x.node["start"] + node["start"])
    return None


@_SINKING.on(ops.SLICE)
def slice_before_splitting(b: Builder, node: Node) -> Value | None:
    """One of the parts that a reshape has just split an axis into, as in a packed q, k and v, is a plain window."""
    [x], axis = node.inputs, node["axis"]
    if not (inner := x.made_by(ops.RESHAPE)) or node["step"] != 1:
        return None
    [source] = inner.inputs
    solid = [at for at, dim in enumerate(source.shape) if dim != 1]
    before = [dim for dim in x.shape[:axis] if dim != 1]
    if len(solid) <= len(before) or [source.shape[at] for at in solid[: len(before)]] != before:
        return None
    at = solid[len(before)]
    whole, parts = source.shape[at], x.shape[axis]
    if not isinstance(whole, int) or not isinstance(parts, int) or not 0 < parts <= whole or whole % parts:
        return None
    stride = whole // parts
    return b.respell(b.slice(source, at, node["start"] * stride, node["length"] * stride), node.output.shape)


@_SINKING.on(Trait.ELEMENTWISE)
def sink_reshape(b: Builder, node: Node) -> Value | None:
    """Brings a scale or an activation next to the layer that can absorb it."""
    tensors = [x for x in dict.fromkeys(node.inputs) if x.rank]
    if not tensors or not all(x.op is ops.RESHAPE and x.only_user and x.shape == node.output.shape for x in tensors):
        return None
    sources = [x.node.inputs[0] if x.rank and x.node else x for x in node.inputs]
    if len({source.shape for source, x in zip(sources, node.inputs, strict=True) if x.rank}) > 1:
        return None
    return b.respell(b.build(node.op, *sources, **node.attrs), node.output.shape)


def _permuted(x: Value) -> tuple[Value, tuple[int, ...]] | None:
    return (x.node.inputs[0], x.node["order"]) if x.node and x.op is ops.PERMUTE else None


@_SINKING.on(Trait.ELEMENTWISE, ops.CONCAT)
def sink_permute_past_many(b: Builder, node: Node) -> Value | None:
    """Operands that are not permuted alike must be constant or small, since they get the inverse permutation."""
    result = node.output
    largest = max(node.inputs, key=lambda x: (x.type.max_bytes // x.dtype.itemsize, x.op is ops.PERMUTE))
    if not (found := _permuted(largest)) or largest.rank != result.rank:
        return None
    if node.op is not ops.CONCAT and not same_shape(largest.shape, result.shape):
        return None
    order = found[1]
    sources = []
    for x in node.inputs:
        if (own := _permuted(x)) and own[1] == order:
            sources.append(own[0])
        elif x.is_constant or x.type.max_bytes // x.dtype.itemsize < largest.type.max_bytes // largest.dtype.itemsize:
            sources.append(b.permute(b.with_rank(x, result.rank), inverse(order)) if x.rank else x)
        else:
            return None
    attrs = {"axis": order[node["axis"]]} if node.op is ops.CONCAT else node.attrs
    return b.permute(b.build(node.op, *sources, **attrs), order)


@_SINKING.on(ops.SLICE, ops.PAD, ops.LINEAR, ops.LAYER_NORM, ops.SOFTMAX, *ops.REDUCTIONS)
def sink_permute_past_one(b: Builder, node: Node) -> Value | None:
    if not (found := _permuted(node.inputs[0])):
        return None
    source, order = found
    attrs = dict(node.attrs)
    if node.op is ops.PAD:
        attrs["pads"] = tuple(node["pads"][axis] for axis in inverse(order))
    elif node.op is ops.SLICE:
        attrs["axis"] = order[node["axis"]]
    elif node.op in ops.REDUCTIONS:
        attrs["axes"] = tuple(sorted(order[axis] for axis in node["axes"]))
    elif order[attrs.get("axis", -1)] != source.rank - 1:  # These are fast along the last axis only.
        return None
    elif node.op is ops.SOFTMAX:
        attrs["axis"] = source.rank - 1
    return b.permute(b.build(node.op, source, *node.inputs[1:], **attrs), order)


@CHAINS.on(ops.MATMUL)
def absorb_transpose(b: Builder, node: Node) -> Value | None:
    x, y = node.inputs
    if (found := _permuted(y)) and found[1][-2] == y.rank - 1:
        return b.matmul(x, b.transpose(y, -1, -2), not node["transpose_b"])
    return b.matmul(x, y, node["transpose_b"]) if y.is_constant and set(y.shape[:-2]) == {1} else None


def unexpanded(x: Value) -> Value:
    return x.node.inputs[0] if x.node and x.op is ops.EXPAND else x


@CHAINS.on(Trait.ELEMENTWISE, ops.EXPAND)
def sink_expand_past_elementwise(b: Builder, node: Node) -> Value | None:
    if all(x.op is not ops.EXPAND for x in node.inputs):
        return None
    sources = list(map(unexpanded, node.inputs))
    result = sources[0] if node.op is ops.EXPAND else b.build(node.op, *sources, **node.attrs)
    return b.expand(result, node.output.shape)


@CHAINS.on(ops.MATMUL)
def broadcast_in_matmul(b: Builder, node: Node) -> Value | None:
    x, y = (source if (source := unexpanded(x)).shape[-2:] == x.shape[-2:] else x for x in node.inputs)
    return None if (x, y) == node.inputs else b.expand(b.matmul(x, y, node["transpose_b"]), node.output.shape)


@CHAINS.on(ops.RESHAPE, ops.PERMUTE, ops.SLICE, ops.ANY, ops.AMAX, ops.AMIN)
def sink_expand(b: Builder, node: Node) -> Value | None:
    [x], shape = node.inputs, node.output.shape
    if (source := unexpanded(x)) is x:
        return None
    if node.op is ops.PERMUTE:
        return b.expand(b.permute(source, node["order"]), shape)
    if node.op is ops.SLICE:
        is_broadcast = source.shape[node["axis"]] == 1
        return b.expand(source if is_broadcast else b.build(ops.SLICE, source, **node.attrs), shape)
    if node.op is not ops.RESHAPE:
        if any(source.shape[axis] == 1 and lower(x.shape[axis]) < 1 for axis in node["axes"]):
            return None
        return b.expand(b.reduce(node.op, source, node["axes"]), shape)
    if source.numel == 1:
        return b.expand(b.reshape(source, ()), shape)
    if [dim for dim in x.shape if dim != 1] != [dim for dim in shape if dim != 1]:
        return None
    kept = iter(small for small, dim in zip(source.shape, x.shape, strict=True) if dim != 1)
    return b.expand(b.respell(source, [1 if dim == 1 else next(kept) for dim in shape]), shape)


@CHAINS.on(ops.RESHAPE)
def sink_expand_past_lookup(b: Builder, node: Node) -> Value | None:
    """Looks up each distinct index once. The root is the reshape that gives the rows the index's shape."""
    take = node.inputs[0].made_by(ops.TAKE)
    flat = take and take.inputs[1].made_by(ops.RESHAPE)
    if not take or not flat or take["axis"] != 0 or (index := unexpanded(flat.inputs[0])) is flat.inputs[0]:
        return None
    table = take.inputs[0]
    if node["shape"] != flat.inputs[0].shape + table.shape[1:]:
        return None
    return b.expand(b.take(table, 0, index), node["shape"])


RULES = CHAINS + _SINKING
