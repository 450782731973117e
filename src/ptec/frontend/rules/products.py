"""Matrix products and attention."""

import math
from typing import Any

import torch

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.ir import Value
from ptec.ops.layers import MASKED, Masks
from ptec.ops.unavailable import UNAVAILABLE


@rule("matmul", "mm.default", "bmm.default", "mv", "dot")
def matmul(b: Importer, x: Value, y: Value) -> Value:
    result = b.matmul(b.with_rank(x, 2), b.unsqueeze(y, 1) if y.rank == 1 else y)
    added_axes = [axis for axis, operand in ((-2, x), (-1, y)) if operand.rank == 1]
    return b.squeeze(result, *added_axes)


@rule("linear")
def linear(b: Importer, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.rank == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return b.linear(x, weight, bias)
    result = matmul(b, x, b.transpose(weight, 0, -1))
    return b.add(result, bias) if bias else result


@rule("addmm.default", "baddbmm.default", "addmv")
def add_product(b: Importer, addend: Value, x: Value, y: Value, *, beta: Any, alpha: Any) -> Value:
    result = b.mul(matmul(b, x, y), alpha)
    return result if beta == 0 else b.add(result, b.mul(addend, beta))


def _as_heads(b: Importer, x: Value, batch: shapes.Shape) -> Value:
    """[batch, heads, rows, width], with all axes before the heads folded into one, which stays 1 if they all are."""
    if len(batch) < 2:
        return b.unsqueeze(b.with_rank(x, 3), 1)
    x = b.with_rank(x, len(batch) + 2)
    if any(dim != 1 for dim in x.shape[:-3]):
        x = b.expand(x, batch[:-1] + x.shape[-3:])
    return b.reshape(x, (shapes.product(x.shape[:-3]), *x.shape[-3:]))


def _bias_and_alive(b: Importer, mask: Value, dtype: DType) -> Masks:
    """The additive mask, and 0 for each row that has no key at all, where eager gives zeros rather than NaN.

    Both depend on the mask alone, so layers that share a mask share them.
    """
    if mask.dtype is DType.bool:
        bias = b.mul(b.sub(1, b.cast(mask, dtype)), MASKED)
        return Masks(bias=bias, alive=b.cast(b.reduce(ops.ANY, mask, [-1]), dtype))
    mask = b.cast(mask, dtype)
    row = b.pad(mask, [(0, 1)], -math.inf) if b.function.may_be_zero(mask.shape[-1]) else mask
    alive = b.elementwise("ge", b.reduce(ops.AMAX, row, [-1]), torch.finfo(ops.to_torch(dtype)).min)
    floor = b.where(alive, b.scalar(-math.inf, dtype), 0)
    return Masks(bias=b.elementwise("maximum", mask, floor), alive=b.cast(alive, dtype))


def _scaled(b: Importer, q: Value, scale: Any) -> tuple[Value, float]:
    """The scale as a number. One that is known only at run time is applied to the queries."""
    width = q.shape[-1]
    if scale is None and isinstance(width, int):
        return q, max(width, 1) ** -0.5
    if scale is None:
        return b.mul(q, b.elementwise("rsqrt", b.scalar(width, q.dtype))), 1.0
    return (b.mul(q, scale), 1.0) if isinstance(scale, shapes.Expr) else (q, scale)


@rule("scaled_dot_product_attention")
def attention(
    b: Importer, q: Value, k: Value, v: Value, mask: Value | None, dropout: float, causal: bool, **options: Any
) -> Value:
    if dropout:
        reason = "its dropout would be random on the device; call .eval(), or pass dropout_p=0.0"
        return b.build(UNAVAILABLE, type=b.result_types[0], operator="aten.scaled_dot_product_attention", reason=reason)
    if options["enable_gqa"] and q.rank == 3:
        q, k, v = (b.with_rank(x, 4) for x in (q, k, v))
        return b.squeeze(attention(b, q, k, v, mask, dropout, causal, **options), 0)
    q, scale = _scaled(b, q, options["scale"])
    batch = ops.broadcast_shape(*(x.shape[:-2] for x in ((q,) if options["enable_gqa"] else (q, k, v))))
    result_shape = (*batch, q.shape[-2], v.shape[-1])
    if 0 in result_shape:  # Eager then never looks at the mask.
        return b.full(result_shape, 0, q.dtype)
    if causal and mask:
        visible = b.elementwise("le", b.arange(k.shape[-2]), b.unsqueeze(b.arange(q.shape[-2]), 1))
        mask, causal = b.where(visible, mask, False if mask.dtype is DType.bool else -math.inf), False
    masks = _bias_and_alive(b, _as_heads(b, mask, batch), q.dtype) if mask else Masks()
    q, k, v = (_as_heads(b, x, batch) for x in (b.expand(q, batch + q.shape[-2:]), k, v))
    return b.reshape(b.attention(q, k, v, masks, scale, 0 if causal else None, safe=True), result_shape)
