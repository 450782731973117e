"""`ptec.check` on models that branch and loop."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from tests.support import exported

X = torch.linspace(0.1, 0.9, 4)


def verdict_of(model, *example, dims=None, against=None):
    program = exported(model, example, dims)
    return ptec.check(ptec.compile(program), program if against is None else exported(against, example, dims))


def by_sign(x):
    if x.sum() > 0:
        return x * 2
    return x + 1


def by_scale(x):
    return x.tanh() if x.abs().max() > 50 else x + 1


def by_token(tokens):
    if (tokens == 50256).any():
        return tokens - 1
    return tokens * 2


def by_size(x):
    if x.shape[0] % 7 == 3:
        return x * 2
    return x + 1


def by_nan(x):
    if x.isnan().any():
        return x.nan_to_num(2.0)
    return x + 1


def by_cond(x):
    with torch.no_grad():
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x + 1, (x,))


def until_large(x):
    for _ in range(6):
        x = x * 1.1
        if x.max() > 4:
            break
    return x


@pytest.mark.parametrize(
    ("model", "example", "dims"),
    [
        *((model, X, None) for model in (by_sign, by_scale, by_nan, by_cond, until_large)),
        (by_token, torch.tensor([4, 9, 2]), None),
        (by_size, X, ({0: Dim("n", min=2, max=40)},)),
    ],
)
def test_it_finds_the_side_that_the_example_misses(model, example, dims):
    text = str(verdict_of(model, example, dims=dims))
    assert "ok      branch" in text
    assert "not taken" not in text


def test_a_fault_on_the_other_side_is_found_and_explained():
    def other(x):
        if x.sum() > 0:
            return x * 2
        return x + 2

    verdict = verdict_of(by_sign, X, against=other)
    assert not verdict
    assert "DIFFERS branch" in str(verdict)
    assert "made from another model" in str(verdict)


def never(x):
    if x.sigmoid().max() > 2:
        if x.min() > 0:
            return x - 1
        x = x * 3
    return x + 1


def test_sides_that_nothing_takes_are_named_once_and_a_pt2_keeps_them(tmp_path):
    torch.export.save(exported(never, (X,)), path := tmp_path / "never.pt2")
    verdict = ptec.check(ptec.compile(path), path)
    assert verdict
    *_, header, outer, inner, summary = str(verdict).splitlines()
    assert header.startswith("No call took")
    assert outer.startswith("  The test at test_reaching.py:")
    assert outer.endswith("(if x.sigmoid().max() > 2:) was never true.")
    assert inner.endswith("(if x.min() > 0:) was never reached.")
    assert summary.endswith("2 ways not taken")


def test_torch_cond_is_named_too():
    verdict = verdict_of(lambda x: torch.cond(x.abs().sum() >= 0, lambda x: x * 2, lambda x: x + 1, (x,)), X)
    assert "torch.cond" in str(verdict)
    assert "was never false" in str(verdict)


class WarmsUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        if self.calls > 9:
            return x * 2
        return x + 1


def test_state_is_carried_until_it_turns_a_test():
    model = ptec.Model((WarmsUp().eval(), (X,)))
    assert str(ptec.check(ptec.compile(model), model)).endswith("matches the model in 10 calls")


def test_inputs_on_which_a_loop_never_ends_are_left_out(monkeypatch):
    monkeypatch.setattr("ptec.checking.reaching._PATIENCE", 500)
    monkeypatch.setattr("ptec.checking.reaching._LEAST_PATIENCE", 100)

    def grows(x):
        while x[1:].sum() < 9:
            x = x * 2
        return x

    text = str(verdict_of(grows, X, dims=({0: Dim("n", max=8)},)))
    assert "ok      smallest" in text
    assert "float32[1]" not in text
    assert "ok      largest" in text


def test_the_node_at_fault_may_be_a_branch(monkeypatch):
    program = exported(by_sign, (X,))
    elementwise = ptec.ops.Builder.elementwise

    def faulty(b, op, *operands, **attrs):
        return elementwise(b, "sub" if getattr(op, "name", op) == "mul" else op, *operands, **attrs)

    monkeypatch.setattr("ptec.ops.Builder.elementwise", faulty)
    assert "departs from eager is the branch at test_reaching.py" in str(ptec.check(ptec.compile(program), program))
