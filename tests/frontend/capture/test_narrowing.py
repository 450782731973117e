"""What the user is told of sizes that export limits."""

import re
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim

from ptec.errors import PtecWarning, ShapeError
from tests.support import check, exported

TABLE = torch.ones(16)


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (lambda x: x + TABLE, 16, r"is fixed at 16, by test_narrowing.py:\d+ .*x \+ TABLE"),
        (lambda x: x * 2, 1, "is fixed at 1, as any size under 2"),
        (lambda x: x.unfold(0, 5, 1) * 2, 9, r"must be at least \d, by test_narrowing.py"),
        (lambda x: x + TABLE.narrow(0, 0, x.shape[0]), 8, "must be at most 16, by test_narrowing.py"),
        (lambda x: x.view(-1, 4) * 2, 16, "such as 16 but not 17, by test_narrowing.py"),
    ],
)
def test_a_narrowed_auto_is_warned_of(model, example, message):
    with pytest.warns(PtecWarning, match=rf"(?s)x_0.shape\[0\] .*{message}"):
        exported(model, [torch.ones(example)], [{0: Dim.AUTO}])


def test_sizes_that_stay_as_they_were_given_are_not():
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        exported(torch.matmul, [torch.ones(3, 4), torch.ones(4, 2)], [(Dim.AUTO, Dim.AUTO), (Dim.AUTO, Dim.STATIC)])
        exported(lambda x: x + TABLE.narrow(0, 0, x.shape[0]), [torch.ones(8)], [{0: Dim.AUTO(max=16)}])


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(1, 4, 10, 5), nn.Conv1d(4, 4, 4, 4)

    def forward(self, audio):
        frames = self.second(self.first(audio)).transpose(1, 2)
        return frames.reshape(1, frames.shape[1], -1, 2).flatten(2)


@pytest.mark.parametrize("most", [400, 200_000])
def test_the_least_length_is_named_and_works(most):
    model, example = Listener().eval(), torch.randn(1, 1, 200)
    with pytest.raises(ShapeError, match=r"(?s)n >= .*test_narrowing.py:\d+.*frames.reshape") as refusal:
        exported(model, [example], [{2: Dim("n", max=most)}])
    least = int(re.search(rf'Dim\("n", min=(\d+), max={most}\)', str(refusal.value))[1])
    check(model, example, torch.randn(1, 1, least), dims=[{2: Dim("n", min=least, max=most)}], backends=["portable"])
    with pytest.raises(ShapeError):
        exported(model, [example], [{2: Dim("n", min=least - 1, max=most)}])
