"""Views and transposes: chains are shortened, and transposes and broadcasts move later until they cancel."""

from ptec import ops
from ptec.ir import Attributes, Node, Op, Trait, Value
from ptec.ops import Builder, inverse
from ptec.ops.attributes import Along, Matmul, Pad, Permute, Reduce, Shaped, Slice
from ptec.passes.factors import Factors
from ptec.passes.rewrite import Rules
from ptec.shapes import lower, same_shape

CHAINS = Rules()
UNJOINING = Rules()
_SINKING = Rules()
_LONGEST_CHAIN = 8
_MOST_AXES = 8
_REARRANGEMENTS: tuple[Op[Shaped | Permute], ...] = (ops.RESHAPE, ops.PERMUTE)


@CHAINS.on(ops.RESHAPE)
def merge_reshapes(b: Builder, node: Node[Shaped]) -> Value | None:
    [x] = node.inputs
    if inner := x.made_by(ops.RESHAPE):
        return b.respell(inner.inputs[0], node.attrs.shape)
    return x if same_shape(x.shape, node.attrs.shape) else None


@CHAINS.on(ops.PERMUTE)
def merge_permutes(b: Builder, node: Node[Permute]) -> Value | None:
    if inner := node.inputs[0].made_by(ops.PERMUTE):
        return b.permute(inner.inputs[0], [inner.attrs.order[axis] for axis in node.attrs.order])
    return None


def _factored(value: Value, permutes: int) -> tuple[Value, Factors] | None:
    """The source of the chain of reshapes and permutes that ends in `value`, back to the last so many permutes."""
    chain: list[Node[Shaped | Permute]] = []
    while permutes and len(chain) < _LONGEST_CHAIN and (step := value.made_by(*_REARRANGEMENTS)):
        chain.insert(0, step)
        permutes -= step.op is ops.PERMUTE
        value = step.inputs[0]
    if permutes:
        return None
    factors = Factors(value.shape)
    for step in chain:
        if isinstance(step.attrs, Permute):
            factors.permute(step.attrs.order)
        elif not factors.reshape(step.attrs.shape):
            return None
    return value, factors


@CHAINS.on(ops.PERMUTE)
def merge_permutes_across_reshapes(b: Builder, node: Node) -> Value | None:
    if not (found := _factored(node.output, permutes=2)):
        return None
    source, factors = found
    shape, order = factors.as_permutation() or factors.plan()
    return b.respell(b.permute(b.respell(source, shape), order), node.output.shape)


@UNJOINING.on(ops.RESHAPE)
def keep_axes_apart(b: Builder, node: Node) -> Value | None:
    """Strips cannot follow an axis through a permute that has joined it with others, as one that upsamples does."""
    permute = node.inputs[0].made_by(ops.PERMUTE)
    if not permute or not (joining := permute.inputs[0].made_by(ops.RESHAPE)):
        return None
    factors = Factors(joining.inputs[0].shape)
    if not factors.reshape(joining.output.shape):
        return None
    factors.permute(permute.attrs.order)
    if not factors.reshape(node.output.shape):
        return None
    shape, order = factors.finest_plan()
    if not permute.output.rank < len(shape) <= _MOST_AXES:
        return None
    return b.respell(b.permute(b.respell(joining.inputs[0], shape), order), node.output.shape)


@_SINKING.on(ops.RESHAPE)
def sink_permute_past_reshape(b: Builder, node: Node) -> Value | None:
    if node.inputs[0].op is ops.PERMUTE and (found := _factored(node.output, permutes=1)):
        source, factors = found
        if plan := factors.as_permutation():
            return b.permute(b.respell(source, plan[0]), plan[1])
    return None


@CHAINS.on(ops.SLICE)
def merge_slices(b: Builder, node: Node[Slice]) -> Value | None:
    [x], axis = node.inputs, node.attrs.axis
    if (inner := x.made_by(ops.SLICE)) and inner.attrs.axis == axis:
        start = inner.attrs.start + node.attrs.start * inner.attrs.step
        return b.slice(inner.inputs[0], axis, start, node.attrs.length, node.attrs.step * inner.attrs.step)
    write = x.made_by(ops.WRITE_SLICE)
    if write and write.inputs[1].type == node.output.type and write.attrs == node.attrs.written:
        return write.inputs[1]
    if (numbers := x.made_by(ops.ARANGE)) and node.attrs.step == 1:
        return b.arange(node.attrs.length, numbers.attrs.start + node.attrs.start)
    return None


@_SINKING.on(ops.SLICE)
def slice_before_splitting(b: Builder, node: Node[Slice]) -> Value | None:
    """One of the parts that a reshape has just split an axis into, as in a packed q, k and v, is a plain window."""
    [x], axis = node.inputs, node.attrs.axis
    if not (inner := x.made_by(ops.RESHAPE)) or node.attrs.step != 1:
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
    return b.respell(b.slice(source, at, node.attrs.start * stride, node.attrs.length * stride), node.output.shape)


@_SINKING.on(Trait.ELEMENTWISE)
def sink_reshape(b: Builder, node: Node) -> Value | None:
    """Brings a scale or an activation next to the layer that can absorb it."""
    tensors = [x for x in dict.fromkeys(node.inputs) if x.rank]
    if not tensors or not all(x.op is ops.RESHAPE and x.only_user and x.shape == node.output.shape for x in tensors):
        return None
    sources = [x.node.inputs[0] if x.rank and x.node else x for x in node.inputs]
    if len({source.shape for source, x in zip(sources, node.inputs, strict=True) if x.rank}) > 1:
        return None
    return b.respell(b.copy(node, *sources), node.output.shape)


