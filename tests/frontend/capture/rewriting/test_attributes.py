import itertools
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import ptec
from ptec.errors import PtecWarning
from tests.frontend.capture.rewriting.support import ROWS, agrees, rows
from tests.support import compiled, exported


class StartsAsNone(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.hidden = nn.LSTM(3, 2), None

    def forward(self, x):
        y, self.hidden = self.lstm(x, self.hidden)
        return y


class CacheWithAPosition(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = SimpleNamespace(keys=torch.zeros(40, 3), position=0)

    def forward(self, x):
        cache = self.cache
        end = cache.position + x.shape[0]
        cache.keys[cache.position : end] = x
        cache.position = end
        return x @ cache.keys[:end].T


class ResetByData(nn.Module):
    def __init__(self):
        super().__init__()
        self.level, self.steps, self.is_new = None, 0, True

    def forward(self, x):
        if x.min() < -3:
            self.level = None
        self.level = x.mean(0) if self.level is None else 0.9 * self.level + x.mean(0)
        self.steps += 1
        scale, self.is_new = (2 if self.is_new else 1), False
        return self.level * scale / self.steps


class LastRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.tail, self.previous = torch.zeros(0, 3), None

    def forward(self, x):
        change = x.sum(0) if self.previous is None else x.sum(0) - self.previous.sum(0)
        self.tail, self.previous = torch.cat([self.tail, x])[-5:], x
        return self.tail.mean(0) + change


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.sums = deque([torch.ones(3)] * 2, maxlen=2)

    def forward(self, x):
        self.sums.append(x.sum(0))
        return self.sums[0] - self.sums[1]


class MakesItsOwn(nn.Module):
    def forward(self, x):
        if not hasattr(self, "seen"):
            self.seen = x.new_zeros(3)
        change, self.seen = x - self.seen, x[0]
        return change


class Window(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = []

    def forward(self, x):
        self.means.append(x.mean(0))
        if len(self.means) > 2:
            self.means.pop(0)
        return torch.stack(self.means).sum(0)


class CountsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = torch.tensor(0)

    def forward(self, x):
        self.calls += 1
        return x if self.calls > 2 else -x


@pytest.mark.parametrize(
    "kind", [StartsAsNone, CacheWithAPosition, ResetByData, LastRows, History, MakesItsOwn, Window, CountsInPlace]
)
def test_plain_attributes_are_state(kind):
    model = kind().eval()
    before = repr(vars(model))
    agrees(model)
    assert repr(vars(model)) == before


def test_check_follows_the_state_and_leaves_the_model_alone():
    module = ResetByData().eval()
    model = ptec.Model((module, tuple(rows(4)), [{0: ROWS}]))
    assert ptec.check(ptec.compile(model), model).matches
    assert (module.level, module.steps) == (None, 0)


def test_state_that_grows_without_a_bound_is_warned_of():
    class Grows(LastRows):
        def forward(self, x):
            self.tail = torch.cat([self.tail, x])
            return self.tail.mean(0)

    with pytest.warns(PtecWarning) as caught:
        exported(Grows(), rows(4), [{0: ROWS}])
    assert "tail can grow from call to call" in "".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("held", [np.zeros(1), itertools.count()])
def test_state_that_no_file_can_keep_is_warned_of(held):
    class Model(nn.Module):
        def forward(self, x):
            return x + (float(self.held.__iadd__(1)[0]) if isinstance(held, np.ndarray) else next(self.held))

    model = Model()
    model.held = held
    with pytest.warns(PtecWarning, match="cannot be kept|advances"):
        exported(model, rows(4))


def test_an_attribute_that_no_result_depends_on_changes_no_byte():
    class Plain(nn.Module):
        def forward(self, x):
            return x * 2

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.last = 0, None

        def forward(self, x):
            self.calls += 1
            self.last = x * 2
            return self.last

    with pytest.warns(PtecWarning, match="assigns calls, last"):
        counting = compiled(exported(Counting(), rows(4)))
    assert counting._executable.methods[0].arenas == compiled(exported(Plain(), rows(4)))._executable.methods[0].arenas


def test_methods_do_not_share_plain_attributes_without_a_warning():
    module = StartsAsNone().eval()
    with pytest.warns(PtecWarning, match="for itself") as caught:
        ptec.compile({name: (module, tuple(rows(4))) for name in ("first", "second")})
    assert sum(warning.category is PtecWarning for warning in caught) == 1


class CountsByLen(nn.Module):
    """`len` of a dynamic size sends export to its strict mode."""

    def __init__(self):
        super().__init__()
        self.position = 0

    def forward(self, x):
        y = x + self.position
        self.position += len(x)
        return y


class RemembersByLen(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = None

    def forward(self, x):
        mean = x.sum(0) / len(x)
        change, self.last = mean if self.last is None else mean - self.last, mean
        return change


class ResetByAPrompt(CountsByLen):
    def forward(self, x):
        if len(x) > 1:
            self.position = 0
        return super().forward(x)


@pytest.mark.parametrize("kind", [CountsByLen, RemembersByLen, ResetByAPrompt])
def test_state_that_strict_mode_would_drop(kind):
    model = kind().eval()
    before = repr(vars(model))
    agrees(model, *rows(4, 1, 1, 7, 1))
    assert repr(vars(model)) == before
