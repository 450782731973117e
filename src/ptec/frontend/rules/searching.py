"""Finding values: binary search, membership, distinct values and histograms."""

import math
from typing import Any

from ptec import ops, shapes
from ptec.dtypes import FLOATS, DType
from ptec.frontend.importer.calls import Importer, widened
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.axes import bits_of, flat, shifted
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.helpers.windows import pad_axis
from ptec.frontend.rules.indexing import gather, nonzero
from ptec.frontend.rules.pointwise import promoted
from ptec.frontend.rules.scans import running_sum
from ptec.frontend.rules.scatters import tally
from ptec.frontend.rules.sorting import stable_sort, unstable_sort
from ptec.ir import Value
from ptec.ops.builder import Operand
from ptec.shapes import Dim


def bisect(b: Importer, rows: Value, x: Value, right: bool) -> Value:
    """Where each element of `x` belongs in a sorted vector, or in the matching one of `rows`."""
    size = rows.shape[-1]
    rows = pad_axis(b, rows, -1, 0, 1)  # A finished search may look one past the end.

    def halve(_: Dim, first: Value, end: Value) -> list[Value]:
        middle = b.elementwise("bitwise_right_shift", b.add(first, end), 1)
        found = b.take(rows, 0, middle) if rows.rank == 1 else gather(b, rows, -1, middle)
        is_before = b.elementwise("gt" if right else "ge", found, x)
        after = b.elementwise("minimum", b.add(middle, 1), end)
        return [b.where(is_before, first, after), b.where(is_before, middle, end)]

    return b.loop(bits_of(size), [b.full(x.shape, limit, DType.int64) for limit in (0, size)], halve)[0]


def _alike(b: Importer, x: Operand, y: Operand) -> list[Value]:
    dtype = promoted(x, y)
    return [b.cast(b.scalar(operand, dtype), widened(dtype)) for operand in (x, y)]


@rule("searchsorted", exact=True, costly=True)
def searchsorted(b: Importer, rows: Value, x: Operand, *, right: bool, **options: Any) -> Value:
    if sorter := options.get("sorter"):
        rows = gather(b, rows, -1, sorter)
    rows, sought = _alike(b, rows, x)
    return bisect(b, rows, sought, right=right or options.get("side") == "right")


rule("bucketize", exact=True, costly=True)(lambda b, x, edges, **options: searchsorted(b, edges, x, **options))


@rule("isin", exact=True, costly=True)
def isin(b: Importer, elements: Operand, candidates: Operand, *, invert: bool, **_: Any) -> Value:
    x, known = _alike(b, elements, candidates)
    known, size = flat(b, known), known.numel
    if shapes.upper(size) <= b.target.profile.most_compared:
        found = b.reduce(ops.ANY, b.elementwise("eq", b.unsqueeze(x, -1), known), [-1], keep=False)
    else:
        ranked = unstable_sort(b, known, 0)[0]
        numbers = b.where(b.elementwise("isnan", ranked), math.inf, ranked) if x.dtype in FLOATS else ranked
        place = Term(b, bisect(b, numbers, x, right=False))
        found = ((place < size) & Term(b, b.take(pad_axis(b, ranked, 0, 0, 1), 0, place.value)).eq(Term(b, x))).value
    return b.elementwise(ops.NOT, found) if invert else found


def _runs(b: Importer, x: Value) -> tuple[Value, Value, Value]:
    """The first of each run of equal slices along axis 0, the run that each slice is in, and the runs' lengths."""
    differs = b.reduce(ops.ANY, b.elementwise("ne", x, shifted(b, x, 0, 1, 0)), range(1, x.rank), keep=False)
    is_first = b.elementwise(ops.OR, differs, b.elementwise("eq", b.arange(x.shape[0]), 0))
    starts, runs = b.squeeze(nonzero(b, is_first), 1), b.sub(running_sum(b, is_first, 0), 1)
    return b.take(x, 0, starts), runs, tally(b, starts.shape[0], runs)


def _lexical_order(b: Importer, x: Value) -> Value:
    """Of the slices along axis 0, by stable sorts from their last element to their first."""
    if x.rank == 1:
        return unstable_sort(b, x, 0)[1]
    width = shapes.product(x.shape[1:])
    table = b.reshape(x, (x.shape[0], width))

    def refine(done: Dim, order: Value) -> list[Value]:
        column = b.take(b.select(table, 1, width - 1 - done), 0, order)
        return [b.take(order, 0, stable_sort(b, column, 0)[1])]

    return b.loop(width, [b.arange(x.shape[0])], refine)[0]


def _unique(b: Importer, x: Value, axis: int | None, wanted: tuple[bool, ...], consecutive: bool) -> list[Value]:
    """`wanted` is whether the inverse and the counts are asked for. Eager gives empty tensors for the others."""
    slices = flat(b, x) if axis is None else b.move_axis(x, axis, 0)
    if consecutive:
        values, inverse, counts = _runs(b, slices)
    else:
        order = _lexical_order(b, slices)
        values, runs, counts = _runs(b, b.take(slices, 0, order))
        inverse = b.put(b.full(runs.shape, 0, DType.int64), 0, order, runs)
    if axis is not None:
        return [b.move_axis(values, 0, axis), inverse, counts]
    extras = zip((b.reshape(inverse, x.shape), counts), wanted, strict=False)
    return [values, *(extra if is_wanted else b.full([0], 0, DType.int64) for extra, is_wanted in extras)]


rule("_unique", "_unique2")(lambda b, x, _, *wanted: _unique(b, x, None, wanted, consecutive=False))
rule("unique_dim")(lambda b, x, axis, _, *wanted: _unique(b, x, axis, wanted, consecutive=False))
rule("unique_dim_consecutive")(lambda b, x, axis, *wanted: _unique(b, x, axis, wanted, consecutive=True))
rule("unique_consecutive")(lambda b, x, *rest: _unique(b, x, rest[2], rest[:2], consecutive=True))


@rule("histc", costly=True)
def histc(b: Importer, x: Value, bins: int, least: float, most: float) -> Value:
    data = Term(b, flat(b, x))
    if least == most and 0 not in x.shape:
        lo, hi = (Term(b, b.reduce(op, data.value, [0])) for op in (ops.AMIN, ops.AMAX))
    else:
        lo, hi = (Term(b, b.scalar(limit, x.dtype)) for limit in (least, most))
    margin = lo.eq(hi).to(x.dtype)
    lo, hi = lo - margin, hi + margin
    is_inside = (data >= lo) & (data <= hi)
    place = is_inside.choose((data - lo) * bins / (hi - lo), 0).clamp(None, bins - 1)
    return tally(b, bins, place.value, is_inside.to(DType.int64).value)
