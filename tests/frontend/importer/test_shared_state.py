"""Which buffers are one state: within a method, between methods, and after a trip through `.pt2`."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn

import ptec
from ptec import exir
from ptec.errors import PtecWarning
from tests.support import Loaded, assert_same, check, compiled

X = torch.tensor([1.0, -2.0, 3.0])


class Cell(nn.Module):
    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, tensor in (buffers or {"h": torch.zeros(3)}).items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.step(self, x)


class Method(nn.Module):
    def __init__(self, model, step):
        super().__init__()
        self.model, self.step = model, step

    def forward(self, x):
        return self.step(self.model, x)


def add(self, x):
    return self.h.add_(x) * 1


def assign(self, x):
    self.h = self.h + x
    return self.h * 1


def peek(self, x):
    return self.h * x


def zero(self, x):
    self.h.zero_()
    return x * 1


@torch.no_grad()
def zero_through_a_view(self, x):
    self.h[:2].zero_()
    return x * 1


def assign_zeros(self, x):
    self.h = torch.zeros_like(self.h)
    return x * 1


def recur(self, x):
    self.c = self.c / 2 + x
    self.h = (self.h + self.c).tanh()
    return self.h + 2 * self.c


def assign_one(self, x):
    self.h = self.h + self.c + x
    return self.h + 2 * self.c


def add_to_one(self, x):
    self.h.add_(x)
    return self.h + 2 * self.c


def assign_both_alike(self, x):
    self.h.add_(x)
    self.h = self.c = self.c * 2
    return self.h + 1


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


def ours(module):
    return ptec.export(module.eval(), (X,))


def plain(module):
    return torch.export.export(module.eval(), (X,))


def ours_saved(module):
    return reloaded(ours(module))


def plain_saved(module):
    return reloaded(plain(module))


def with_doubts(build):
    """What `build` gives, and its warnings other than that methods share state."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        built = build()
    messages = [str(warning.message) for warning in caught if warning.category is PtecWarning]
    return built, " ".join(message for message in messages if "one arena" not in message)


def doubts_after_matching_eager(modules, export, calls):
    programs = {name: export(module) for name, module in modules.items()}
    loaded, doubts = with_doubts(lambda: Loaded(compiled(programs)))
    for name in calls.split():
        assert_same(loaded.run(name, X), [modules[name](X)])
    return doubts


@pytest.mark.filterwarnings("error::ptec.errors.PtecWarning")
@pytest.mark.parametrize("step", [recur, assign_one, add_to_one, assign_both_alike])
def test_two_buffers_made_from_one_tensor(step):
    start = torch.ones(3)
    model = nn.Sequential(Cell(step, h=start, c=start))
    check(model, *torch.randn(3, 3))
    assert model[0].h is start and model[0].c is start


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda x: x[:3], lambda x: x.view(3)])
@pytest.mark.parametrize("export", [ours, ours_saved])
def test_an_assignment_leaves_what_shared_the_buffers_memory(alias, export):
    model = Cell(assign_one)
    model.c = nn.Parameter(torch.ones(3), requires_grad=False)
    model.h = alias(model.c.data)
    assert not doubts_after_matching_eager({"step": model}, export, "step step step")


def test_layers_that_start_from_one_tensor():
    start = torch.zeros(3)
    check(nn.Sequential(Cell(assign, h=start), Cell(assign, h=start)), *torch.randn(3, 3))


@pytest.mark.parametrize("export", [ours, ours_saved])
def test_another_method_tells_apart_buffers_that_start_as_one(export):
    start = torch.zeros(3)
    model = Cell(recur, h=start, c=start)
    modules = {"step": model, "peek": Method(model, lambda self, x: self.h - self.c * x)}
    assert not doubts_after_matching_eager(modules, export, "peek step peek step peek")


def test_a_write_to_buffers_that_are_tied_only_at_times_is_warned_of():
    def remember(self, x):
        self.c = self.h
        return self.h.add_(x) + self.c

    with pytest.warns(PtecWarning, match=r"c, h share memory for only some .* test_shared_state.py:\d+"):
        ptec.compile(ours(Cell(remember, h=torch.zeros(3), c=torch.zeros(3))))


@pytest.mark.parametrize("export", [plain, plain_saved])
def test_an_assignment_that_plain_export_confuses_is_warned_of(export):
    start = torch.zeros(3)
    with pytest.warns(PtecWarning, match="are one tensor.*Use ptec.export"):
        ptec.compile(export(Cell(recur, h=start, c=start)))


@pytest.mark.parametrize("export", [ours, ours_saved, plain])
@pytest.mark.parametrize("step", [add, assign])
def test_unrelated_buffers_of_one_name_stay_apart(export, step):
    doubts = doubts_after_matching_eager({"a": Cell(step), "b": Cell(step)}, export, "a b a b")
    assert "a state of its own" in doubts


def test_unrelated_modules_that_start_from_one_tensor_stay_apart():
    start = torch.zeros(3)
    doubts_after_matching_eager({"a": Cell(assign, h=start), "b": Cell(assign, h=start)}, ours, "a b a b")


