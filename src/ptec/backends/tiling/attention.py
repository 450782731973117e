"""Attention as matrix products, a few heads at a time, so that the scores never exist all at once."""

import math
from typing import Any

from ptec import ops
from ptec.backends.tiling.rows import by_blocks
from ptec.dtypes import DType
from ptec.ir import Node, TensorType, Value
from ptec.ops import Builder
from ptec.ops.attributes import Attention
from ptec.ops.layers import MASKED, Masks
from ptec.passes import Rules
from ptec.passes.selective import can_be_exact
from ptec.shapes import Dim, ceil_div, less, upper

RULES = Rules()
_LARGEST_SCORE = 1e37


def _safe_softmax(b: Builder, scores: Value, bias: Value | None) -> Value:
    if bias:
        scores = b.add(scores, b.where(b.elementwise("eq", bias, MASKED), -math.inf, bias))
    peaks = b.reduce(ops.AMAX, b.pad(scores, [(0, 1)], -math.inf), [-1])
    return b.where(b.elementwise("eq", peaks, -math.inf), 0, b.softmax(scores, -1))


def _product(b: Builder, q: Value, k: Value, v: Value, masks: Masks, safe: bool) -> Value:
    scores = b.matmul(q, k, transpose_b=True)
    if masks.keep:
        scores = b.where(masks.keep, scores, 0) if masks.keep.dtype is DType.bool else b.mul(scores, masks.keep)
    if safe:
        weights = _safe_softmax(b, scores, masks.bias)
    else:
        weights = b.softmax(b.add(scores, masks.bias) if masks.bias else scores, -1)
    result = b.matmul(weights, v)
    return b.mul(result, masks.alive) if masks.alive else result


def _all_heads(b: Builder, q: Value, k: Value, v: Value, masks: Masks, safe: bool) -> Value:
    """Heads that share their keys get an axis of their own, along which the keys broadcast."""
    if k.shape[1] in (1, q.shape[1]):
        return _product(b, q, k, v, masks, safe)

    def grouped(x: Value) -> Value:
        groups = 1 if x.shape[1] == 1 else k.shape[1]
        return b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))

    result = _product(b, grouped(q), grouped(k), grouped(v), masks.map(grouped), safe)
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


def _stacked(b: Builder, x: Value, heads: Dim, width: Dim) -> Value:
    """The inverse of `_side_by_side`."""
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, width)), 1, 2)


def _head_by_head(b: Builder, q: Value, k: Value, v: Value, masks: Masks, safe: bool) -> Value:
    count = upper(q.shape[1])
    queries, keys, values = (_single_heads(b, x) for x in (q, k, v))

    def attend(head: int) -> Value:
        own = masks.map(lambda mask: b.squeeze(_heads(b, mask, head, 1), 1))
        shared = head * len(keys) // count
        return _product(b, queries[head], keys[shared], values[shared], own, safe)

    return _stacked(b, b.concat([attend(head) for head in range(count)], 2), count, v.shape[3])


