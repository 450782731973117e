"""Sums, means, extremes and softmax."""

from collections.abc import Sequence
from typing import Any

from ptec import ops
from ptec.dtypes import DType
from ptec.frontend.importer import Importer
from ptec.frontend.registry import rule
from ptec.ir import Op, Value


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
