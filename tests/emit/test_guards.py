import pytest
import torch
from torch.export import Dim

from ptec.errors import ShapeError
from tests.support import BACKENDS, Loaded, assert_same, check, compiled, exported


def checked_length(x, count):
    n = count.item()
    torch._check(n >= 1)
    torch._check(n <= 4)
    return x[:n] * 2


def checked_relation(x, count):
    n = count.item()
    torch._check(n >= 0)
    torch._check(n <= x.shape[0])
    return torch.ones(n) + x.sum()


def checked_count(x):
    kept = x[x > 0]
    torch._check(kept.shape[0] <= 2)
    return kept


def padded_by_longest(x, lengths):
    return x.masked_fill(torch.arange(lengths.max().item()) >= lengths[:, None], 0)


def at_least_two(x, lengths):
    longest = lengths.max().item()
    torch._check(longest >= 2)
    torch._check(longest == x.shape[1])
    return x + torch.arange(longest)


def ones(*shapes):
    return tuple(torch.ones(shape) for shape in shapes)


n, m = Dim("n", min=3, max=6), Dim("m", min=1, max=6)
int_ = torch.tensor

# A model, its dims, a call that is good, one that is not, and what the log then says.
CASES = {
    "minimum": (torch.tanh, [{0: n}], ones((4, 2)), ones((2, 2)), "x_0.shape[0] must be at least 3"),
    "maximum": (torch.tanh, [{0: n, 1: m}], ones((4, 2)), ones((7, 2)), "x_0.shape[0] must be at most 6"),
    "fixed axis": (torch.tanh, [{0: n}], ones((4, 2)), ones((3, 4)), "x_0.shape[1] must be 2"),
    "shared": (torch.add, [{0: m}, {0: m}], ones(4, 4), ones(4, 1), "x_1.shape[0] must be x_0.shape[0]"),
    "derived": (
        lambda x, y: x + y[1:],
        [{0: n}, {0: n + 1}],
        ones(4, 5),
        ones(4, 4),
        "x_1.shape[0] must be x_0.shape[0] + 1",
    ),
    "multiple": (lambda x: x.view(-1, 2).sum(1), [{0: 2 * n}], ones(8), ones(9), "x_0.shape[0] must be 2*n"),
    "check of a range": (checked_length, None, (torch.ones(6), int_(2)), (torch.ones(6), int_(5)), "at most 4"),
    "check of a relation": (
        checked_relation,
        [{0: n}, None],
        (torch.ones(4), int_(4)),
        (torch.ones(4), int_(5)),
        "the model checks that",
    ),
    "check of a count": (checked_count, None, (int_([1.0, 0, 0]),), (int_([1.0, 1, 1]),), "at most 2"),
    "size from data": (
        padded_by_longest,
        [{1: m}, None],
        (torch.ones(2, 4), int_([4, 2])),
        (torch.ones(2, 4), int_([3, 2])),
        "must equal m",
    ),
    "check that looks like tracing's": (
        at_least_two,
        [{1: m}, None],
        (torch.ones(2, 4), int_([4, 2])),
        (torch.ones(2, 1), int_([1, 1])),
        "the model checks that",
    ),
    "divisor": (
        lambda x, k: x + 6 // k.item(),
        None,
        (torch.ones(2), int_(-4)),
        (torch.ones(2), int_(0)),
        "must not be 0",
    ),
    "index": (lambda x: x[1] + 1, [{0: m}], ones((4, 2)), ones((1, 2)), "out of range"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_bad_call_fails_with_our_message_and_the_method_still_works(name, capfd):
    model, dims, good, bad, message = CASES[name]
    program = exported(model, good, dims)
    for backend in BACKENDS:
        method = Loaded(compiled(program, backend=backend))
        with pytest.raises(RuntimeError):
            method(*bad)
        assert message in capfd.readouterr().err
        assert_same(method(*good), [model(*good)])


def test_the_minimum_that_tracing_assumes_is_not_enforced():
    method = Loaded(compiled(exported(padded_by_longest, (torch.ones(2, 4), int_([4, 2])), [{1: m}, None])))
    call = torch.ones(2, 1), int_([1, 0])
    assert_same(method(*call), [padded_by_longest(*call)])


def test_what_export_assumed_of_automatic_dims_is_checked(capfd):
    def model(x):
        return x + 1 if x.shape[0] % 2 == 0 else x - 1

    method = Loaded(compiled(exported(model, ones(4), [{0: Dim.AUTO}]), bounds={"x_0": {0: 8}}))
    assert_same(method(torch.ones(8)), [torch.full((8,), 2.0)])
    with pytest.raises(RuntimeError):
        method(torch.ones(5))
    assert "exported for inputs where" in capfd.readouterr().err


def test_guards_can_be_turned_off():
    program = exported(torch.tanh, ones((4, 2)), [{0: n}])
    assert "aten::gelu.out" in compiled(program).operators  # It is how a guard prints its message.
    method = Loaded(compiled(program, guards=False))
    assert_same(method(torch.ones(2, 2)), [torch.ones(2, 2).tanh()])
    assert "aten::gelu.out" not in method.program.operators


def test_a_guard_needs_no_kernel_outside_a_selective_build():
    program = compiled(exported(torch.tanh, ones((4, 2)), [{0: n}]), backend="portable", operators=["aten::tanh.out"])
    method = Loaded(program)
    with pytest.raises(RuntimeError):
        method(torch.ones(2, 2))
    assert_same(method(torch.ones(5, 2)), [torch.ones(5, 2).tanh()])


def test_a_failed_call_leaves_state_alone():
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(2))

        def forward(self, x):
            return self.total.add_(x.sum(0)) * 1

    method = Loaded(compiled(exported(Total(), ones((4, 2)), [{0: n}])))
    with pytest.raises(RuntimeError):
        method(torch.ones(2, 2))
    assert_same(method(torch.ones(3, 2)), [torch.full((2,), 4.0)])


def padded_mask(count):
    return torch.nn.functional.pad((torch.arange(count.max()) < count[:, None]).float(), (1, 1))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", [padded_mask, lambda count: torch.ones(count.max().item(), 2).sort(0)[0].sum(0)])
def test_a_size_from_data_without_a_bound_is_refused_at_its_line(model, backend):
    with pytest.raises(ShapeError, match=r"test_guards.py:\d+.*no upper bound.*torch._check"):
        compiled(exported(model, (int_([2, 3]),)), backend=backend)


def test_a_tensor_without_a_bound_may_be_asked_for_its_size():
    check(lambda x, count: x + torch.ones(count.item()).shape[0], *((torch.ones(2), int_(n)) for n in (3, 70)))


def test_long_chains_of_steps_on_sizes_and_scalars():
    def model(x, seed):
        scale = seed.item()
        for _ in range(60):
            x = torch.cat([x[:1], x[1:]])
        for _ in range(400):
            scale = scale * 0.999 + 0.001
        return x * scale

    calls = [(torch.randn(rows), int_(0.5)) for rows in (5, 1, 6)]
    check(model, *calls, dims=[{0: m}, None], backends=["portable"])