def _group_by_group(b: Builder, q: Value, k: Value, v: Value, masks: Masks, safe: bool, step: int) -> Value:
    heads = upper(q.shape[1])
    sharing = heads // upper(k.shape[1])

    def attend(first: int) -> Value:
        keys, values = (_heads(b, x, first // sharing, max(1, step // sharing)) for x in (k, v))
        own = masks.map(lambda mask: _heads(b, mask, first, step))
        return _all_heads(b, _heads(b, q, first, step), keys, values, own, safe)

    return b.concat([attend(first) for first in range(0, heads, step)], 1)


def _head_bytes(q: Value, k: Value) -> int:
    return TensorType(q.dtype, (q.shape[0], q.shape[2], k.shape[2])).max_bytes


def _heads_per_step(q: Value, k: Value, cache_bytes: int) -> int:
    """The most whose scores fit the cache. They must be whole groups, or an equal part of one."""
    heads, group = upper(q.shape[1]), upper(q.shape[1] // k.shape[1])
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and (n % group == 0 or group % n == 0)]
    return max((n for n in fitting if n * _head_bytes(q, k) <= cache_bytes), default=1)


def _by_query_blocks(b: Builder, node: Node[Attention], block: int) -> Value:
    q, k, v, *masks = node.inputs

    def compute(start: Dim, length: Dim) -> Value:
        queries, *own = (x if x.shape[2] == 1 else b.slice(x, 2, start, length) for x in (q, *masks))
        causal = None if node.attrs.causal is None else node.attrs.causal + start
        return _side_by_side(b, b.apply(ops.ATTENTION, node.attrs._replace(causal=causal), queries, k, v, *own))

    joined = by_blocks(b, TensorType(q.dtype, (q.shape[0], q.shape[2], q.shape[1] * v.shape[3])), 1, block, compute)
    return _stacked(b, joined, q.shape[1], v.shape[3])


def _require_keys(b: Builder, q: Value, k: Value) -> None:
    """A Dim allows 0 unless told otherwise. Refusing such a call is better than padding every product for it."""
    function, count = b.function, k.shape[2]
    is_input_size = count != q.shape[2] and any(count in x.shape for x in function.body.parameters)
    if is_input_size and function.may_be_zero(count) and b.anchor.block is function.body:
        b.guard(less(0, count), f"{count} must be at least 1, since attention needs a key")
        function.nonzero.add(count)


def _masks(b: Builder, node: Node[Attention]) -> Masks:
    """With the future masked for these queries alone, so that a block of them needs only its own rows."""
    (q, k, *_), masks = node.inputs, Masks.of(node)
    if node.attrs.causal is None:
        return masks
    rows = b.cast(b.arange(q.shape[2], node.attrs.causal), q.dtype)
    columns = b.cast(b.arange(k.shape[2]), q.dtype)
    is_future = b.clamp(b.sub(columns, b.unsqueeze(rows, 1)), 0, 1)
    return masks._replace(bias=b.with_rank(b.mul(is_future, MASKED), 4))


@RULES.on(ops.ATTENTION)
def expand_attention(b: Builder, node: Node[Attention]) -> Value:
    q, k, v = node.inputs[:3]
    _require_keys(b, q, k)
    profile = b.target.profile
    rows, head_bytes = upper(q.shape[2]), _head_bytes(q, k)
    if head_bytes > profile.blocked_score_bytes and rows >= 2 * profile.least_queries:
        blocks = min(ceil_div(head_bytes, profile.blocked_score_bytes // 2), rows // profile.least_queries)
        return _by_query_blocks(b, node, ceil_div(rows, blocks))
    q, masks = b.mul(q, node.attrs.scale), _masks(b, node)
    heads = q.shape[1]
    step = _heads_per_step(q, k, profile.cached_score_bytes) if isinstance(heads, int) and heads else None
    if step == 1:
        return _head_by_head(b, q, k, v, masks, node.attrs.safe)
    if step is None or step == heads:
        return _all_heads(b, q, k, v, masks, node.attrs.safe)
    return _group_by_group(b, q, k, v, masks, node.attrs.safe, step)


def _energy(b: Builder, x: Value) -> Value:
    """The sum of all squares, which bounds every score, and is not finite if any element is not."""
    return b.reduce(ops.SUM, b.reduce(ops.SUM, b.mul(x, x), [-1]), range(x.rank), keep=False)


def fill_by_product(b: Builder, node: Node[Attention]) -> Value | None:
    """Drops filled scores by multiplying them by 0, for a backend that cannot select.

    That assumes finite scores. A call whose queries or keys do not show them to be so selects after all.
    """
    (q, k, v, *_), masks = node.inputs, Masks.of(node)
    if not masks.keep or q.dtype is not DType.float32:
        return None
    gated = masks._replace(keep=b.cast(masks.keep, q.dtype))
    if not can_be_exact(b.target, node, "sum.IntList_out", "lt.Tensor_out", "where.self_out"):
        return b.attention(q, k, v, gated, node.attrs.scale)
    _require_keys(b, q, k)
    limit = _LARGEST_SCORE / max(1, node.attrs.scale**2)
    energy = b.elementwise("abs", b.add(_energy(b, q), _energy(b, k)))  # A product may turn NaN into -inf.
    is_finite: Any = b.item(b.elementwise("lt", energy, limit))

    def attend(masks: Masks) -> list[Value]:
        return [_side_by_side(b, b.attention(q, k, v, masks, node.attrs.scale))]

    [joined] = b.branch(is_finite, lambda: attend(gated), lambda: attend(masks))
    return _stacked(b, joined, q.shape[1], v.shape[3])
