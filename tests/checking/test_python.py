"""`ptec.check`. The tests of the command cover the comparison itself."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec.api.model import Trial
from tests import arm
from tests.api.test_running import Total

ROWS = ({0: Dim("rows", max=9)},)


def layer():
    return nn.Linear(32, 8).eval(), (torch.randn(2, 32),), ROWS


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return ptec.Model(layer(), {"version": 3})


def test_a_right_program_matches_and_says_how(model):
    verdict = ptec.check(ptec.compile(model), model)
    assert verdict
    assert verdict.matches is True
    assert "ok      largest   forward(float32[9, 32])" in str(verdict)
    assert str(verdict).endswith("the program matches the model in 4 calls")


def test_other_weights_differ_and_the_cause_is_told(model):
    verdict = ptec.check(ptec.compile(model), layer())
    assert not verdict
    assert verdict.matches is False
    assert "so the program was made from another model" in str(verdict)


def test_a_recipe_sets_the_tolerance(model):
    program = ptec.compile(model, quantize="8da4w")
    assert not ptec.check(program, model)
    assert ptec.check(program, model, tolerance=0.3)
    verdict = ptec.check(program, model, quantize="8da4w")
    assert verdict
    assert str(verdict).startswith("The tolerance is 0.3")


def test_a_bound_with_a_minimum_is_repeated(model):
    bounds = {"input": {0: (2, 5)}}
    assert "smallest  forward(float32[2, 32])" in str(
        ptec.check(ptec.compile(model, bounds=bounds), model, bounds=bounds)
    )


def test_checking_starts_from_the_first_state_and_leaves_that_of_run():
    source = Total(), torch.ones(1)
    program = ptec.compile(source)
    assert program.run(torch.ones(1))[0] == 11
    assert ptec.check(program, source)
    assert (program.run(torch.ones(1))[0], source[0].total) == (12, 10)


def test_trials_name_their_method():
    x = torch.tensor([-1.0, 2.0])
    model = ptec.Model({"clip": (nn.ReLU(), x), "keep": (nn.Identity(), x)})
    program = ptec.compile(model)
    model._trials = lambda _: [Trial("keep", [x], [x]), Trial("clip", [x], [x.relu()])]
    assert ptec.check(program, model)
    model._trials = lambda _: [Trial("keep", [x], [x])]
    with pytest.raises(ptec.PtecError, match="Nothing was compared for clip"):
        ptec.check(program, model)


@arm.needs_emulator
def test_on_an_arm_core(model):
    assert "matches the model on cortex-a53" in str(ptec.check(ptec.compile(model), model, cpu="cortex-a53"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tolerance": float("nan")}, "from 0 to 1"),
        ({"quantize": "int4"}, '"int8" or "8da4w"'),
        ({"bounds": [3]}, "must be a dictionary"),
        ({"model": nn.ReLU()}, "needs example inputs"),
        ({"model": {"forward": 3}}, "a int as 'forward'"),
        ({"program": "model.pte"}, "ptec.load"),
    ],
)
def test_bad_arguments_are_refused(model, changes, message):
    with pytest.raises(ptec.PtecError, match=message):
        ptec.check(**{"program": ptec.compile(model), "model": model} | changes)
