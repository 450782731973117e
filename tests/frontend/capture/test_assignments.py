"""Models that assign their attributes as they run, which PyTorch's export follows only in part."""

import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec.errors import PtecWarning
from tests.support import check, exported


class Holder(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        self.register_buffer("front", torch.randn(3))
        self.register_buffer("back", torch.randn(3))
        vars(self).update(attributes)

    def forward(self, x):
        return self.step(self, x)


def delay(self, x):
    old, self.front = self.front, x
    return old


def trade(self, x):
    self.front, self.back = self.back, self.front + x
    return self.front - 2 * self.back


def accumulate(self, x):
    self.front += x
    self.back = self.back.to(x.device)
    return self.front * self.back


def register_again(self, x):
    self.register_buffer("front", self.front + x, persistent=False)
    return self.front


def through_data(self, x):
    self.front.data.add_(x.data)
    self.back.data = self.back * self.front
    return self.back + 1


@pytest.mark.parametrize("step", [delay, trade, accumulate, register_again, through_data])
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_assigned_buffer_is_state(step, is_nested):
    model = nn.Sequential(Holder(step), Holder(step)) if is_nested else Holder(step)
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    check(model, *torch.randn(4, 3))
    assert all(now is old and now.equal(copy) for now, (old, copy) in zip(model.buffers(), before, strict=True))
    assert len(model.state_dict()) == len(before)
    assert not model._forward_hooks and not model._forward_pre_hooks


def test_tensors_in_a_list_keep_their_values_while_they_are_traced():
    model = Holder(lambda self, x: self.rows[0].mul_(0.5) + x, rows=[torch.ones(3)])
    check(model, *torch.randn(3, 3))
    assert model.rows[0].tolist() == [1, 1, 1]


def test_a_tensor_that_strict_export_lost_is_named():
    program = torch.export.export(Holder(lambda self, x: x + self.front.data.add_(1)), (torch.ones(3),), strict=True)
    with pytest.raises(ptec.PtecError, match="lost track of .*detach"):
        ptec.compile(program)


def test_strict_mode_is_not_taken_where_it_would_drop_an_assignment():
    model = Holder(lambda self, x: delay(self, x.sum(0) / len(x)))
    check(model, *(torch.randn(rows, 3) for rows in (4, 2, 7)), dims=[{0: Dim("rows", max=8)}])


def test_a_buffer_that_grows_is_refused():
    def grow(self, x):
        self.front = torch.cat([self.front, x])
        return self.front.sum()

    with pytest.raises(ptec.PtecError, match="replaces the buffer 0.front by a tensor of another shape"):
        exported(nn.Sequential(Holder(grow)), (torch.randn(3),))


@pytest.mark.parametrize("first", [None, 0, torch.zeros(3)])
def test_state_outside_a_buffer_is_kept(first):
    def remember(self, x):
        self.total = self.total + 1 if self.total is not None else x
        return x + self.total

    check(Holder(remember, total=first), *torch.randn(3, 3))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_pytorch_derives_at_each_call_are_no_state():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)), nn.GRU(3, 2))
    weight = model[0].weight
    model(torch.randn(4, 3))
    assert model[0].weight is not weight  # It is assigned at each call.
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        assert ptec.compile(exported(model, (torch.randn(4, 3),)))._executable.methods[0].arenas[1:] == []