@_SINKING.on(ops.RESHAPE)
def drop_flattening_around_layer(b: Builder, node: Node[Shaped]) -> Value | None:
    """`addmm` takes a matrix, but a linear layer any number of axes."""
    layer = node.inputs[0].made_by(ops.LINEAR)
    flat = layer.inputs[0].made_by(ops.RESHAPE) if layer and layer.output.only_user is node else None
    if not layer or not flat:
        return None
    [x], shape = flat.inputs, node.attrs.shape
    if not shape or x.shape != (*shape[:-1], flat.output.shape[-1]) or shape[-1] != layer.output.shape[-1]:
        return None
    b.origin = layer.origin
    return b.copy(layer, x, *layer.inputs[1:])


def _permuted(x: Value) -> tuple[Value, tuple[int, ...]] | None:
    permute = x.made_by(ops.PERMUTE)
    return (permute.inputs[0], permute.attrs.order) if permute else None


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
    attrs = Along(order[node.attrs.axis]) if isinstance(node.attrs, Along) else node.attrs
    return b.permute(b.apply(node.op, attrs, *sources), order)


def _before_permuting(attrs: Attributes, order: tuple[int, ...]) -> Attributes | None:
    """The attributes with which an operation does the same on the operand of a permute."""
    last = len(order) - 1
    match attrs:
        case Pad(pads):
            return attrs._replace(pads=tuple(pads[axis] for axis in inverse(order)))
        case Slice(axis):
            return attrs._replace(axis=order[axis])
        case Reduce(axes):
            return Reduce(tuple(sorted(order[axis] for axis in axes)))
        # The others are fast along the last axis only.
        case Along(axis):
            return Along(last) if order[axis] == last else None
    return attrs if order[last] == last else None


@_SINKING.on(ops.SLICE, ops.PAD, ops.LINEAR, ops.LAYER_NORM, ops.SOFTMAX, *ops.REDUCTIONS)
def sink_permute_past_one(b: Builder, node: Node) -> Value | None:
    if not (found := _permuted(node.inputs[0])):
        return None
    source, order = found
    attrs = _before_permuting(node.attrs, order)
    return None if attrs is None else b.permute(b.apply(node.op, attrs, source, *node.inputs[1:]), order)


@CHAINS.on(ops.MATMUL)
def absorb_transpose(b: Builder, node: Node[Matmul]) -> Value | None:
    x, y = node.inputs
    if (found := _permuted(y)) and found[1][-2] == y.rank - 1:
        source, (*batch, rows, columns) = found
        return b.matmul(x, b.permute(source, (*batch, columns, rows)), not node.attrs.transpose_b)
    return b.matmul(x, y, node.attrs.transpose_b) if y.is_constant and set(y.shape[:-2]) == {1} else None


def unexpanded(x: Value) -> Value:
    return x.node.inputs[0] if x.node and x.op is ops.EXPAND else x


@CHAINS.on(Trait.ELEMENTWISE, ops.EXPAND)
def sink_expand_past_elementwise(b: Builder, node: Node) -> Value | None:
    if all(x.op is not ops.EXPAND for x in node.inputs):
        return None
    sources = list(map(unexpanded, node.inputs))
    result = sources[0] if node.op is ops.EXPAND else b.copy(node, *sources)
    return b.expand(result, node.output.shape)


@CHAINS.on(ops.MATMUL)
def broadcast_in_matmul(b: Builder, node: Node[Matmul]) -> Value | None:
    x, y = (source if (source := unexpanded(x)).shape[-2:] == x.shape[-2:] else x for x in node.inputs)
    return None if (x, y) == node.inputs else b.expand(b.matmul(x, y, node.attrs.transpose_b), node.output.shape)


@CHAINS.on(ops.RESHAPE, ops.PERMUTE, ops.SLICE, ops.ANY, ops.AMAX, ops.AMIN)
def sink_expand(b: Builder, node: Node) -> Value | None:
    [x], shape = node.inputs, node.output.shape
    if (source := unexpanded(x)) is x:
        return None
    if isinstance(node.attrs, Permute):
        return b.expand(b.permute(source, node.attrs.order), shape)
    if isinstance(node.attrs, Slice):
        is_broadcast = source.shape[node.attrs.axis] == 1
        return b.expand(source if is_broadcast else b.apply(ops.SLICE, node.attrs, source), shape)
    if isinstance(node.attrs, Reduce):
        if any(source.shape[axis] == 1 and lower(x.shape[axis]) < 1 for axis in node.attrs.axes):
            return None
        return b.expand(b.reduce(node.op, source, node.attrs.axes), shape)
    if source.numel == 1:
        return b.expand(b.reshape(source, ()), shape)
    if [dim for dim in x.shape if dim != 1] != [dim for dim in shape if dim != 1]:
        return None
    kept = iter(small for small, dim in zip(source.shape, x.shape, strict=True) if dim != 1)
    return b.expand(b.respell(source, [1 if dim == 1 else next(kept) for dim in shape]), shape)


@CHAINS.on(ops.RESHAPE)
def sink_expand_past_lookup(b: Builder, node: Node[Shaped]) -> Value | None:
    """Looks up each distinct index once. The root is the reshape that gives the rows the index's shape."""
    take = node.inputs[0].made_by(ops.TAKE)
    flat = take.inputs[1].made_by(ops.RESHAPE) if take else None
    if not take or not flat or take.attrs.axis != 0 or (index := unexpanded(flat.inputs[0])) is flat.inputs[0]:
        return None
    table = take.inputs[0]
    if node.attrs.shape != flat.inputs[0].shape + table.shape[1:]:
        return None
    return b.expand(b.take(table, 0, index), node.attrs.shape)


RULES = CHAINS + _SINKING
