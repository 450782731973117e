"""The recurrence of Mamba, Mamba 2 and the gated delta rule. For each head and token, with a matrix S as the state:

    S = S * exp(decay)
    S = S + outer(key, value), where the delta rule takes (value - key @ S) * beta for the value
    result = query @ S

Where a head has one decay, whole blocks of tokens are taken by matrix products. That assumes decays of at most 0, and
finite operands: a NaN would also reach the earlier tokens of its block.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ptec import ops, shapes
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.own import operator
from ptec.ir import Value
from ptec.shapes import Dim

_BLOCK = 32  # The work for a token grows with this, and the number of passes over the state falls.
_LARGEST_POWER = 80.0  # Of e. The inverse of that is far too small to show beside what a token adds.


@operator("resume(Tensor state, Tensor position) -> Tensor", lambda state, _: torch.empty_like(state))
def _resume(state: Tensor, position: Tensor) -> Tensor:
    """Zeros at position 0, whatever the last text left."""
    return state.clone() if position.item() else torch.zeros_like(state)


@rule("ptec::resume")
def resume(b: Importer, state: Value, position: Value) -> Value:
    turns = shapes.select(shapes.equal(b.item(position), 0), 1, 0)  # A branch would copy the state on its other side.
    return b.loop(turns, [state], lambda *_: [b.full(state.shape, 0, state.dtype)])[0]


@operator(
    "linear_attention(Tensor state, Tensor queries, Tensor keys, Tensor values, Tensor decays, Tensor? rates, "
    "Tensor? betas) -> (Tensor, Tensor)",
    lambda state, _, __, values, *___: (values.new_empty(values.shape), state.new_empty(state.shape)),
)
def _linear_attention(
    state: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    decays: Tensor,
    rates: Tensor | None,
    betas: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The results and the last state, which is [heads, key width, value width].

    Queries, keys and values are [tokens, heads, width], and heads may share the first two. `betas` is [tokens, heads].
    A token's decays, times the `rates` if there are any, broadcast to the state.
    """
    queries, keys = (x.repeat_interleave(len(state) // x.shape[1], 1)[:, :, None] for x in (queries, keys))
    results = []
    for at, (query, key, value, decay) in enumerate(zip(queries, keys, values[:, :, None], decays, strict=True)):
        state = state * (decay if rates is None else decay * rates).exp()
        state = state + key.mT * (value if betas is None else (value - key @ state) * betas[at, :, None, None])
        results.append((query @ state)[:, 0])
    return torch.stack(results), state.contiguous()


class _Tokens(NamedTuple):
    """Each is [tokens, groups, heads of a group or 1, ...], where the heads of a group share queries and keys."""

    queries: Value
    keys: Value
    values: Value
    decays: Value
    betas: Value | None

    def window(self, b: Importer, start: Dim, count: Dim) -> "_Tokens":
        """A slice would draw a transpose from before the loop into it, and then read with a stride."""
        positions = b.arange(count, start)
        return _Tokens._make(x and b.take(x, 0, positions) for x in self)


def _factor(b: Importer, decays: Value) -> Value:
    """With bounds, no infinity can meet a subnormal number, which would keep the layer from XNNPACK."""
    return b.elementwise("exp", b.clamp(decays, -_LARGEST_POWER, _LARGEST_POWER))


def _one_token(b: Importer, state: Value, token: _Tokens, rates: Value | None) -> tuple[Value, Value]:
    query, key, value = (b.reshape(x, (*x.shape[1:3], 1, x.shape[3])) for x in token[:3])
    decay = b.squeeze(token.decays, 0)
    state = b.mul(state, _factor(b, b.mul(decay, rates) if rates else decay))
    if token.betas:
        beta = b.reshape(token.betas, (*state.shape[:2], 1, 1))
        value = b.mul(b.sub(value, b.matmul(key, state)), beta)
    state = b.add(state, b.mul(b.transpose(key, 2, 3), value))
    return b.reshape(b.matmul(query, state), token.values.shape), state


def _corner(b: Importer, mask: Tensor, size: Dim) -> Value:
    return b.slice(b.slice(b.constant(mask.float()), 0, 0, size), 1, 0, size)


def _inverse(b: Importer, matrix: Value) -> Value:
    """Of the identity plus what `matrix` has below its diagonal.

    Each round joins the inverses of neighbouring diagonal blocks. A series of powers would be shorter, but its terms
    grow vast and cancel when keys repeat.
    """
    size, index = matrix.shape[-1], torch.arange(_BLOCK)

    def links(half: int) -> Value:
        part = index // half
        return b.mul(matrix, _corner(b, (part[:, None] == part + 1) & (part % 2 == 0), size))

    inverse = b.sub(_corner(b, index[:, None] == index, size), links(1))
    for level in range(1, _BLOCK.bit_length() - 1):
        inverse = b.sub(inverse, b.matmul(b.matmul(inverse, links(1 << level)), inverse))
    return inverse


def _one_block(b: Importer, state: Value, block: _Tokens) -> tuple[Value, Value]:
    count, heads = block.values.shape[0], state.shape[:2]
    queries, keys, values = (b.move_axis(x, 0, 2) for x in block[:3])
    decays = b.unsqueeze(b.move_axis(b.reshape(block.decays, (count, *heads)), 0, 2), 2)
    square = torch.ones(_BLOCK, _BLOCK)
    so_far, later = _corner(b, square.tril(), count), _corner(b, square.triu(1), count)

    def total(terms: Value, mask: Value) -> Value:
        return b.matmul(terms, b.with_rank(mask, 4), transpose_b=True)

    # Each stretch of decays is summed by itself, since a difference of running sums would lose a small one.
    between = b.mul(_factor(b, total(b.mul(decays, so_far), later)), so_far)
    from_start = b.transpose(_factor(b, total(decays, so_far)), 2, 3)
    to_end = b.transpose(_factor(b, total(decays, later)), 2, 3)
    whole = _factor(b, b.reduce(ops.SUM, decays, [3]))

    def recalled(rows: Value) -> Value:
        return b.mul(b.matmul(rows, state), from_start)

    def likeness(rows: Value) -> Value:
        return b.mul(b.matmul(rows, keys, transpose_b=True), between)

    if block.betas:
        betas = b.unsqueeze(b.move_axis(block.betas, 0, 2), 3)
        values = b.matmul(_inverse(b, b.mul(likeness(keys), betas)), b.mul(b.sub(values, recalled(keys)), betas))
    results = b.add(recalled(queries), b.matmul(likeness(queries), values))
    added = b.matmul(b.transpose(keys, 2, 3), b.mul(values, to_end))
    return b.move_axis(results, 2, 0), b.add(b.mul(state, whole), added)


@rule("ptec::linear_attention")
def linear_attention(
    b: Importer,
    state: Value,
    queries: Value,
    keys: Value,
    values: Value,
    decays: Value,
    rates: Value | None,
    betas: Value | None,
) -> list[Value]:
    count, groups = keys.shape[:2]

    def grouped(x: Value) -> Value:
        return b.reshape(x, (count, groups, x.shape[1] // groups, *x.shape[2:]))

    tokens = _Tokens._make(x and grouped(x) for x in (queries, keys, values, decays, betas))

    def by_token(at: Dim, results: Value, state: Value) -> list[Value]:
        result, state = _one_token(b, state, tokens.window(b, at, 1), rates)
        return [b.write_slice(results, result, 0, at), state]

    def by_block(index: Dim, results: Value, state: Value) -> list[Value]:
        start = index * _BLOCK
        size = b.assume(shapes.minimum(_BLOCK, count - start), 1, _BLOCK)
        result, state = _one_block(b, state, tokens.window(b, start, size))
        return [b.write_slice(results, result, 0, start), state]

    first = b.reshape(state, (groups, state.shape[0] // groups, *state.shape[1:]))
    carried = [b.empty(tokens.values.shape, values.dtype), first]
    if rates or decays.shape[2:] != (1, 1):
        results, last = b.loop(count, carried, by_token)
    else:  # Only one of the two loops takes any turn.
        is_single = shapes.equal(count, 1)
        blocked = b.loop(shapes.select(is_single, 0, shapes.ceil_div(count, _BLOCK)), carried, by_block)
        results, last = b.loop(shapes.select(is_single, 1, 0), blocked, by_token)
    return [b.reshape(results, values.shape), b.reshape(last, state.shape)]
