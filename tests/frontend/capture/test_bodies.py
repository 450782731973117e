"""What a branch or a loop's body needs of the sizes is checked only on the calls that run it."""

import io
import math

import pytest
import torch
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

from ptec.errors import PtecWarning
from tests.support import Loaded, Wrapped, assert_same, check, compiled, exported

n, m = Dim("n", min=1, max=8), Dim("m", min=1, max=8)


def cond(predicate, then, otherwise, operands=()):
    """In eager, `torch.cond` may trace the branch that it does not take, and fail there."""
    if torch.compiler.is_compiling():
        return torch.cond(predicate, then, otherwise, operands)
    return then(*operands) if predicate else otherwise(*operands)


def best_three(y):
    return y.topk(3)[0].sum()


def by_count(y):
    return cond(y.size(0) > 2, best_three, lambda y: y.sum(), (y,))


def positives(count):
    return torch.rand(6) * torch.where(torch.arange(6) < count, 1, -1)


BRANCHES = {
    "operand": by_count,
    "closure": lambda y: cond(y.size(0) <= 2, lambda: y.sum() * 2, lambda: best_three(y)),
    "index": lambda y: cond(y.size(0) > 3, lambda y: y[3] * 2, lambda y: y.sum(), (y,)),
    "fixed": lambda y: cond(y.size(0) == 4, lambda y: y.view(2, 2).prod(0).sum(), lambda y: y.sum(), (y,)),
    "nested": lambda y: cond(y.sum() > 0, by_count, lambda y: y.sum() - 1, (y,)),
    "strict": lambda y: by_count(y) * math.sqrt(y.size(0) + 1.0),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_an_input_s_size(name):
    check(BRANCHES[name], *map(torch.rand, (4, 2, 1, 8, 3)), dims=[{0: n}], backends=["portable"])


@pytest.mark.parametrize("name", ["operand", "closure", "index", "fixed", "nested"])
def test_a_branch_on_a_size_from_data(name):
    check(lambda x: BRANCHES[name](x[x > 0]), *map(positives, (4, 2, 0, 6, 1, 3)))


def test_a_branch_on_two_sizes():
    def model(x, y):
        return cond(x.size(0) == y.size(0), lambda: (x * y).sum() * 2, lambda: x.sum() + y.sum())

    check(model, *((torch.rand(a), torch.rand(b)) for a, b in ((4, 4), (2, 5), (1, 1))), dims=[{0: n}, {0: m}])


def checked_window(x, count):
    size = count.item()

    def window():
        torch._check(size >= 1)
        torch._check(size <= 4)
        return torch.arange(size).sum() + x

    return cond(x.sum() > 0, window, lambda: x * 2)


def python_test(x, _):
    return cond(x.sum() > 0, lambda: x + 1 if x.size(0) < 5 else x - 1, lambda: x * 2)


@pytest.mark.parametrize("model", [checked_window, python_test])
def test_a_branch_still_checks_what_it_needs_after_saving(model):
    torch.export.save(exported(model, (torch.ones(3), torch.tensor(2)), [{0: n}, None]), file := io.BytesIO())
    file.seek(0)
    method = Loaded(compiled(torch.export.load(file)))
    for call in (torch.ones(4), torch.tensor(4)), (-torch.ones(6), torch.tensor(9)):
        assert_same(method(*call), [model(*call)])
    with pytest.raises(RuntimeError):
        method(torch.ones(6), torch.tensor(9))


LOOPS = {
    "while": lambda y, xs: torch.while_loop(
        lambda i, _: i < xs.size(0), lambda i, total: (i + 1, total + best_three(y)), (torch.tensor(0), torch.zeros(()))
    )[1],
    "scan": lambda y, xs: scan(lambda total, x: (total + best_three(y), x * 2), torch.zeros(()), xs)[0],
    "map": lambda y, xs: map_rows(lambda x, y: x + best_three(y), xs, y).sum(),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("from_data", [False, True])
def test_a_loop_that_runs_no_times_needs_nothing(name, from_data):
    def model(y, xs):
        return LOOPS[name](y[y > 0] if from_data else y, xs)

    call = torch.rand(5), torch.rand(3)
    method = Loaded(compiled(exported(model, call, [{0: n}, {0: Dim("steps", max=4)}])))
    assert_same(method(*call), [model(*call)])
    assert_same(method(torch.rand(2), torch.rand(0)), [torch.zeros(())])
    with pytest.raises(RuntimeError):
        method(torch.rand(2), torch.rand(1))


def test_an_automatic_size_that_a_branch_fixes_needs_no_bound():
    weight = torch.randn(3, 2)

    def model(x):
        return cond(x.sum() > 0, lambda: x @ weight, lambda: -x @ weight)

    dims = [{0: Dim.AUTO, 1: Dim.AUTO}]
    check(model, torch.rand(4, 3), -torch.rand(6, 3), dims=dims, bounds={"x_0": {0: 8}})


def test_a_branch_that_plain_export_has_ruled_out_is_warned_about():
    program = torch.export.export(Wrapped(lambda x: by_count(x[x > 0])), (positives(4),), strict=True)
    with pytest.warns(PtecWarning, match="only one branch.*ptec.export"):
        compiled(program)
