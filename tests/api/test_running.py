"""`Program.run` and `Program.verify`."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec.errors import PtecWarning
from tests.support import assert_same, exported

pytestmark = pytest.mark.filterwarnings("ignore:.*(channels-last|share the state|training mode)")

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "reversed axes": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "strided": lambda x: x.repeat(1, 1, 1, 2)[..., ::2],
    "offset": lambda x: torch.cat([x, x + 1])[len(x) :],
    "expanded": lambda x: x[:, :1].expand(x.shape),
    "negated lazily": torch._neg_view,
    "parameter": nn.Parameter,
    "with a gradient": lambda x: x.clone().requires_grad_() * 2,
}


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([10.0]))

    def forward(self, x):
        return self.total.add_(x).clone()


@pytest.mark.parametrize("unplanned", [(), "inputs"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_every_layout_is_read_as_eager_reads_it(memory_format, unplanned):
    example = torch.randn(2, 3, 4, 5).contiguous(memory_format=memory_format)
    sizes = [{axis: Dim(f"n{axis}", max=6) for axis in range(4)}]
    program = ptec.compile(exported(lambda x: x.cumsum(1), [example], sizes), unplanned=unplanned)
    for shape in [(2, 3, 4, 5), (1, 3, 1, 1), (2, 1, 4, 5), (1, 3, 4, 1), (0, 3, 4, 5), (2, 3, 0, 5)]:
        for layout in LAYOUTS.values():
            x = layout(torch.randn(shape))
            assert_same(program.run(x), [x.detach().cumsum(1)])


def test_an_input_that_is_only_read_is_never_written():
    x = torch.tensor([torch.nan]).expand(3)
    assert_same(ptec.compile(exported(torch.neg, [torch.ones(3)])).run(x), [x])


def test_a_changed_input_is_written_back_through_its_strides():
    program = ptec.compile(exported(lambda x: x.neg_().sum(), [torch.ones(3)]), backend="portable")
    for whole in (torch.arange(6.0), torch.zeros(6)):
        want = whole.clone()
        want[::2].neg_()
        program.run(whole[::2])
        assert whole.view(torch.int32).equal(want.view(torch.int32))


def test_inputs_may_overlap_unless_one_is_changed():
    program = ptec.compile(exported(lambda x, y, z: x.add_(1) * y * z, [torch.ones(3) for _ in range(3)]))
    whole = torch.arange(6.0)
    assert program.run(whole[:3], whole[3:], whole[3:])[0].tolist() == [9, 32, 75]
    with pytest.raises(ptec.PtecError, match="changes input 0, which overlaps"):
        program.run(whole[1:4], whole[:3], torch.ones(3))
    assert whole.tolist() == [1, 2, 3, 3, 4, 5]


def test_containers_are_read_by_key():
    class Nested(nn.Module):
        def forward(self, pair, named, *, scale):
            return (pair[0] - pair[1] + named["a"] / named["b"]) * scale

    w, x, y, z = (torch.rand(2) + 1 for _ in range(4))
    program = ptec.compile(Nested(), ((w, x), {"a": y, "b": z}), {"scale": 3})
    want = [Nested()((w, x), {"a": y, "b": z}, scale=3)]
    assert_same(program.run((w, x), {"b": z, "a": y}, 3), want)
    assert_same(program.run(w, x, y, z, 3), want)
    with pytest.raises(ptec.PtecError, match="not nested as"):
        program.run((w, x), {"a": y, "c": z}, 3)


@pytest.fixture(scope="module")
def scaling():
    return ptec.compile(exported(lambda x, n: x * n, [torch.ones(4), 2], [{0: Dim("n", min=3, max=8)}, None]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((torch.ones(2), 2), "must be at least 3"),
        ((torch.ones(9), 2), r"has the shape \[9\]"),
        ((torch.ones(4).double(), 2), "is float64"),
        ((torch.ones(4).numpy(), 2), "must be float32"),
        ((torch.ones(4).to_sparse(), 2), "dense tensor on the CPU"),
        ((torch.ones(4, device="meta"), 2), "dense tensor on the CPU"),
        ((torch.ones(4), 3), "must be 2"),
        ((torch.ones(4), 2.0), "must be 2"),
        ((torch.ones(4), torch.ones(4).numpy()), "must be 2"),
        ((torch.ones(4),), "takes 2 inputs"),
    ],
)
def test_a_bad_call_is_refused_and_the_next_works(scaling, inputs, message):
    with pytest.raises(ptec.PtecError, match=message):
        scaling.run(*inputs)
    assert scaling.run(torch.ones(3), 2)[0].tolist() == [2, 2, 2]


def test_threads_take_turns(scaling):
    stderr = os.fstat(2).st_ino
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: scaling.run(torch.full([3], float(n)), 2), range(200)))
    assert [y[0].item() for [y] in results] == list(range(0, 400, 2))
    assert os.fstat(2).st_ino == stderr


def test_state_lasts_and_is_shared_and_outputs_are_the_callers_own():
    total, one = Total(), torch.ones(1)
    program = ptec.compile(ptec.Model({"add": (total, one), "more": (total, one)}, {"version": 3}))
    results = [program.run(one, method=name) for name in ("add", "more", "add")]
    assert [y.item() for [y] in results] == [11, 12, 13]
    assert program.run(method="version") == [3]
    with pytest.raises(ptec.PtecError, match="the program has no method 'forward'. Its methods are: add, more"):
        program.run(one)


def test_state_that_the_runtime_cannot_share_is_warned_of(tmp_path):
    model, one = nn.Sequential(Total(), nn.Linear(1, 1)), torch.ones(1)
    ptec.compile({"a": (model, one), "b": (model, one)}).save(tmp_path / "m.pte", weights=tmp_path / "m.ptd")
    program = ptec.load(tmp_path / "m.pte")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PtecWarning)
        is_shared = program.run(one, method="a") != program.run(one, method="b")
    assert is_shared != any("a state of its own" in str(warning.message) for warning in caught)


def test_a_loaded_program_runs_as_it_was_read_with_the_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(4)
    ptec.compile(model, (x,)).save("m.pte", weights="m.ptd")
    program, late = ptec.load("m.pte"), ptec.load("m.pte")
    ptec.compile(nn.ReLU(), (x,)).save("m.pte")
    monkeypatch.chdir(tmp_path.parent)
    assert_same(program.run(x), [model(x)])
    assert program.verify() == []
    (tmp_path / "m.ptd").unlink()
    with pytest.raises(ptec.PtecError, match="as the weights of .*m.pte: it is missing"):
        late.run(x)
    with pytest.warns(PtecWarning, match="Not checked: the weights"):
        assert late.verify() == []


def test_verify_gives_faults_that_print():
    program = ptec.compile(nn.Tanh(), (torch.ones(2),), backend="portable")
    assert program.verify() == program.verify(operators=program.operators) == []
    [fault] = program.verify(operators=["aten::add.out"])
    assert str(fault).startswith("forward")
    assert "aten::tanh.out" in str(fault)
    with pytest.raises(ptec.PtecError, match="0.1"):
        program.verify(runtime="0.1")
