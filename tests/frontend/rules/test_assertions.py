"""PyTorch's checks of tensors, as guards."""

import pytest
import torch
from torch.export import Dim

from tests.support import BACKENDS, check

ROWS = [{0: Dim("n", max=8)}]


def test_all_and_any_are_values():
    calls = torch.tensor([1.0, -1, 2]), torch.ones(8), -torch.ones(1), torch.ones(0)
    check(lambda x: ((x > 0)._is_all_true(), (x > 0)._is_any_true(), (x.sum() > 0)._is_all_true()), *calls, dims=ROWS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_check_fails_only_the_calls_that_break_it(backend):
    def model(x):
        torch._check_tensor_all(x > 0)
        torch._check_tensor_all_with(ValueError, x.sum() < 100, lambda: "too much")
        torch._check((x > 1)._is_any_true().item())
        torch._assert_async((x != 7).all(), "no sevens")
        return x * 2

    method = check(model, torch.tensor([1.0, 2, 3]), torch.tensor([5.0]), dims=ROWS, backends=[backend])
    for bad in ([2.0, -1], [60.0, 60], [1.0, 1], [2.0, 7]):
        with pytest.raises(RuntimeError):
            method(torch.tensor(bad))
    assert method(torch.tensor([4.0]))[0].tolist() == [8]