@pytest.mark.parametrize("other", [add, peek])
def test_namesakes_that_start_differently_need_no_warning(other):
    assert not doubts_after_matching_eager({"a": Cell(add), "b": Cell(other, h=torch.ones(2, 3))}, ours, "a b a b")


@pytest.mark.parametrize("export", [ours, ours_saved])
@pytest.mark.parametrize(("step", "reset"), [(add, zero), (assign, zero_through_a_view), (add, assign_zeros)])
def test_a_reset_resets(export, step, reset):
    model, other = Cell(step), Cell(step, h=torch.ones(3))
    modules = {"other": Method(other, step), "step": model, "reset": Method(model, reset)}
    assert not doubts_after_matching_eager(modules, export, "step other reset step other step")


def test_the_two_exports_can_be_mixed():
    model = Cell(assign)
    loaded = Loaded(compiled({"step": ours(model), "reset": plain(Method(model, zero))}))
    assert_same([loaded.run(name, X)[0] for name in ("step", "step", "reset", "step")], [X, 2 * X, X, X])


@pytest.mark.parametrize("reset", [zero, zero_through_a_view])
def test_files_from_plain_export_share_by_name_and_say_so(reset):
    model = Cell(add)
    modules = {"step": model, "again": copy.copy(model), "reset": Method(model, reset)}
    doubts = doubts_after_matching_eager(modules, plain_saved, "step again reset step")
    assert "taken to share h, model.h by name" in doubts


def test_files_that_may_have_had_one_buffer_under_two_names_are_warned_of():
    model = Cell(add)
    with pytest.warns(PtecWarning, match="keep h, model.h apart"):
        ptec.compile({"step": plain_saved(model), "peek": plain_saved(Method(model, peek))})


def test_files_with_different_buffers_of_one_name_are_refused():
    with pytest.raises(ptec.PtecError, match="methods a and b have different buffers that are both named h"):
        ptec.compile({"a": plain_saved(Cell(add)), "b": plain_saved(Cell(add, h=torch.ones(3)))})


def test_a_buffer_that_changed_between_exports_is_refused():
    model = Cell(assign)
    step = ours(model)
    model(X)
    with pytest.raises(ptec.PtecError, match="changed between their exports"):
        ptec.compile({"step": step, "reset": ours(Method(model, zero))})
    step = plain(model)
    model(X)
    with pytest.warns(PtecWarning, match="keep h apart"):
        ptec.compile({"step": step, "again": plain(model)})


def test_a_reset_from_another_instance_is_joined_and_warned_of():
    with pytest.warns(PtecWarning, match="taken to share it"):
        loaded = Loaded(compiled({"step": ours(Cell(add)), "reset": ours(Cell(zero))}))
    assert_same([loaded.run(name, X)[0] for name in ("step", "step", "reset", "step")], [X, 2 * X, X, X])


def test_views_of_one_tensor_in_two_methods_are_warned_of():
    whole = torch.zeros(2, 3)
    with pytest.warns(PtecWarning, match="different views of one tensor"):
        ptec.compile({"a": ours(Cell(add, h=whole[0])), "b": ours(Cell(peek, h=whole))})


@pytest.mark.parametrize("is_shared", [False, True])
def test_stocks_option_shares_by_name(is_shared):
    planning = exir.passes.MemoryPlanningPass(share_mutable_buffers=is_shared)
    edge = exir.to_edge({"a": plain(Cell(add)), "b": plain(Cell(add))})
    loaded = Loaded(edge.to_executorch(exir.ExecutorchBackendConfig(memory_planning_pass=planning))._program)
    assert_same(loaded.run("a", X) + loaded.run("b", X), [X, 2 * X if is_shared else X])


def test_state_stays_shared_through_stocks_passes():
    model = Cell(add)
    edge = exir.to_edge({"step": plain(model), "reset": plain(Method(model, zero))})
    loaded = Loaded(edge.transform([lambda module: None]).to_executorch()._program)
    assert_same([loaded.run(name, X)[0] for name in ("step", "step", "reset", "step")], [X, 2 * X, X, X])


def test_only_state_that_two_methods_use_is_warned_of_for_java_and_swift():
    model = Cell(add)
    with pytest.warns(PtecWarning, match="step, peek share the state h.*Java and Swift"):
        ptec.compile({"step": ours(model), "peek": ours(Method(model, peek))})
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        ptec.compile({"step": ours(model), "double": ours(Method(model, lambda _, x: x * 2))})


def test_a_reset_of_another_instance_may_return_what_it_wrote():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.tensor([10.0]))

        def forward(self, x):
            return self.total.add_(x).clone()

    class Reset(Total):
        def forward(self):
            self.total.zero_()
            return self.total.clone()

    one = torch.ones(1)
    with pytest.warns(PtecWarning, match="from different modules"):
        loaded = Loaded(compiled({"add": ptec.export(Total(), (one,)), "reset": ptec.export(Reset(), ())}))
    loaded.run("reset")
    assert loaded.run("add", one) == [1]
