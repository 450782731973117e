"""Python tests that export decides as if no size could be 0 or 1."""

import io
import math
import random
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec.errors import PtecWarning
from tests.support import Loaded, Wrapped, assert_same, check, compiled, exported

DIMS = [{0: Dim("n", max=16), 1: Dim("m", max=8)}]


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        yield


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def checked(x):
    torch._check(x.shape[0] >= 2)
    return x * 2


def in_a_branch(x):
    return torch.cond(x.sum() > -99, lambda x: x * 2 if x.shape[0] == 1 else x + 1, lambda x: x - 1, (x,))


def changes_its_input(x):
    if x.shape[0] == 1:
        x.add_(1)
    return x.new_ones(())


DIFFERENT = {
    "empty": (lambda x: x.new_zeros(()) if x.numel() == 0 else x.mean(), 0),
    "graph fails": (lambda x: x.max() if x.numel() else x.sum(), 0),
    "in the shape": (lambda x: x.sum() if 0 in x.shape else x.mean(), 0),
    "len": (lambda x: x - x.mean(0) if len(x) > 1 else x + 0, 1),
    "len, empty": (lambda x: x.mean(0) if len(x) else x.sum(0), 0),
    "strict": (lambda x: (x - x.mean(0) if x.shape[0] > 1 else x) / math.sqrt(x.shape[0]), 1),
    "product": (lambda x: x + 0 if x.numel() == 1 else x - x.mean(), 1),
    "both": (lambda x: x + 0 if x.shape[0] == 1 and x.shape[1] == 1 else x - x.mean(), 1),
    "whole shape": (lambda x: x + 0 if x.shape == (1, 1) else x - x.mean(), 1),
    "or": (lambda x: x / (x.shape[0] - 1 or 1), 1),
    "or, strict": (lambda x: x / (len(x) - 1 or 1), 1),
    "same operators": (lambda x: x * (3 if x.shape[1] < 2 else 2), 1),
    "derived": (lambda x: x * 2 if x.shape[0] // 4 == 1 else x + 1, 7),
    "branch": (in_a_branch, 1),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_another_result_at_a_small_size_is_mended_or_warned_about(name):
    model, size = DIFFERENT[name]
    if name == "branch":  # The bodies of torch.cond are not rewritten.
        with pytest.warns(PtecWarning, match=rf"test_small_sizes.py:\d+ goes .* size of {size} .*path, and gives"):
            exported(model, (torch.ones(12, 3),), DIMS)
        return
    with no_warning():
        check(model, torch.randn(12, 3), torch.randn(size, 3), torch.randn(size, 1), dims=DIMS, backends=["portable"])


def test_a_function_that_tests_a_small_size_gets_a_branch_or_a_guard():
    with no_warning():
        check(changes_its_input, torch.ones(4, 3), torch.ones(1, 3), dims=DIMS)
        method = check(checked, torch.ones(4, 3), torch.ones(2, 3), dims=DIMS)
    with pytest.raises(RuntimeError):
        method(torch.ones(1, 3))


def a_window(q, k):
    return q + (k[-16:] if q.shape[0] == 1 else k).sum()


def a_mask_for_batches(q, k):
    return (k.masked_fill(k == 40, 0) if len(q) > 1 else k).sum()


def a_slice_through_a_branch(q, k):
    last = q[-2:]
    if len(q) > 1:
        last = last * k.sum()
    return last


@pytest.mark.parametrize("model", [a_window, a_mask_for_batches, a_slice_through_a_branch])
def test_a_test_is_followed_though_no_trial_shows_a_difference(model):
    dims = [{0: Dim("n", max=64)}, {0: Dim("m", max=64)}]
    calls = [(torch.ones(n), torch.arange(float(m))) for n, m in ((3, 8), (1, 50), (2, 50))]
    with no_warning():
        check(model, *calls, dims=dims)


def test_a_question_about_strides_is_a_test_of_sizes():
    with pytest.warns(PtecWarning, match="size of 1"):
        exported(lambda x: x + 1 if x.t().is_contiguous() else x * 3, (torch.ones(4, 3),), DIMS)
    with no_warning():
        exported(lambda x: x.t() if x.t().is_contiguous() else x.t().contiguous(), (torch.ones(4, 3),), DIMS)


def test_a_derived_size_that_python_reads_stays_dynamic():
    def model(x):
        return x + int(x.shape[0])

    check(model, torch.ones(8), torch.ones(12), dims=[{0: 2 * Dim("n", min=2, max=9)}])


SAME = {
    "shortcut": lambda x: (x @ x.T).tril() if x.shape[0] > 1 else x @ x.T,
    "random": lambda x: torch.rand_like(x) + (x.flip(0) if x.shape[0] > 1 else x),
    "cond": lambda x: torch.cond(x.shape[0] > 1, lambda x: x + 1, lambda x: x * 2, (x,)),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_result_by_another_path_is_not_warned_about(name):
    with no_warning():
        exported(SAME[name], (torch.randn(4, 3),), DIMS)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x / max(x.shape[0] - 1, 1),
        lambda x: x * min(x.shape[0], 2),
        lambda x: x.sum(0) / max(x.shape[0], 1),
        SAME["cond"],
        lambda x: torch.cond(x.numel() == 0, lambda x: x.sum(), lambda x: x.mean(), (x,)),
    ],
)
def test_arithmetic_on_small_sizes_is_right_or_warned_about(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        method = Loaded(compiled(exported(model, (torch.randn(4, 3),), DIMS)))
    if not any(warning.category is PtecWarning for warning in caught):
        for x in torch.randn(1, 3), torch.randn(0, 3):
            assert_same(method(x), [model(x)])


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (lambda x: x.sum() + x[:1].shape[0], 0),
        (lambda x: x.sum() + len(x[-2:]), 1),
        (lambda x: x.sum() + x[2:].shape[0], 1),
        (lambda x: x.sum() + x[1:-1].numel(), 1),
        (lambda x: x.sum() + x.flatten()[:4].numel(), 1),
        (lambda x: x[:1].narrow(0, 0, x[:1].shape[0]), 0),
    ],
)
def test_the_length_of_a_slice_that_is_cut_short_is_warned_about(model, size):
    with pytest.warns(
        PtecWarning, match=rf"slice at test_small_sizes.py:\d+ is cut short where x_0.shape\[.\] is {size}"
    ):
        exported(model, (torch.ones(6, 3),), DIMS)
    dims = [{0: Dim("n", min=size + 1, max=16)}]
    with no_warning():
        check(model, torch.ones(6, 4), torch.ones(size + 1, 4), dims=dims, backends=["portable"])


