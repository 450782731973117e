import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from tests.support import BACKENDS, Loaded, assert_same, check, compiled, exported, instructions

count = Dim("count", min=1, max=4)


class Holder(nn.Module):
    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x, at):
        return self.step(self, x, at)


def by_narrow(self, x, at):
    start = at[0].item()
    torch._check(start >= 0)
    torch._check(start + x.shape[1] <= 64)
    self.cache[1].narrow(1, start, x.shape[1]).copy_(x)
    return self.cache.sum(2)


def by_index(self, x, at):
    self.cache[1][:, at] = x
    return self.cache.sum(2)


def by_index_copy(self, x, at):
    return self.cache.index_copy_(2, at, x.expand(2, -1, -1, -1)).sum(2)


@pytest.mark.parametrize("step", [by_narrow, by_index, by_index_copy])
def test_a_cache_write_touches_only_its_rows(step):
    calls = [(torch.randn(3, n, 8), torch.arange(at, at + n)) for at, n in ((0, 3), (3, 1), (60, 4))]
    model = Holder(step, cache=torch.randn(2, 3, 64, 8))
    program = check(model, *calls, dims=[{1: count}, {0: count}]).program
    [method] = program._executable.methods
    assert instructions(program).count("aten::index_put_") == 1
    assert method.arenas[0] < model.cache.nbytes / 4


def test_buffers_that_trade_places_and_an_old_value_returned():
    def step(self, x, _):
        old = self.front.clone()
        self.front.copy_(self.back)
        self.back.copy_(old + x)
        return old, self.front

    model = Holder(step, front=torch.randn(4), back=torch.randn(4))
    check(model, *((torch.randn(4), None) for _ in range(4)))


def test_a_buffer_that_is_assigned():
    def step(self, x, _):
        self.total = self.total + x
        return self.total * 2

    check(Holder(step, total=torch.randn(4)), *((torch.randn(4), None) for _ in range(3)))


def test_a_mutated_input_is_written_back():
    def model(x, y):
        x[:, 1] += y[:, 0]
        y.t().relu_()
        return x

    check(model, *((torch.randn(n, 3), torch.randn(n, 2)) for n in (2, 4, 1)), dims=[{0: count}, {0: count}])


class Counter(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action
        self.register_buffer("total", torch.full((64,), 5.0))

    def forward(self, x):
        return self.action(self, x)


@pytest.mark.parametrize("backend", BACKENDS)
def test_methods_share_state_and_weights(backend):
    weight, x = torch.randn(64, 64), torch.randn(64)
    methods = {
        "add": exported(Counter(lambda self, x: self.total[:].add_(weight @ x).sum()), (x,)),
        "peek": exported(Counter(lambda self, x: self.total + weight @ x), (x,)),
    }
    program = compiled(methods, backend=backend, constant_methods={"width": 64, "names": ["a", 1.5], "table": x})
    loaded = Loaded(program)
    loaded.run("add", x)
    assert_same(loaded.run("peek", x), [5 + 2 * weight @ x])
    assert_same(loaded.run("width") + loaded.run("names") + loaded.run("table"), [64, "a", 1.5, x])
    assert len(program.to_bytes()) < 1.9 * weight.nbytes


def test_compiling_changes_neither_the_module_nor_what_is_saved_later():
    model, x = Counter(lambda self, x: self.total.add_(x) * 1).eval(), torch.ones(64)
    program = ptec.compile(model, (x,))
    assert torch.equal(model.total, torch.full((64,), 5.0))
    model(x)
    assert_same(Loaded(program)(x), [torch.full((64,), 6.0)])


def test_a_plain_tensor_attribute_is_state_too():
    model, x = Counter(lambda self, x: self.plain.add_(x) * 1).eval(), torch.ones(64)
    model.plain = torch.zeros(64)
    method = Loaded(ptec.compile(model, (x,)))
    assert_same(method(x) + method(x), [x, 2 * x])
    assert not model.plain.any()


def test_buffers_that_overlap_are_refused():
    whole = torch.zeros(8)
    model = Holder(lambda self, x, _: self.a.add_(x) + self.b, a=whole[:4], b=whole[2:6])
    with pytest.raises(ptec.PtecError, match="shares memory"):
        ptec.compile(model, (torch.ones(4), None))


def test_one_buffer_under_two_names_is_shared():
    counter, x = Counter(lambda self, x: self.total.add_(x) * 1), torch.ones(64)
    reader = Counter(lambda self, x: self.inner.total * x)
    reader.inner = counter
    del reader.total
    loaded = Loaded(compiled({"add": exported(counter, (x,)), "peek": exported(reader, (x,))}))
    loaded.run("add", x)
    assert_same(loaded.run("peek", x), [6 * x])
