"""The operators that hold a language model's state: their rules against what they mean in eager."""

import pytest
import torch
from torch.export import Dim

import ptec
from tests.support import Loaded, assert_same

HEADS, KEY, VALUE = 4, 8, 6
LENGTHS = (1, 2, 31, 32, 33, 70)


class Recurrence(torch.nn.Module):
    def __init__(self, is_delta):
        super().__init__()
        self.is_delta = is_delta

    def forward(self, state, queries, keys, values, decays, betas):
        betas = betas if self.is_delta else None
        return torch.ops.ptec.linear_attention(state, queries, keys, values, decays, None, betas)


def operands(length, channels=1):
    queries, keys = torch.nn.functional.normalize(torch.randn(2, length, 2, KEY), dim=-1)
    values, decays = torch.randn(length, HEADS, VALUE), -torch.rand(length, HEADS, channels, 1)
    return [torch.randn(HEADS, KEY, VALUE), queries.clone(), keys.clone(), values, decays, torch.rand(length, HEADS)]


def loaded(model, example):
    length = {0: Dim("length", min=1, max=max(LENGTHS))}
    return Loaded(ptec.compile(model, tuple(example), dynamic_shapes=(None, *[length] * 5)))


@pytest.mark.parametrize(("is_delta", "channels"), [(False, 1), (True, 1), (True, KEY)])
def test_recurrence_at_the_edges_of_its_blocks_and_on_hard_operands(is_delta, channels):
    torch.manual_seed(0)
    model = Recurrence(is_delta)
    method = loaded(model, operands(5, channels))
    repeated, forgetful = operands(70, channels), operands(70, channels)
    repeated[2][:], repeated[4][:], repeated[5][:] = repeated[2][0].clone(), 0, 1  # One key, overwritten each time.
    forgetful[4][::7] = -1e6  # A running sum would then have no digits left for the small decays.
    for inputs in [*(operands(length, channels) for length in LENGTHS), repeated, forgetful]:
        assert_same(method(*inputs), list(model(*inputs)))


class Resume(torch.nn.Module):
    def forward(self, state, position):
        return torch.ops.ptec.resume(state, position)


def test_position_0_forgets_even_a_nan():
    state = torch.tensor([1.0, torch.nan, torch.inf])
    method = Loaded(ptec.compile(Resume(), (state, torch.tensor([3]))))
    assert_same(method(state, torch.tensor([0])), [torch.zeros(3)])
    assert_same(method(state, torch.tensor([1])), [state])


class Attend(torch.nn.Module):
    def forward(self, queries, bias, keys, values, sinks):
        return torch.ops.ptec.attend(queries, list(keys), list(values), [], [], bias, sinks, 0.7, 3.0)


def test_attention_with_sinks_takes_many_queries_by_blocks():
    def inputs(count, filled):
        tensors = torch.randn(1, HEADS, count, KEY), torch.randn(count, filled)
        return *tensors, torch.randn(2, 40, KEY), torch.randn(2, 40, VALUE), torch.randn(HEADS)

    torch.manual_seed(0)
    count, filled = Dim("count", min=1, max=300), Dim("filled", min=1, max=40)
    sizes = {2: count}, {0: count, 1: filled}, None, None, None
    method = Loaded(ptec.compile(Attend(), inputs(5, 7), dynamic_shapes=sizes))
    for call in inputs(1, 1), inputs(128, 40), inputs(129, 3), inputs(300, 17):
        assert_same(method(*call), [Attend()(*call)])
