"""Sums, means, extremes, variances, norms and softmax."""

import math
from collections.abc import Sequence
from typing import Any

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.formulas import finite
from ptec.frontend.rules.helpers.axes import reduced_shape, with_axis
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.pointwise import power
from ptec.ir import Op, TensorType, Value

Axes = Sequence[int] | None


def all_if_none(x: Value, axes: Sequence[int] | int | None) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(x.rank)


def _reduction(op: Op, *names: str) -> None:
    def reduce(b: Importer, x: Value, axes: Sequence[int] | None = None, keep: bool = False, **_: Any) -> Value:
        return b.reduce(op, b.cast(x, b.dtype), all_if_none(x, axes), keep)

    rule(*names)(reduce)


_reduction(ops.SUM, "sum.default", "sum.dim_IntList")
_reduction(ops.MEAN, "mean.default", "mean.dim")
_reduction(ops.AMAX, "amax", "max.default")
_reduction(ops.AMIN, "amin", "min.default")

for _op in (ops.SUM, ops.AMAX, ops.AMIN):  # For a primitive, an empty list of axes means none.
    rule(f"prims::{_op.name}")(lambda b, x, axes, op=_op, **_: b.reduce(op, b.cast(x, b.dtype), axes, keep=False))


@rule("aminmax")
def aminmax(b: Importer, x: Value, *, dim: int | None, keepdim: bool) -> list[Value]:
    return [b.reduce(op, x, all_if_none(x, dim), keepdim) for op in (ops.AMIN, ops.AMAX)]


@rule("prims::prod")
def product(b: Importer, x: Value, axes: Sequence[int], **_: Any) -> Value:
    result = b.cast(x, DType.int64 if b.dtype is DType.bool else b.dtype)
    for axis in axes if x.rank else ():
        type = TensorType(result.dtype, ops.with_dim(result.shape, axis % x.rank, 1))
        result = b.call("prod.int_out", result, axis, True, result.dtype, type=type)
    return b.squeeze(result, *axes) if x.rank else result


@rule("prod")
def prod(b: Importer, x: Value, axis: int | None = None, keep: bool = False, **_: Any) -> Value:
    rows, at = with_axis(b, x, axis)
    return b.reshape(product(b, rows, [at]), reduced_shape(x, axis, keep))


@rule("any.default", "any.dim", "any.dims", exact=True)
def any_(b: Importer, x: Value, axes: Any = None, keep: bool = False) -> Value:
    chosen = [] if axes is not None and not isinstance(axes, int) and not axes else all_if_none(x, axes)
    return b.reduce(ops.ANY, b.cast(x, DType.bool), chosen, keep)


@rule("all.default", "all.dim", "all.dims", exact=True)
def all_(b: Importer, x: Value, axes: Any = None, keep: bool = False) -> Value:
    return b.elementwise(ops.NOT, any_(b, b.elementwise(ops.NOT, b.cast(x, DType.bool)), axes, keep))


@rule("softmax.int", "_softmax", "special_softmax")
def softmax(b: Importer, x: Value, axis: int, *_: Any) -> Value:
    return b.reshape(b.softmax(b.with_rank(b.cast(x, b.dtype), 1), axis), x.shape)


def _logsumexp(b: Importer, x: Value, axes: Sequence[int]) -> Value:
    if 0 in x.shape:
        return b.elementwise("log", b.reduce(ops.SUM, x, axes))
    most = Term(b, b.reduce(ops.AMAX, x, axes))
    total = b.reduce(ops.SUM, (Term(b, x) - finite(most)).exp().value, axes)
    return (Term(b, total).log() + most).value


@rule("logsumexp", "special_logsumexp")
def logsumexp(b: Importer, x: Value, axes: Axes, keep: bool) -> Value:
    axes = all_if_none(x, axes)
    result = _logsumexp(b, b.cast(x, b.dtype), axes)
    return result if keep or not x.rank else b.squeeze(result, *axes)


@rule("log_softmax.int", "_log_softmax", "special_log_softmax")
def log_softmax(b: Importer, x: Value, axis: int, *_: Any, **__: Any) -> Value:
    """One kernel beats a delegate here, since XNNPACK cannot find a maximum."""
    rows, axis = with_axis(b, b.cast(x, b.dtype), axis)
    try:
        return b.reshape(b.call("_log_softmax.out", rows, axis, False, type=rows.type), x.shape)
    except UnsupportedError:
        centred = b.sub(rows, b.reduce(ops.AMAX, rows, [axis])) if 0 not in x.shape else rows
        total = b.reduce(ops.SUM, b.elementwise("exp", centred), [axis])
        return b.reshape(b.sub(centred, b.elementwise("log", total)), x.shape)


def _moments(b: Importer, x: Value, axes: Axes, correction: Any, keep: bool) -> tuple[Value, Value]:
    """The variance and the mean."""
    axes = all_if_none(x, axes)
    mean = b.reduce(ops.MEAN, x, axes)
    centred = b.centred(x, axes)
    count = b.scalar(shapes.product(x.shape[axis] for axis in axes if x.rank), x.dtype)
    freedom = b.clamp(b.sub(count, 1 if correction is None else correction), 0, None)
    variance = b.div(b.reduce(ops.SUM, b.mul(centred, centred), axes, keep), freedom)
    return variance, b.reshape(mean, variance.shape)


def _spread(name: str) -> None:
    def lower(b: Importer, x: Value, axes: Axes, *, correction: Any, keepdim: bool) -> Any:
        variance, mean = _moments(b, x, axes, correction, keepdim)
        spread = b.elementwise("sqrt", variance) if name.startswith("std") else variance
        return (spread, mean) if name.endswith("mean") else spread

    rule(f"{name}.correction")(lower)
    rule(f"{name}.default")(lambda b, x, unbiased: lower(b, x, None, correction=int(unbiased), keepdim=False))
    rule(f"{name}.dim")(lambda b, x, axes, unbiased, keep: lower(b, x, axes, correction=int(unbiased), keepdim=keep))


for _name in ("var", "std", "var_mean", "std_mean"):
    _spread(_name)
rule("prims::var")(lambda b, x, axes, correction, **_: _moments(b, x, axes, correction, keep=False)[0])


@rule("linalg_vector_norm", "norm")
def vector_norm(b: Importer, x: Value, order: Any, axes: Axes = None, keep: bool = False, **_: Any) -> Value:
    x, axes = b.cast(x, b.dtype), all_if_none(x, axes)
    order = 2 if order is None else order
    if order == 0:
        return b.reduce(ops.SUM, b.cast(b.cast(x, DType.bool), x.dtype), axes, keep)
    size = x if order == 2 else b.elementwise("abs", x)
    if order in (math.inf, -math.inf):
        return b.reduce(ops.AMAX if order > 0 else ops.AMIN, size, axes, keep)
    return power(b, b.reduce(ops.SUM, power(b, size, order), axes, keep), 1 / order)