@pytest.mark.parametrize("model", [lambda x: x[:1] * 2, lambda x: x[2:] + torch.ones(x[2:].shape[0], 1)])
def test_a_slice_whose_length_does_no_harm_is_not_warned_about(model):
    with no_warning():
        check(model, torch.randn(6, 3), torch.randn(1, 3), torch.randn(0, 3), dims=DIMS)


def test_bounds_that_lower_the_minimum_bring_the_warning():
    with no_warning():
        program = reloaded(exported(DIFFERENT["or"][0], (torch.ones(4, 3),), [{0: Dim.AUTO}]))
        compiled(program, bounds={"x_0": {0: 8}})
    with pytest.warns(PtecWarning, match="size of 1"):
        compiled(program, bounds={"x_0": {0: (1, 8)}})


def test_trials_leave_the_model_and_the_generators_alone():
    outside = torch.zeros(2)

    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.norm = nn.Parameter(torch.ones(3)), nn.BatchNorm1d(3)
            self.register_buffer("total", torch.zeros(3))
            self.calls, self.seen = 0, []

        def forward(self, x):
            if x.shape[0] == 1:
                self.calls += 1
                self.seen.append(random.random())
                self.weight.mul_(2)
                self.weight.data = torch.rand(3)
                outside[1:].add_(1)
                self.total = self.total + self.norm.train()(torch.rand(4, 3)).sum(0) + 1
            self.total.add_(1)
            return x * self.weight

    def state():
        tensors = [*model.state_dict().values(), outside, torch.get_rng_state()]
        plain = model.calls, list(model.seen), model.norm.training, model.weight._version, random.getstate()
        return [x.tolist() for x in tensors], id(model.total), plain

    model = Restless().eval()
    before = state()
    with pytest.warns(PtecWarning, match="and gives another result"):
        exported(model, (torch.ones(4, 3),), [{0: Dim("n", max=8)}])
    assert state() == before


def test_a_difference_in_state_alone_is_found():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(1))

        def forward(self, x):
            self.steps.add_(1 if x.shape[0] == 1 else 0)
            return x + 1

    program = exported(Counter(), (torch.ones(4),), [{0: Dim("n", max=8)}])
    module = program.module(check_guards=False)
    module(torch.ones(1))
    assert module.steps == 1


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_shortcuts_of_a_library_are_not_warned_about(attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, use_cache=False, attn_implementation=attention, **sizes)
    with no_warning():
        exported(transformers.LlamaModel(config), (torch.randint(20, (2, 5)),), [{0: Dim("b", max=4), 1: DIMS[0][0]}])


def counted(x, count, floor):
    n = count.item()
    if floor:
        torch._check(n >= 2)
    torch._check(n == x.shape[0])
    return x + torch.arange(n)


@pytest.mark.parametrize("floor", [False, True])
def test_a_saved_program_knows_which_floors_are_the_model_s(floor):
    program = exported(lambda x, n: counted(x, n, floor), (torch.ones(4), torch.tensor(4)), [{0: DIMS[0][0]}, None])
    with no_warning():
        method = Loaded(compiled(reloaded(program)))
    call = torch.ones(1), torch.tensor(1)
    if floor:
        with pytest.raises(RuntimeError):
            method(*call)
    else:
        assert_same(method(*call), [torch.ones(1)])


def test_a_floor_of_unknown_origin_is_warned_about():
    model, dims = Wrapped(lambda x, n: counted(x, n, floor=True)), (({0: DIMS[0][0]}, None),)
    program = reloaded(torch.export.export(model, (torch.ones(4), torch.tensor(4)), dynamic_shapes=dims))
    with pytest.warns(PtecWarning, match=r"2 <= x_0.shape\[0\] of the value at \w+.py:\d+.*will not check"):
        ptec.compile(program)
