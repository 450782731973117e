"""Running sums, products and extremes. Without a kernel, a scan of n elements takes log2(n) whole-tensor steps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ptec import ops, shapes
from ptec.dtypes import FLOATS, DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.formulas import logaddexp
from ptec.frontend.rules.helpers.axes import bits_of, positions, shifted, with_axis
from ptec.frontend.rules.helpers.terms import Term
from ptec.ir import Value
from ptec.ops import Builder
from ptec.shapes import Dim

_LONGEST_NARROW_SUM = 256


def doubling_distances(size: Dim) -> list[int]:
    return [1 << bit for bit in range(bits_of(size - 1))]


def scan(b: Builder, x: Value, axis: int, combine: Callable[[Value, Value], Value], neutral: float) -> Value:
    for distance in doubling_distances(x.shape[axis]):
        x = combine(shifted(b, x, axis, distance, neutral), x)
    return x


def running_sum(b: Builder, x: Value, axis: int) -> Value:
    """Booleans are counted in int64. Long rows of floats are added in float64, as eager adds all."""
    dtype = DType.int64 if x.dtype is DType.bool else x.dtype
    wide = DType.float64 if dtype in FLOATS and shapes.upper(x.shape[axis]) > _LONGEST_NARROW_SUM else dtype
    return b.cast(b.call("cumsum.out", x, axis % x.rank, wide, type=x.type._replace(dtype=wide)), dtype)


def running_extreme(b: Builder, x: Value, axis: int, name: str = "maximum") -> Value:
    if x.dtype in FLOATS:
        least, most = -math.inf, math.inf
    else:
        limits = torch.iinfo(ops.to_torch(x.dtype))
        least, most = limits.min, limits.max
    return scan(b, x, axis, partial(b.elementwise, name), least if name == "maximum" else most)


@rule("cumsum")
def cumsum(b: Importer, x: Value, axis: int, **_: Any) -> Value:
    return b.reshape(running_sum(b, *with_axis(b, b.cast(x, b.dtype), axis)), x.shape)


@rule("cumprod")
def cumprod(b: Importer, x: Value, axis: int, **_: Any) -> Value:
    """In float64, as in eager. It also keeps the product of a stretch in the middle from overflowing."""
    wide = b.cast(b.cast(x, b.dtype), DType.float64 if b.dtype in FLOATS else DType.int64)
    return b.reshape(scan(b, *with_axis(b, wide, axis), b.mul, 1), x.shape)


@rule("logcumsumexp", "_logcumsumexp")
def logcumsumexp(b: Importer, x: Value, axis: int) -> Value:
    total = scan(b, *with_axis(b, x, axis), lambda p, q: logaddexp(Term(b, p), Term(b, q)).value, -math.inf)
    return b.reshape(total, x.shape)


def _extremes(b: Importer, x: Value, axis: int, name: str) -> list[Value]:
    rows, axis = with_axis(b, b.cast(x, DType.uint8) if x.dtype is DType.bool else x, axis)
    values = running_extreme(b, rows, axis, name)
    is_record = b.elementwise("eq", rows, values)
    if x.dtype in FLOATS:
        is_record = b.elementwise(ops.OR, is_record, b.elementwise("isnan", rows))
    indices = running_extreme(b, b.where(is_record, positions(b, rows, axis), 0), axis)
    return [b.reshape(result, x.shape) for result in (values, indices)]


rule("cummax")(partial(_extremes, name="maximum"))
rule("cummin")(partial(_extremes, name="minimum"))
