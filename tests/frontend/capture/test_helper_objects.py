"""State that a model keeps where export does not look."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec.errors import PtecWarning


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
def test_an_assignment_inside_an_object_is_reported_and_undone(name):
    model = Cached(name).eval()
    before = dict(vars(model.cache))
    with pytest.warns(PtecWarning, match="assigns cache"):
        ptec.compile(model, (torch.ones(3),))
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
    with pytest.warns(PtecWarning, match="goes the other way for a size of 1"):
        ptec.export(model.eval(), (torch.ones(4, 3),), dynamic_shapes=({0: Dim("n", min=1, max=8)},))
    assert not any(buffer.any() for buffer in model.buffers())
