"""State that a model keeps where export does not look."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import check


class Cache:
    def __init__(self):
        self.total, self.position = torch.zeros(3), 0


class Cached(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.cache, self.name = Cache(), name

    def forward(self, x):
        step = x if self.name == "total" else 1
        setattr(self.cache, self.name, getattr(self.cache, self.name) + step)
        return x * self.cache.position + self.cache.total


@pytest.mark.parametrize("name", ["total", "position"])
def test_an_assignment_inside_an_object_is_state_and_is_undone(name):
    model = Cached(name).eval()
    before = dict(vars(model.cache))
    check(model, *torch.randn(3, 3))
    assert all(vars(model.cache)[key] is value for key, value in before.items())


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("previous", torch.zeros(3))

    def forward(self, x):
        result = x + self.previous if x.shape[0] == 1 else x * 1
        self.previous.copy_(x[-1])
        return result


class Clipping(nn.Module):
    def forward(self, x):
        return (x.clamp(max=6) if x.shape[0] > 1 else x) + 1


@pytest.mark.parametrize("model", [Streaming(), Clipping()])
def test_a_path_that_differs_only_on_state_or_on_large_values(model):
    calls = torch.ones(4, 3), torch.full((1, 3), 9.0), torch.full((2, 3), 9.0)
    check(model, *calls, dims=({0: Dim("n", min=1, max=8)},))
    assert not any(buffer.any() for buffer in model.buffers())
