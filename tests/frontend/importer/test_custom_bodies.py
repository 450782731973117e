"""A `torch.library.custom_op` that has no out variant is compiled from its body."""

import itertools
import random

import pytest
import torch
from torch import Tensor
from torch.export import Dim

import ptec
from tests.support import check, compiled, exported

ROWS = [{0: Dim("n", max=8)}]
CALLS = torch.randn(3, 2), torch.randn(8, 2), torch.randn(1, 2), torch.randn(0, 2)
GAINS = torch.tensor([2.0, 3.0])
_NUMBERS = itertools.count()


def custom(body, fake=torch.empty_like, schema="(Tensor x) -> Tensor", mutates=(), **options):
    op = torch.library.custom_op(
        f"ptec_bodies::op{next(_NUMBERS)}", body, mutates_args=mutates, schema=schema, **options
    )
    op.register_fake(fake)
    return lambda *args, **kwargs: op(*args, **kwargs)  # noqa: PLW0108  # `check` copies its model.


def test_a_body_with_every_kind_of_argument():
    inner = custom(lambda x: x.clone().mul_(GAINS) + torch.tensor([1.0, 2.0]), device_types="cpu")

    def body(xs, absent, rows, gain=2.0, *, mode="sum"):
        assert xs[0].shape == xs[1].shape and absent is None
        joined = inner(torch.cat(xs)) * gain
        return joined.cumsum(0) if mode == "sum" else joined, xs[0].new_ones(rows + 1, dtype=torch.long)

    op = custom(
        body,
        lambda xs, absent, rows, *_, **__: (torch.cat(xs), xs[0].new_empty(rows + 1, dtype=torch.long)),
        '(Tensor[] xs, Tensor? absent, SymInt rows, float gain=2.0, *, str mode="sum") -> (Tensor, Tensor)',
    )
    check(lambda x: (op([x, -x], None, x.shape[0]), op([x, x], None, 2, 0.5, mode="plain")), *CALLS, dims=ROWS)


def test_each_call_has_its_own_size_from_data():
    op = custom(lambda x: x[x > 0] * 2, lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    check(lambda x: (op(x) + 1, op(-x)), *CALLS, dims=ROWS)


def test_a_body_changes_the_arguments_that_it_declares():
    def body(x, total):
        total.add_(x)
        return total * 2

    def zero(x):
        x.zero_()

    op = custom(body, lambda x, total: torch.empty_like(x), "(Tensor x, Tensor(a!) total) -> Tensor", ["total"])
    clear = custom(zero, lambda x: None, "(Tensor(a!) x) -> ()", ["x"])

    def model(x):
        y = x + 1
        doubled = op(x[:, 0], y[:, 1])
        clear(x[:, 1])
        return doubled, y

    check(model, *CALLS[:3], dims=ROWS)


def test_a_check_in_a_body_is_kept():
    def body(x):
        torch._check_tensor_all(x > 0)
        return x.log()

    method = check(custom(body), torch.ones(3), backends=["portable"])
    with pytest.raises(RuntimeError):
        method(-torch.ones(3))


def test_an_out_variant_comes_before_the_body():
    @torch.library.custom_op("ptec_bodies::native", mutates_args=())
    def native(x: Tensor) -> Tensor:
        return x.sin()

    native.register_fake(torch.empty_like)
    source = exported(native, CALLS[:1])
    assert compiled(source, backend="portable").operators == ["aten::sin.out"]
    with torch.library._scoped_library("ptec_bodies", "FRAGMENT") as library:
        library.define("native.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
        assert ptec.compile(source, backend="portable").operators == ["ptec_bodies::native.out"]


def single_is_special(x):
    return x * 2 if x.shape[0] == 1 else x * 3


REFUSED = {
    "numpy": (lambda x: torch.from_numpy(x.numpy() + 1), "cannot trace it"),
    "address": (lambda x: x + x.data_ptr() % 2, "cannot trace it"),
    "test of data": (lambda x: x + 1 if x.sum() > 0 else x - 1, "cannot trace it"),
    "fixed size": (lambda x: x / len(x), "only where"),
    "test of a size": (lambda x: x + 1 if x.shape[0] > 5 else x - 1, "only where"),
    "small size": (single_is_special, "size of 0 or 1"),
    "squeeze": (lambda x: x + x.squeeze().sum(0), "squeezes"),
    "python's state": (lambda x: x * random.random(), "each time"),
    "state in a constant": (lambda x: x * torch.tensor([random.random(), 1]), "each time"),
    "undeclared write": (lambda x: x + x[:, :1].add_(1), "mutates_args"),
    "global write": (lambda x: x + GAINS.mul_(1), "mutates_args"),
    "layout": (lambda x: x + x.as_strided((2,), (1,)), "as_strided"),
    "wrong fake type": (lambda x: x.long(), "fake implementation"),
    "wrong fake size": (lambda x: x.repeat(1, 2), "fake implementation"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_body_that_no_graph_stands_for_is_refused(name):
    body, cause = REFUSED[name]
    with pytest.raises(ptec.PtecError, match=f"(?s)its body is refused.*{cause}"):
        compiled(exported(custom(body), CALLS[:1], ROWS))


def test_a_test_that_the_bounds_decide_is_no_obstacle():
    check(custom(single_is_special), *CALLS[:2], dims=[{0: Dim("n", min=2, max=8)}], backends=["portable"])
