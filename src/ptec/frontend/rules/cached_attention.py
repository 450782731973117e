"""Writing to and attending over a cache that has a buffer of [positions, width] for each head.

Each operator takes all the heads of a layer, since tracing a Python loop over them is slow.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ptec import shapes
from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.own import operator
from ptec.ir import Value
from ptec.ops.quantized import DEQUANTIZE, Grid
from ptec.shapes import Dim

_MOST_QUERIES = 128  # In one product. This bounds the scores of a long prompt.


@operator("remember_(Tensor(a!)[] heads, Tensor positions, Tensor rows) -> ()", lambda *_: None, traceable=True)
def _remember_in_place(heads: Sequence[Tensor], positions: Tensor, rows: Tensor) -> None:
    """`rows` is [1, heads, tokens, width]."""
    for head, part in zip(heads, rows[0], strict=True):
        head.index_copy_(0, positions, part.to(head.dtype))


@operator(
    "remember(Tensor[] heads, Tensor positions, Tensor rows) -> Tensor[]",
    lambda heads, *_: list(map(torch.empty_like, heads)),
)
def _remember(heads: Sequence[Tensor], positions: Tensor, rows: Tensor) -> list[Tensor]:
    copies = [head.clone() for head in heads]
    _remember_in_place(copies, positions, rows)
    return copies


def _by_token(b: Importer, x: Value) -> Value:
    """[tokens, heads * width], which is how the layer before made it."""
    _, heads, tokens, width = x.shape
    return b.reshape(b.transpose(x, 1, 2), (tokens, heads * width))


@rule("ptec::remember", exact=True)
def remember(b: Importer, heads: Sequence[Value], positions: Value, rows: Value) -> list[Value]:
    parts = b.split(_by_token(b, rows), 1, len(heads))
    return [b.put(head, 0, positions, b.cast(part, head.dtype)) for head, part in zip(heads, parts, strict=True)]


@operator(
    "attend(Tensor queries, Tensor[] keys, Tensor[] values, Tensor[] key_scales, Tensor[] value_scales, Tensor bias, "
    "Tensor? sinks, float scale, float? cap) -> Tensor",
    lambda queries, _, values, *__: queries.new_empty(1, queries.shape[2], queries.shape[1], values[0].shape[1]),
    traceable=True,
)
def _attend(
    queries: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    key_scales: Sequence[Tensor],
    value_scales: Sequence[Tensor],
    bias: Tensor,
    sinks: Tensor | None,
    scale: float,
    cap: float | None,
) -> Tensor:
    """From [1, heads, tokens, width] to [1, tokens, heads, width]. `bias` is [tokens, filled positions].

    Integer codes come with a scale for each position. A head's sink is one more score, which has no value.
    """

    (count, filled), group = bias.shape, queries.shape[1] // len(keys)

    def read(heads: Sequence[Tensor], scales: Sequence[Tensor], head: int) -> Tensor:
        rows = heads[head].narrow(0, 0, filled).float()
        return rows * scales[head].narrow(0, 0, filled) if scales else rows

    results = []
    for head, rows in enumerate(queries.split(group, 1)):
        scores = rows @ read(keys, key_scales, head).T * scale
        scores = ((scores / cap).tanh() * cap if cap else scores) + bias
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            column = sinks[head * group : (head + 1) * group, None, None].expand(1, -1, count, 1)
            weights = torch.cat([column, scores], -1).softmax(-1).narrow(-1, 1, filled)
        results.append((weights @ read(values, value_scales, head)).transpose(1, 2))
    return torch.cat(results, 2).contiguous()


def _filled(b: Importer, head: Value, count: Dim) -> Value:
    """The start of a buffer costs nothing to slice, and is already laid out as the products want it."""
    rows = b.unsqueeze(b.slice(head, 0, 0, count), 0)
    if rows.dtype is DType.int8:
        return b.build(DEQUANTIZE, rows, grid=Grid(1.0, 0, DType.int8))
    return b.cast(rows, DType.float32)


def _scaled(b: Importer, scores: Value, scales: Sequence[Value], head: int) -> Value:
    """There are fewer scores than codes to multiply."""
    count = scores.shape[-1]
    return b.mul(scores, b.reshape(b.slice(scales[head], 0, 0, count), [count])) if scales else scores


def _softmax(b: Importer, scores: Value, sinks: Value | None) -> Value:
    if sinks is None:
        return b.softmax(scores, -1)
    _, rows, count = scores.shape
    column = b.reshape(b.expand(sinks, (rows // sinks.numel, sinks.numel)), (1, rows, 1))
    return b.slice(b.softmax(b.concat([column, scores], -1), -1), -1, 1, count)


@rule("ptec::attend", exact=True)
def attend(
    b: Importer,
    queries: Value,
    keys: Sequence[Value],
    values: Sequence[Value],
    key_scales: Sequence[Value],
    value_scales: Sequence[Value],
    bias: Value,
    sinks: Value | None,
    scale: float,
    cap: float | None,
) -> Value:
    (_, heads, tokens, width), filled = queries.shape, bias.shape[1]
    group, result_width = heads // len(keys), heads * values[0].shape[1]

    def block(queries: Value, bias: Value) -> Value:
        count = queries.shape[0]
        # Queries that share their keys are rows of one product, so that the cache is read once.
        bias = b.reshape(b.expand(b.unsqueeze(bias, 1), (count, group, filled)), (count * group, filled))
        results = []
        for head, rows in enumerate(b.split(queries, 1, len(keys))):
            rows = b.reshape(rows, (1, count * group, width))
            scores = _scaled(b, b.matmul(rows, _filled(b, keys[head], filled), transpose_b=True), key_scales, head)
            scores = b.mul(b.elementwise("tanh", scores), cap) if cap else scores
            weights = _softmax(b, b.add(scores, bias), sinks and b.slice(sinks, 0, head * group, group))
            mixed = b.matmul(_scaled(b, weights, value_scales, head), _filled(b, values[head], filled))
            results.append(b.reshape(mixed, (count, result_width // len(keys))))
        return b.concat(results, 1)

    def turn(index: Dim, result: Value) -> list[Value]:
        start = index * _MOST_QUERIES
        count = b.assume(shapes.minimum(_MOST_QUERIES, tokens - start), 1, _MOST_QUERIES)
        part = block(b.slice(flat, 0, start, count), b.slice(bias, 0, start, count))
        return [b.write_slice(result, part, 0, start)]

    flat = _by_token(b, b.mul(queries, scale / (cap or 1)))
    if shapes.upper(tokens) <= _MOST_QUERIES:
        result = block(flat, bias)
    else:
        [result] = b.loop(shapes.ceil_div(tokens, _MOST_QUERIES), [b.empty((tokens, result_width), flat.dtype)], turn)
    return b.reshape(result, (1, tokens, heads, values[0].shape[1]))
