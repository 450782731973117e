"""Sorting and order statistics, all through `topk`, the one kernel that sorts."""

from functools import partial
from typing import Any

from ptec import shapes
from ptec.dtypes import FLOATS, DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.axes import count_true, flat, forbid, positions, reduced_shape, shifted, with_axis
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.indexing import gather
from ptec.frontend.rules.scans import running_extreme, running_sum
from ptec.ir import TensorType, Value
from ptec.ops import Builder, with_dim
from ptec.ops.builder import Operand
from ptec.shapes import Dim


def unstable_sort(b: Builder, x: Value, axis: int, descending: bool = False) -> tuple[Value, Value]:
    """The values and their indices. NaN counts as the largest."""
    return _top(b, x, x.shape[axis], axis, descending, is_sorted=True)


def _top(b: Builder, x: Value, count: Dim, axis: int, largest: bool, is_sorted: bool) -> tuple[Value, Value]:
    keys = b.cast(x, DType.uint8) if x.dtype is DType.bool else x
    types = [TensorType(dtype, with_dim(x.shape, axis, count)) for dtype in (keys.dtype, DType.int64)]
    values, indices = b.kernel("aten::topk.values", [keys, count, axis, largest, is_sorted], types)
    return b.cast(values, x.dtype), indices


def stable_sort(b: Builder, x: Value, axis: int, descending: bool = False) -> tuple[Value, Value]:
    """A second sort, by run of equal values and then by index, puts ties in order. Only the indices need it."""
    values, indices = unstable_sort(b, x, axis, descending)
    ranked, before = Term(b, values), Term(b, shifted(b, values, axis, 1, 0))
    differs = ranked.ne(before) & ~(ranked.isnan() & before.isnan()) if x.dtype in FLOATS else ranked.ne(before)
    runs = b.mul(running_sum(b, differs.value, axis), x.shape[axis])
    return values, b.sub(unstable_sort(b, b.add(runs, indices), axis)[0], runs)


@rule("topk")
def topk(b: Importer, x: Value, count: Dim, axis: int, largest: bool, is_sorted: bool) -> tuple[Value, Value]:
    if not x.rank:
        return x, b.scalar(0, DType.int64)
    b.guard(shapes.less_equal(count, x.shape[axis]), "topk asks for more elements than there are")
    return _top(b, x, count, axis % x.rank, largest, is_sorted)


@rule("sort", costly=True)
def sort(b: Importer, x: Value, dim: int = -1, descending: bool = False, **_: Any) -> list[Value]:
    """Always stable, as eager is on a CPU."""
    return [b.reshape(result, x.shape) for result in stable_sort(b, *with_axis(b, x, dim), descending)]


rule("argsort", costly=True)(lambda b, *args, **kwargs: sort(b, *args, **kwargs)[1])


def _sorted_rows(b: Importer, x: Value, axis: int | None) -> tuple[Value, Value, int]:
    rows, at = with_axis(b, x, axis)
    b.guard(shapes.less(0, rows.shape[at]), "an order statistic is asked of no elements")
    return *stable_sort(b, rows, at), at


def _pick(b: Importer, x: Value, axis: int, place: Operand) -> Value:
    return gather(b, x, axis, place) if isinstance(place, Value) else b.slice(x, axis, place, 1)  # type: ignore[arg-type]


@rule("kthvalue")
def kthvalue(b: Importer, x: Value, k: Dim, axis: int, keep: bool) -> list[Value]:
    *ranked, at = _sorted_rows(b, x, axis)
    b.guard(shapes.all_of(shapes.less(0, k), shapes.less_equal(k, ranked[0].shape[at])), "k is out of range")
    return [b.reshape(_pick(b, part, at, k - 1), reduced_shape(x, axis, keep)) for part in ranked]


def _numbers(b: Importer, x: Value, axis: int) -> Term:
    """How many elements of each row are not NaN. Sorting puts those first."""
    return Term(b, count_true(b, b.elementwise("eq", x, x), axis))


def _median(b: Importer, x: Value, axis: int | None = None, keep: bool = False, *, skips_nan: bool) -> Any:
    if axis is None and 0 in x.shape and x.dtype in FLOATS:
        return b.scalar(float("nan"), x.dtype)
    values, indices, at = _sorted_rows(b, x, axis)
    size = values.shape[at]
    place: Operand = (size - 1) // 2
    if x.dtype in FLOATS:
        numbers = _numbers(b, values, at)
        if skips_nan:
            place = b.elementwise("floor_divide", (numbers - 1).clamp(0, None).value, 2)
        else:
            place = (numbers < size).choose(numbers, (size - 1) // 2).value
    results = [b.reshape(_pick(b, part, at, place), reduced_shape(x, axis, keep)) for part in (values, indices)]
    return results[0] if axis is None else results


rule("median")(partial(_median, skips_nan=False))
rule("nanmedian")(partial(_median, skips_nan=True))


@rule("mode", costly=True)
def mode(b: Importer, x: Value, axis: int, keep: bool) -> list[Value]:
    """The smallest of the commonest values, and the last place where it is."""
    values, indices, at = _sorted_rows(b, x, axis)
    places = positions(b, values, at)
    starts = b.where(b.elementwise("ne", values, shifted(b, values, at, 1, 0)), places, 0)
    lengths = b.sub(places, running_extreme(b, starts, at))
    longest = b.call("argmax.out", lengths, at, True, type=TensorType(DType.int64, with_dim(values.shape, at, 1)))
    return [b.reshape(gather(b, part, at, longest), reduced_shape(x, axis, keep)) for part in (values, indices)]


def _quantile(
    b: Importer, x: Value, q: Operand, axis: int | None, keep: bool, *, skips_nan: bool, interpolation: str
) -> Value:
    rows, at = with_axis(b, x, axis)
    values = _sorted_rows(b, b.move_axis(rows, at, -1), -1)[0]
    shares = b.scalar(q, x.dtype)
    share = Term(b, flat(b, shares))
    numbers, size = _numbers(b, values, -1), values.shape[-1]
    forbid(b, (~((share >= 0) & (share <= 1))).value, "a quantile must be between 0 and 1")
    rank = share * (numbers - 1).clamp(0, None).to(x.dtype)
    if not skips_nan:
        rank = (numbers < size).choose(size - 1, rank)

    def at_rank(whole: Term) -> Term:
        return Term(b, gather(b, values, -1, whole.to(DType.int64).value))

    ranks = {"lower": rank.floor(), "higher": -(-rank).floor(), "nearest": rank.round()}
    if interpolation in ranks:
        result = at_rank(ranks[interpolation])
    else:
        below, above = at_rank(ranks["lower"]), at_rank(ranks["higher"])
        result = below + (above - below) * (0.5 if interpolation == "midpoint" else rank - ranks["lower"])
    return b.reshape(b.move_axis(result.value, -1, 0), shares.shape + reduced_shape(x, axis, keep))


rule("quantile")(partial(_quantile, skips_nan=False))
rule("nanquantile")(partial(_quantile, skips_nan=True))
