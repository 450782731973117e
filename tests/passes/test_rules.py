"""Each set of rules on IR alone: a graph that it rewrites, and one just outside what it assumes."""

import math

import pytest
import torch

from ptec import ops, passes
from ptec.backends.tiling import rows
from ptec.dtypes import DType
from ptec.passes import Pass, arithmetic, attention, fusion, layout, summation, writes
from ptec.passes.exactness import settle_exactness
from ptec.passes.needs import Need, Needs
from ptec.target import Target
from ptec.target.profile import Profile
from tests.ir.support import after, built, lines, operations, tensor

MATRIX = tensor(3, 4)


def learned(b, *shape):
    return b.constant(torch.randn(shape))


def test_clamps_merge_even_where_they_do_not_overlap():
    function = built(lambda b, x: b.clamp(b.clamp(x, None, -1), 0, 6), MATRIX)
    assert lines(after(arithmetic.RULES, function)) == ["%1: float32[3, 4] = clamp(%x, lo=0, hi=0)", "yield(%1)"]


@pytest.mark.parametrize(("op", "zero", "left"), [("add", -0.0, []), ("add", 0.0, ["add"]), ("sub", 0.0, [])])
def test_only_a_zero_that_keeps_signs_is_neutral(op, zero, left):
    function = built(lambda b, x: b.elementwise(op, x, zero), MATRIX)
    assert operations(function) == [op]
    assert operations(after(arithmetic.RULES, function)) == left


@pytest.mark.parametrize(("then", "left"), [("sin", ["sin"]), ("reciprocal", ["add", "reciprocal"])])
def test_any_zero_goes_where_its_sign_cannot_show(then, left):
    function = built(lambda b, x: b.elementwise(then, b.add(x, 0.0)), MATRIX)
    assert operations(function) == ["add", then]
    assert operations(after(Pass("settle", settle_exactness), function)) == left


def test_a_transpose_moves_past_a_softmax_only_if_that_stays_on_the_last_axis():
    def turned(axis):
        return built(lambda b, x: b.transpose(b.softmax(b.transpose(x, 0, 1), axis), 0, 1), MATRIX)

    assert lines(after(layout.RULES, turned(0))) == ["%1: float32[3, 4] = softmax(%x, axis=1)", "yield(%1)"]
    assert operations(after(layout.RULES, turned(1))) == ["permute", "softmax", "permute"]


def test_slices_merge_with_their_steps():
    function = built(lambda b, x: b.slice(b.slice(x, 0, 1, 9, 2), 0, 2, 2, 3), tensor(20))
    assert lines(after(layout.RULES, function))[0] == "%1: float32[2] = slice(%x, axis=0, start=5, length=2, step=6)"


@pytest.mark.parametrize(
    ("weight", "scale", "left"),
    [
        (torch.linspace(0, 1, 8), 0.1, ["linear"]),
        (torch.linspace(0, 1, 8), math.inf, ["linear", "mul"]),
        (torch.ones(8), 0.25, ["linear"]),
        (torch.ones(8), 0.1, ["linear", "mul"]),
    ],
)
def test_a_layer_absorbs_a_scale_unless_that_changes_a_result(weight, scale, left):
    function = built(lambda b, x: b.mul(b.linear(x, b.constant(weight.view(2, 4))), scale), MATRIX)
    assert operations(function) == ["linear", "mul"]
    assert operations(after(fusion.RULES, function)) == left


@pytest.mark.parametrize("returns_scores", [False, True])
def test_attention_is_recognized_unless_its_scores_are_needed(returns_scores):
    def body(b, x, mask):
        scores = b.where(mask, b.mul(b.matmul(x, x, transpose_b=True), 0.5), -1e9)
        return [b.matmul(b.softmax(scores, -1), x), *([scores] if returns_scores else [])]

    function = after(attention.RULES, built(body, tensor(2, 3, 4), tensor(3, 3, dtype=DType.bool)))
    found = [node.attrs for node in function.body if node.op is ops.ATTENTION]
    assert found == ([] if returns_scores else [(0.5, ("keep", "bias"), None, False)])


@pytest.mark.parametrize(("count", "sums"), [(1 << 14, 1), (1 << 15, 2)])
def test_only_a_long_sum_goes_in_stages(count, sums):
    function = built(lambda b, x: b.reduce(ops.SUM, x, [0]), tensor(count))
    assert operations(after(summation.RULES, function)).count("sum") == sums


@pytest.mark.parametrize(("second", "left"), [(1, 1), (2, 2)])
def test_a_write_is_dropped_only_if_the_next_covers_it(second, left):
    function = built(lambda b, x, y: b.write_slice(b.write_slice(x, y, 0, 1), y, 0, second), MATRIX, tensor(1, 4))
    assert operations(after(writes.RULES, function)) == ["write_slice"] * left


@pytest.mark.parametrize(("between", "is_tiled"), [("tanh", True), ("softmax", False)])
def test_a_wide_layer_goes_by_rows_if_rows_are_independent(between, is_tiled):
    def body(b, x):
        hidden = b.linear(x, learned(b, 16, 4))
        for _ in range(1200):  # Longer than Python's stack.
            hidden = b.elementwise("sin", hidden)
        hidden = b.softmax(hidden, 0) if between == "softmax" else b.elementwise(between, hidden)
        return b.linear(hidden, learned(b, 4, 16))

    small = Target(profile=Profile(wide_layer_bytes=64, block_bytes=64, row_step=2))
    assert ("loop" in operations(after(rows.RULES, built(body, tensor(8, 4)), small))) == is_tiled


@pytest.mark.parametrize(
    ("is_chained", "order"), [(False, ["sin", "cos", "put", "put", "neg"]), (True, ["sin", "put", "neg", "cos", "put"])]
)
def test_the_schedule_joins_writes_to_the_same_rows_unless_one_needs_the_other(is_chained, order):
    def body(b, first, second, rows, x):
        read = b.elementwise("neg", b.put(first, 0, rows, b.elementwise("sin", x)))
        return [read, b.put(second, 0, rows, b.elementwise("cos", read if is_chained else x))]

    function = built(body, tensor(2, 4), tensor(2, 4), tensor(2, dtype=DType.int64), tensor(2, 4))
    assert operations(after(passes.SCHEDULE, function)) == order


def test_the_schedule_makes_each_value_just_before_its_use():
    def body(b, x):
        first, second = b.elementwise("sin", x), b.elementwise("cos", x)
        return [b.elementwise("neg", first), b.elementwise("abs", second)]

    assert operations(after(passes.SCHEDULE, built(body, MATRIX))) == ["sin", "neg", "cos", "abs"]


@pytest.mark.parametrize(
    ("then", "need"),
    [
        (lambda b, x: b.elementwise("sin", x), Need.SEEN),
        (lambda b, x: b.cast(x, DType.int64), Need.SEEN | Need.EXACT),
        (lambda b, x: b.elementwise("log", x), Need.SEEN | Need.EXACT),
        (lambda b, x: b.elementwise("log", b.add(x, 2)), Need.SEEN),
        (lambda b, x: b.elementwise("floor", b.linear(x, learned(b, 2, 4))), Need.NONE),
        (lambda b, x: b.elementwise("isnan", b.linear(x, learned(b, 2, 4))), Need.TESTED),
    ],
)
def test_what_a_value_must_keep(then, need):
    function = built(lambda b, x: then(b, b.elementwise("tanh", x)), MATRIX)
    assert Needs(function)[next(iter(function.body)).output] == need
