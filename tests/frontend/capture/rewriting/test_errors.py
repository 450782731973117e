"""Where Python goes on and a file cannot: errors of operators inside a `try`, and integers past 64 bits."""

import pytest
import torch

from ptec.errors import PtecWarning
from tests.frontend.capture.rewriting.support import agrees, rows
from tests.support import BACKENDS, Loaded, assert_same, compiled, exported


def look_up(x):
    return x[x[0].long()]


def an_index_in_a_helper(x):
    try:
        return look_up(x * 0)
    except IndexError:
        return x[:3]


def a_factorization(x):
    try:
        return torch.linalg.cholesky(x.T @ x + torch.eye(3))
    except torch.linalg.LinAlgError:
        return torch.eye(3)


def the_largest_of_none(x):
    try:
        return x[x > 0].max()
    except Exception:
        return x.sum()


def in_a_branch(x):
    if x.sum() > 0:
        try:
            return x[0, (x[0] > 0).sum().item() // 4]
        except (KeyError, IndexError):
            pass
    return x.sum()


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (an_index_in_a_helper, r"return x\[x\[0\]"),
        (a_factorization, "return torch.linalg.cholesky"),
        (the_largest_of_none, r"return x\[x > 0\]"),
        (in_a_branch, r"return x\[0, "),
    ],
)
def test_a_handler_that_the_file_cannot_reach_is_warned_of(model, text):
    with pytest.warns(PtecWarning, match=rf"test_errors.py:\d+ \({text}.*cannot catch it"):
        exported(model, rows(4))


def raises_again(x):
    try:
        return look_up(x * 0)
    except IndexError as error:
        raise ValueError("bad index") from error


def catches_something_else(x):
    try:
        return look_up(x * 0)
    except (ImportError, AttributeError):
        return x


def cannot_fail(x):
    try:
        return x.max() + x[0].relu()
    except RuntimeError:
        return x[0]


@pytest.mark.parametrize("model", [raises_again, catches_something_else, cannot_fail])
def test_a_handler_that_changes_no_result_is_not(model):
    agrees(model)


def doubles(count):
    n = 1
    for _ in range(count.item()):
        n *= -2
    return count * 0 + n % 1000


def shifts_out_every_bit(count):
    n = 1 << 5
    for _ in range(count.item() // 10):
        n *= 1024
    return count * 0 + n % 1000


def adds_the_last_two(count):
    a, b = 0, 1
    for _ in range(count.item()):
        a, b = b, a + b
    return count * 0 + a % 1000


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", [doubles, shifts_out_every_bit, adds_the_last_two])
def test_an_integer_that_would_wrap_round_fails_the_call(model, backend):
    method = Loaded(compiled(exported(model, [torch.tensor(3)]), backend=backend))
    for count in map(torch.tensor, (0, 5, 57)):
        assert_same(method(count), [model(count)])
    with pytest.raises(RuntimeError):
        method(torch.tensor(100))
