"""Long chains compile, and sizes past any device do not."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec.errors import ShapeError
from ptec.ops import Weight
from tests.support import BACKENDS, check, exported


def test_a_long_computation_on_a_weight():
    weight = torch.randn(160, 160)

    def model(x):
        decayed = weight
        for _ in range(300):
            decayed = (decayed * 0.99).tanh()
        return x @ decayed

    check(model, torch.randn(2, 160))


@pytest.mark.parametrize("order", [list, reversed])
def test_the_steps_of_a_chain_are_repeated_a_fixed_number_of_times(order):
    def count_steps(length):
        steps = []

        def mean_plus_one(a, b):
            steps.append(None)
            return (a + b) / 2 + 1

        chain = [Weight.of(torch.zeros(20_000))]
        for _ in range(length):
            chain.append(Weight(chain[0].type, mean_plus_one, [chain[-1], chain[-1]]))
        assert all(weight.tensor()[0] == at for at, weight in order(list(enumerate(chain))))
        return len(steps)

    assert count_steps(1280) <= 10 * count_steps(128)


def test_a_long_computation_on_a_number():
    def model(x):
        number = x[0].item()
        for _ in range(200):
            number = number * 0.99 + 0.5
        return x * number

    check(model, torch.randn(2), torch.randn(2), backends=["portable"])


def stages_before_refusal(program, match, **options):
    stages = []
    with pytest.raises(ShapeError, match=match):
        ptec.compile(program, _listeners=[lambda stage, _: stages.append(stage)], **options)
    return stages


@pytest.mark.parametrize("backend", BACKENDS)
def test_absurd_bounds_are_refused_at_once(backend):
    model = nn.Sequential(nn.Linear(1, 4096), nn.ReLU(), nn.Linear(4096, 1))
    sizes = [{0: Dim("batch", max=1000), 1: Dim("length", max=100_000)}]
    program = exported(model, (torch.ones(2, 3, 1),), sizes)
    message = r"1.5 TiB.*limit is 1.0 TiB.*length \(now 100,000\), batch \(now 1,000\)"
    assert stages_before_refusal(program, message, backend=backend) == []
    ptec.compile(program, backend=backend, bounds={"input": {1: 1000}})


@pytest.mark.parametrize(("model", "bound"), [(torch.relu, 2**31), (lambda x: x.flatten().relu().sum(), 2**30)])
def test_a_size_past_32_bits_is_refused_at_once(model, bound):
    program = exported(model, (torch.ones(2, 2),), [{0: Dim("rows", max=bound)}])
    assert stages_before_refusal(program, rf"holds none over .* rows \(now {bound:,}\)") == []


@pytest.mark.parametrize("model", [nn.Linear(1, 1), torch.nonzero])
def test_a_size_that_follows_from_several_bounds_names_them(model):
    sizes = [{0: Dim("batch", max=100_000), 1: Dim("length", max=100_000)}]
    program = exported(model, (torch.ones(2, 3, 1),), sizes)
    stages_before_refusal(program, r"holds none over .* batch \(now 100,000\), length", backend="portable")


def test_tensors_that_are_too_large_only_together_are_refused():
    program = exported(lambda x: (x.sin(), x.cos(), x.exp()), (torch.ones(2, 128),), [{0: Dim("rows", max=2**30)}])
    stages_before_refusal(program, "The method forward needs .* TiB.*rows")
