"""Attention as matrix products, a few heads at a time, so that the scores never exist all at once."""

from collections.abc import Sequence

from ptec import ops
from ptec.backends.blocks import by_blocks
from ptec.ir import Node, TensorType, Value
from ptec.ops import Builder
from ptec.passes import Rules
from ptec.shapes import Dim, ceil_div, less, upper

RULES = Rules()
_CACHED_BYTES = 1 << 20  # Scores up to about this size stay in a core's own cache between the three steps.
_BLOCKED_BYTES = 1 << 24  # One head with more goes by blocks of queries.
_LEAST_QUERIES = 256  # In a block, since each block packs the keys again.


def _product(b: Builder, q: Value, k: Value, v: Value, bias: Value | None) -> Value:
    scores = b.matmul(q, k, transpose_b=True)
    return b.matmul(b.softmax(b.add(scores, bias) if bias else scores, -1), v)


def _all_heads(b: Builder, q: Value, k: Value, v: Value, bias: Value | None) -> Value:
    """Heads that share their keys get an axis of their own, along which the keys broadcast."""
    if k.shape[1] in (1, q.shape[1]):
        return _product(b, q, k, v, bias)

    def grouped(x: Value) -> Value:
        groups = 1 if x.shape[1] == 1 else k.shape[1]
        return b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))

    result = _product(b, grouped(q), grouped(k), grouped(v), bias and grouped(bias))
    return b.reshape(result, (*q.shape[:3], v.shape[3]))


def _heads(b: Builder, x: Value, first: int, count: int) -> Value:
    return x if x.shape[1] == 1 else b.slice(x, 1, first, count)


def _side_by_side(b: Builder, x: Value) -> Value:
    """[batch, rows, heads * width], which is how projections give heads and take them."""
    return b.reshape(b.transpose(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def _single_heads(b: Builder, x: Value) -> list[Value]:
    """Each head as [batch, rows, width]. A delegate cannot drop the head axis if both of the others are dynamic."""
    heads = upper(x.shape[1])
    if x.op is ops.PERMUTE or sum(not isinstance(dim, int) for dim in x.shape) > 1:
        return b.split(_side_by_side(b, x), 2, heads)
    return [b.select(x, 1, head) for head in range(heads)]


def _head_by_head(b: Builder, q: Value, k: Value, v: Value, masks: Sequence[Value]) -> Value:
    count = upper(q.shape[1])
    queries, keys, values = (_single_heads(b, x) for x in (q, k, v))
    results = []
    for head in range(count):
        own = [b.squeeze(_heads(b, mask, head, 1), 1) for mask in masks]
        shared = head * len(keys) // count
        result = _product(b, queries[head], keys[shared], values[shared], own[0] if own else None)
        results.append(b.mul(result, own[1]) if len(own) == 2 else result)
    joined = b.reshape(b.concat(results, 2), (q.shape[0], q.shape[2], count, v.shape[3]))
    return b.transpose(joined, 1, 2)


def _head_bytes(q: Value, k: Value) -> int:
    return TensorType(q.dtype, (q.shape[0], q.shape[2], k.shape[2])).max_bytes


def _heads_per_step(q: Value, k: Value) -> int:
    """The most whose scores fit the cache. They must be whole groups, or an equal part of one."""
    heads, group = upper(q.shape[1]), upper(q.shape[1] // k.shape[1])
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and (n % group == 0 or group % n == 0)]
    return max((n for n in fitting if n * _head_bytes(q, k) <= _CACHED_BYTES), default=1)


def _by_query_blocks(b: Builder, node: Node, block: int) -> Value:
    q, k, v, *masks = node.inputs

    def compute(start: Dim, length: Dim) -> Value:
        queries, *own = (x if x.shape[2] == 1 else b.slice(x, 2, start, length) for x in (q, *masks))
        return _side_by_side(b, b.build(ops.ATTENTION, queries, k, v, *own, **node.attrs))

    joined = by_blocks(b, TensorType(q.dtype, (q.shape[0], q.shape[2], q.shape[1] * v.shape[3])), 1, block, compute)
    return b.transpose(b.reshape(joined, (q.shape[0], q.shape[2], q.shape[1], v.shape[3])), 1, 2)


def _require_keys(b: Builder, count: Dim) -> None:
    """A Dim allows 0 unless told otherwise. Refusing such a call is better than padding every product for it."""
    function = b.function
    is_input_size = any(count in x.shape for x in function.body.parameters)
    if is_input_size and function.may_be_zero(count) and b.anchor.block is function.body:
        b.guard(less(0, count), f"{count} must be at least 1, since attention needs a key")
        function.nonzero.add(count)


@RULES.on(ops.ATTENTION)
def expand_attention(b: Builder, node: Node) -> Value:
    q, k, v, *masks = node.inputs
    if k.shape[2] != q.shape[2]:
        _require_keys(b, k.shape[2])
    rows, head_bytes = upper(q.shape[2]), _head_bytes(q, k)
    if head_bytes > _BLOCKED_BYTES and rows >= 2 * _LEAST_QUERIES:
        blocks = min(ceil_div(head_bytes, _BLOCKED_BYTES // 2), rows // _LEAST_QUERIES)
        return _by_query_blocks(b, node, ceil_div(rows, blocks))
    q = b.mul(q, node["scale"])
    heads = q.shape[1]
    step = _heads_per_step(q, k) if isinstance(heads, int) and heads else None
    if step == 1:
        return _head_by_head(b, q, k, v, masks)
    if step is None or step == heads:
        result = _all_heads(b, q, k, v, masks[0] if masks else None)
    else:
        group = upper(heads // k.shape[1])
        parts = []
        for first in range(0, upper(heads), step):
            keys, values = (_heads(b, x, first // group, max(1, step // group)) for x in (k, v))
            bias = _heads(b, masks[0], first, step) if masks else None
            parts.append(_all_heads(b, _heads(b, q, first, step), keys, values, bias))
        result = b.concat(parts, 1)
    return b.mul(result, masks[1]) if len(masks) == 2 else result
