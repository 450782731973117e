"""Writes through views: in long chains, and where eager gives a view at some sizes and a copy at others."""

import warnings

import pytest
import torch
from torch.export import Dim

import ptec
from ptec.errors import PtecWarning
from tests.support import Loaded, assert_same, check, compiled, exported

DIMS = [{0: Dim("n", max=5), 1: Dim("m", max=5)}]
SHAPES = ((4, 3), (1, 3), (2, 2), (3, 1), (1, 1), (5, 5))


def matrices():
    return [torch.randn(shape) for shape in SHAPES]


MAYBE_VIEWS = {
    "column": lambda y: y[:, -1].contiguous(),
    "transposed": lambda y: y.t().contiguous(),
    "every other row": lambda y: y[::2].contiguous(),
    "reshape": lambda y: y.t().reshape(-1),
    "flatten": lambda y: y.t()[None].flatten(1),
    "ravel": lambda y: y[:, 0].ravel(),
    "expanded": lambda y: y[:1].expand(y.shape).contiguous(),
    "channels last": lambda y: y[None, :, :, None].contiguous(memory_format=torch.channels_last),
    "of a copy": lambda y: y.t().contiguous()[:, :1].contiguous(),
}


@pytest.mark.parametrize("name", MAYBE_VIEWS)
def test_a_call_that_copies_only_at_some_sizes(name):
    def model(x):
        y = x * 2
        z = MAYBE_VIEWS[name](y)
        z.div_(4)
        between = y.clone()
        y.add_(1)
        return between, y, z.clone()

    check(model, *matrices(), dims=DIMS)


STEPS = {
    "reshapes": lambda x, at: x.view(-1, 2 + 2 * (at % 2)),
    "transposes": lambda x, at: x.t(),
    "slices": lambda x, at: x[1:],
    "all kinds": lambda x, at: x[1:].t().unsqueeze(1).transpose(0, 2)[:, 0].unflatten(1, (2, 2)).flatten(1),
    "windows": lambda x, at: x.unfold(0, 1, 1)[1:, :, 0],
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_chained_writes_give_a_graph_of_linear_size(name, dtype):
    def chain(steps):
        def model(x):
            whole = x = x.to(dtype) * 1
            total = 0
            for at in range(steps):
                x = STEPS[name](x, at).add_(1)
                total = total + whole.real.sum()
            return whole.real * 1, total

        return model

    def nodes(steps):
        counts = {}
        x = torch.randn(64, 4)
        program = ptec.compile(
            exported(chain(steps), (x,)),
            backend="portable",
            _listeners=[lambda stage, function: counts.setdefault(stage, len(list(function.body.walk())))],
        )
        assert_same(Loaded(program)(x), chain(steps)(x))
        return counts["import"]

    assert nodes(30) < 4 * nodes(10)


def test_a_long_chain_of_calls_that_may_copy_is_warned_about():
    def model(x):
        for _ in range(20):
            x = x.t().contiguous().add_(1)
        return x

    with pytest.warns(PtecWarning, match=r"test_views.py:\d+.*a view at some sizes"):
        compiled(exported(model, matrices()[:1], DIMS), backend="portable")


SQUEEZES = [
    lambda x: x + x.squeeze().dim(),
    lambda x: x.squeeze(),
    lambda x: x.squeeze(0) * 2,
    lambda x: x.squeeze((0, 1)).sum(0),
    lambda x: x.squeeze(1) + x,
]


@pytest.mark.parametrize("squeeze", SQUEEZES)
def test_a_squeeze_of_an_axis_that_may_be_one_is_warned_about(squeeze):
    program = exported(squeeze, matrices()[:1], DIMS)
    with pytest.warns(PtecWarning, match=r"squeeze at test_views.py:\d+.*min=2"):
        compiled(program)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        compiled(program, bounds={"x_0": {0: (2, 5), 1: (2, 5)}})


def test_a_squeeze_that_changes_no_result_is_not_warned_about():
    def model(x):
        return x.squeeze().relu().view(x.shape), x.squeeze().sum(), x.squeeze(0) + x, x[..., None].squeeze(-1) * 2

    with pytest.warns(PtecWarning, match="squeeze"):
        compiled(exported(lambda x: x.squeeze().relu(), matrices()[:1], DIMS))
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        check(model, *matrices(), dims=DIMS)


def test_a_squeeze_that_the_model_undoes_is_not_warned_about():
    def model(x):
        y = x[..., None].squeeze()
        return (y[None] if y.dim() == 1 else y) * 2

    with pytest.warns(PtecWarning, match="squeeze"):
        compiled(exported(lambda x: x[..., None].squeeze() * 2, (torch.randn(4, 3),), [{0: Dim("n", max=5)}]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        check(model, torch.randn(4, 3), torch.randn(1, 3), dims=[{0: Dim("n", max=5)}])
