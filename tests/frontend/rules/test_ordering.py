"""Sorting, order statistics, searching and scans, with ties, NaN and changing sizes."""

import math

import pytest
import torch
from torch.export import Dim

import ptec
from tests.support import check, compiled, exported, instructions

COLUMNS = [{1: Dim("n", min=1, max=70)}]


def tied(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def distinct(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def holed(x):
    return x.masked_fill(x == 2, math.nan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_sorting_is_stable(dtype):
    def model(x):
        return x.sort(stable=True), x.argsort(dim=1, descending=True, stable=True), x.sort(0)

    check(model, *(tied(3, n, dtype=dtype) for n in (9, 70, 1)), dims=COLUMNS)


def test_nan_sorts_last_and_in_order():
    check(lambda x: (x.sort(stable=True), x.sort(descending=True, stable=True)), holed(tied(2, 60)))


def test_a_vocabulary_is_sorted_by_a_few_calls():
    method = check(lambda x: x.sort(descending=True, stable=True), tied(1, 50_000), backends=["portable"])
    assert len(instructions(method.program)) < 25


def test_medians_and_quantiles():
    def model(x):
        shares = torch.tensor([0.0, 0.3, 1.0])
        ways = [x.nanquantile(0.4, 1, True, interpolation=way) for way in ("lower", "higher", "nearest", "midpoint")]
        return x.median(), x.median(1), x.nanmedian(1, keepdim=True), x.quantile(shares, 1), x.nanquantile(shares), ways

    check(model, tied(3, 8), holed(tied(3, 70)), tied(3, 1), dims=COLUMNS)
    # Which index eager gives for a row of nothing but NaN is not defined.
    check(lambda x: (x.nanmedian(1).values, x.nanquantile(0.5, 1)), torch.full((3, 4), math.nan))


def test_kthvalue_and_mode():
    dims = [{1: Dim("n", min=3, max=16)}] * 2
    calls = [(distinct(4, n), tied(4, n)) for n in (8, 16, 3)]
    check(lambda x, y: (x.kthvalue(3), x.kthvalue(2, 0, True), y.mode()), *calls, dims=dims)


def test_unique():
    def model(x):
        options = {"return_inverse": True, "return_counts": True}
        return x.unique(), x.unique(**options), x.unique(dim=1, **options), x.unique_consecutive(**options)

    check(model, *(tied(2, n, dtype=torch.int64) for n in (9, 70, 1)), dims=COLUMNS)


def test_searching():
    def model(rows, x):
        found = torch.searchsorted(rows, x), torch.searchsorted(rows, x, side="right", out_int32=True)
        return found, torch.bucketize(x, rows[0]), torch.isin(x, rows), torch.isin(x, rows[:, 0], invert=True)

    check(model, *((tied(2, n).sort()[0], holed(tied(2, 20))) for n in (9, 64, 70, 1)), dims=[*COLUMNS, None])


def test_histograms():
    def model(x):
        counts = torch.bincount(x[0].long().clamp(0, 5), minlength=2)
        return counts, torch.histc(x, 4, -2, 2), torch.histc(x, 3)

    check(model, tied(2, 9), tied(2, 70), torch.zeros(2, 1), dims=COLUMNS)


def test_scans():
    def model(x):
        return x.cumsum(1), (x / 2).cumprod(1), x.long().cumprod(0), x.cummax(1), x.cummin(1), (x * 50).logcumsumexp(1)

    check(model, *(tied(3, n) for n in (9, 64, 70, 1)), dims=COLUMNS)


def test_scans_of_extreme_values():
    x = torch.tensor([[-math.inf, -math.inf, 1.0, math.inf, 2.0], [1e-30, 1e30, 1e30, 0.0, 1e30]])
    check(lambda x: (x[0].logcumsumexp(0), x[1].cumprod(0), x.cummax(1)), x)
    check(lambda x: (x.cummax(1), x.cummin(1)), holed(tied(3, 12)), backends=["portable"])


def test_a_long_running_sum_loses_no_small_terms():
    check(lambda x: x.cumsum(0), torch.cat([torch.ones(1), torch.full((50_000,), 2e-8)]), tolerance=1e-6)


def test_repeats_are_bounded_by_a_check_or_by_a_clamp():
    def model(x, counts):
        checked = x.repeat_interleave(counts, dim=1)
        torch._check(checked.shape[1] <= 12)
        return checked, x.repeat_interleave(counts.clamp(0, 2), dim=1), x.repeat_interleave(2)

    calls = [(distinct(2, 3), torch.tensor(counts)) for counts in ([1, 2, 3], [4, 4, 4], [0, 0, 0])]
    method = check(model, *calls)
    with pytest.raises(RuntimeError):
        method(distinct(2, 3), torch.tensor([5, 4, 4]))


def test_unbounded_repeats_are_refused():
    program = exported(lambda x, counts: x.repeat_interleave(counts), (distinct(2), torch.tensor([1, 2])))
    with pytest.raises(ptec.PtecError, match=r"repeat_interleave.*no bound.*torch._check"):
        compiled(program)


def test_what_a_mask_leaves_may_be_nothing():
    def model(boxes, scores):
        kept = scores > 0
        boxes, scores = boxes[kept], scores[kept]
        order = scores.argsort(descending=True)
        return boxes[order], scores[order], boxes.T[:, order], scores.cumsum(0), boxes.flip(0)

    check(model, *((distinct(6, 4), scores) for scores in (distinct(6), -torch.ones(6), torch.ones(6))))
