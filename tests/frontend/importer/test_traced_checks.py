"""Export records that sizes are at least 2. That must not reject a call, while the model's own checks must."""

import pytest
import torch
from torch.export import Dim

from tests.support import check

DIMS = ({0: Dim("rows", max=5)}, None)


def call(rows, count):
    return torch.randn(rows), torch.tensor(count)


@pytest.mark.parametrize("extra", [0, 3])
def test_a_count_may_be_as_small_as_the_size_that_bounds_it(extra):
    def model(x, count):
        used = count.item()
        torch._check(used >= x.shape[0] + extra)
        torch._check(used <= 10)
        return torch.ones(used).sum() + x

    method = check(model, call(3, 7), call(1, 1 + extra), dims=DIMS)
    with pytest.raises(RuntimeError):
        method(*call(3, 2 + extra))


def test_a_floor_of_the_model_is_kept():
    def model(x, count):
        used = count.item()
        torch._check(used >= 2)
        torch._check(used >= x.shape[0])
        torch._check(used <= 10)
        return torch.ones(used).sum() + x

    method = check(model, call(3, 7), call(1, 2), dims=DIMS)
    with pytest.raises(RuntimeError):
        method(*call(1, 1))


def test_a_size_that_export_takes_for_fixed_broadcasts_where_it_is_one():
    calls = [torch.randn(rows, 2) for rows in (4, 1, 5)]
    check(lambda x: x[0] / (x.diagonal() + 9), *calls, dims=[{0: Dim("rows", min=1, max=5)}])


def test_a_slice_of_nothing_has_no_negative_length():
    def model(x):
        rest = x[1:-1]
        made = torch.ones(rest.shape), torch.arange(rest.shape[0]), rest.expand(2, *rest.shape), rest.view(rest.numel())
        return rest.reshape(rest.shape[::-1]) * 2, *made, x.shape[0] - 2

    check(model, *(torch.randn(rows, 2) for rows in (5, 0, 1, 3)), dims=DIMS[:1])
