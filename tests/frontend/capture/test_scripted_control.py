"""TorchScript's branches and loops on data and on dynamic sizes."""

import pytest
import torch
from torch import Tensor
from torch.export import Dim

from tests.support import Loaded, check, compiled, exported

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ROWS = [{0: Dim("rows", max=8)}]


def branches(x: Tensor) -> Tensor:
    if x.size(0) % 2 == 1:
        x = torch.cat([x, x[:1]])
    if bool(x.abs().max() > 4) and x.sum() > 0:
        x = x / 4
    return x + 1


def nested_returns(x: Tensor) -> Tensor:
    if x.sum() > 0:
        if x[0, 0] > 1:
            return x * 2
        x = x - 1
    return x.sin()


def over_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    state, outputs = torch.zeros(3), []
    for row in range(x.size(0)):
        state = torch.tanh(state + x[row])
        outputs.append(state)
    return torch.stack(outputs), state


def while_large(x: Tensor) -> Tensor:
    count = 0
    while x.abs().max() > 1:
        x = x / 2
        count += 1
    return x + count


def early_exits(x: Tensor) -> Tensor:
    total = torch.zeros(3)
    for row in range(x.size(0)):
        if x[row, 0] < -1:
            continue
        if x[row, 1] > 2:
            break
        if x[row, 2] > 2:
            return -total
        total = total + x[row]
    return total


def growing(x: Tensor) -> Tensor:
    found = x[0, :1]
    for turn in range(6):
        found = torch.cat([found, found[-1:] * 2 + turn])
        if found[-1] > 9:
            break
    return found


@pytest.mark.parametrize("function", [branches, nested_returns, over_rows, while_large, early_exits, growing])
def test_every_path_matches_eager(function):
    torch.manual_seed(0)
    calls = [torch.randn(rows, 3) * scale for rows in (4, 8, 1, 5) for scale in (0.2, 2, 5)]
    # Strict export would find a scripted function's Python, and a file has none.
    scripted = torch.jit.script(function)
    vars(scripted).pop("_torchdynamo_inline", None)
    check(lambda x: scripted(x), *calls, dims=ROWS, backends=["portable"])  # noqa: PLW0108


def positive_root(x: Tensor) -> Tensor:
    assert bool((x >= 0).all()), "a negative number has no root"
    return x.sqrt()


def test_an_assertion_is_a_guard():
    method = Loaded(compiled(exported(torch.jit.script(positive_root), [torch.ones(3)])))
    assert method(torch.full([3], 4.0))[0].tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError):
        method(-torch.ones(3))
