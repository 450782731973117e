import math
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from tests.support import BACKENDS, Loaded, Wrapped, assert_same, check, compiled, exported

rows = Dim("rows", min=1, max=8)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).eval()


def test_every_kind_of_source_gives_a_program(tmp_path):
    model, x = small_model(), torch.randn(3, 4)
    program = ptec.export(model, (x,), dynamic_shapes=[{0: rows}])
    torch.export.save(program, tmp_path / "model.pt2")
    direct = ptec.compile(model, (x,), dynamic_shapes=[{0: rows}])
    for result in (direct, *map(ptec.compile, (program, tmp_path / "model.pt2", program.run_decompositions()))):
        assert_same(Loaded(result)(x[:1]), [model(x[:1])])


def test_the_same_input_gives_the_same_bytes_in_any_process(tmp_path):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    program = exported(model, (torch.randn(2, 5, 8),), [{0: rows, 1: Dim("steps", max=9)}])
    graph = str(program)
    assert ptec.compile(program).to_bytes() == ptec.compile(program).to_bytes()
    assert str(program) == graph
    torch.export.save(program, tmp_path / "m.pt2")
    script = "import ptec, sys; ptec.compile('m.pt2').save('m.pte'); assert 'executorch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "m.pte").read_bytes() == ptec.compile(tmp_path / "m.pt2").to_bytes()


def test_a_saved_program_loads_as_the_same_bytes(tmp_path):
    program = ptec.compile(small_model(), (torch.randn(3, 4),), dynamic_shapes=[{0: rows}])
    program.save(tmp_path / "m.pte")
    assert ptec.load(tmp_path / "m.pte").to_bytes() == program.to_bytes()
    assert "float32[rows, 2]" in str(program)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tied_weights_are_stored_once(backend):
    model = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 500, bias=False))
    model[1].weight = model[0].weight
    program = check(model, torch.tensor([3, 499]), backends=[backend]).program
    assert len(program.to_bytes()) < 1.1 * model[0].weight.nbytes


def test_a_weight_changed_before_saving_is_noticed():
    model = nn.Linear(200, 200).eval()
    program = ptec.compile(model, (torch.randn(200),))
    with torch.no_grad():
        model.weight.zero_()
    with pytest.raises(ptec.PtecError, match="weight was changed after compiling"):
        program.to_bytes()


def test_the_summary_shortens_a_long_constant():
    summary = str(ptec.compile({}, constant_methods={"template": "word " * 500}))
    assert "template() -> 'word word" in summary and len(summary) < 200


def test_any_outputs():
    def model(x):
        y = x + 1
        return {
            "sizes": (x.shape[0], x.shape[0] > 2, x.shape[0] / 2),
            "fixed": [None, 3, torch.ones(2)],
            "same": (x, y, y),
        }

    check(model, *(torch.randn(n, 2) for n in (3, 8, 1)), dims=[{0: rows}])
    check(lambda x: x.shape[0] * 2, torch.randn(3), torch.randn(8), dims=[{0: rows}])
    check(lambda x: None, torch.randn(3))


def test_keyword_and_nested_inputs():
    class Model(nn.Module):
        def forward(self, pair, *, scale, extra):
            return (pair[0] + pair[1]["b"]) * scale + extra

    a, b, extra = torch.randn(3, 2).unbind()
    program = ptec.compile(Model(), ((a, {"b": b}),), {"scale": 2, "extra": extra})
    assert_same(Loaded(program)(a, b, 2, extra), [(a + b) * 2 + extra])


def test_an_unbounded_dimension_is_refused_until_it_is_given_a_bound():
    model = small_model()
    program = ptec.export(model, (torch.randn(3, 4),), dynamic_shapes=[{0: Dim.AUTO}])
    with pytest.raises(ptec.PtecError, match=r"axis 0 of input 'input'.*Dim\(.*max=\.\.\.\)"):
        ptec.compile(program)
    method = Loaded(compiled(program, bounds={"input": {0: (1, 16)}}))
    for x in (torch.randn(1, 4), torch.randn(16, 4)):
        assert_same(method(x), [model(x)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"y": {0: 4}}}, "tensor inputs are input"),
        ({"bounds": {"input": {1: 4}}}, "fixed size 4"),
        ({"bounds": {"input": {5: 4}}}, "has 2 axes"),
        ({"bounds": {"input": {0: "big"}}}, r"a size or a \(min, max\)"),
        ({"bounds": {"input": 4}}, "map each input's axes"),
        ({"bounds": [4]}, "bounds"),
        ({"backend": "gpu"}, "xnnpack"),
        ({"alignment": 3}, "power of two"),
        ({"unplanned": ["weights"]}, "inputs, outputs, buffers"),
        ({"constant_methods": {"forward": 1}}, "Rename"),
        ({"constant_methods": {"info": object()}}, "tensors, numbers"),
        ({"args": (1,)}, "already exported"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ptec.PtecError, match=message):
        ptec.compile(exported(small_model(), (torch.randn(3, 4),), [{0: rows}]), **options)


def test_a_size_from_data_needs_a_bound():
    def model(n):
        return torch.arange(n.item()) * 2

    with pytest.raises(ptec.PtecError, match=r"test_compile.py:\d+.*torch._check"):
        ptec.compile(Wrapped(model), (torch.tensor(3),))


def test_every_unsupported_operator_is_listed_with_its_place():
    class Inner(nn.Module):
        def forward(self, x):
            return torch.special.zeta(x, x)

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def forward(self, x):
            return torch.linalg.ldl_factor(x + self.inner(x))[0]

    with pytest.raises(
        ptec.PtecError, match=r"(?s)zeta.*in inner at test_compile.py:\d+.*ldl_factor.*test_compile.py:\d+"
    ):
        ptec.compile(Outer(), (torch.randn(3, 3),))


@pytest.mark.parametrize("dim", [rows, Dim.DYNAMIC])
def test_the_line_that_fixes_a_dynamic_size_is_named(dim):
    def model(x):
        return x.reshape(2, 3)

    with pytest.raises(ptec.PtecError, match=r"test_compile.py:\d+ \(return x.reshape\(2, 3\)\) needs .* == 6"):
        exported(model, (torch.randn(6),), [{0: dim}])


def test_python_s_own_functions_of_a_size_leave_it_dynamic():
    def model(x):
        return x.view(len(x), -1) / math.sqrt(x.shape[0]) + int(x.shape[0])

    check(model, *(torch.randn(n, 2, 3) for n in (3, 1, 8)), dims=[{0: rows}])


def test_the_layout_of_a_slice_does_not_limit_its_size():
    def model(x, table):
        table[:, : x.shape[0]] = x.T
        x = x.clone()
        x[:, 1:] += x[:, :-1].clone()
        return x, table[:, : x.shape[0]] + 1, x[:, 0].topk((x.shape[0] + 1) // 2)[0]

    check(model, *((torch.randn(n, 3), torch.randn(3, 8)) for n in (5, 8, 1, 2)), dims=[{0: rows}, None])


def test_a_reshape_does_not_ask_which_sizes_divide_which():
    calls = [torch.randn(n, m) for n, m in ((5, 6), (6, 3), (4, 4), (1, 8))]
    check(lambda x: x.reshape(x.shape[::-1]) + 1, *calls, dims=[{0: rows, 1: Dim("columns", min=1, max=8)}])


@pytest.mark.parametrize("test", [lambda n: n == 1, lambda n: n > 1])
def test_a_branch_that_a_size_of_one_would_take_is_warned_about(test):
    def model(x):
        return x * 2 if test(x.shape[0]) else x + 1

    with pytest.warns(UserWarning, match=r"test_compile.py:\d+ goes the other way for a size of 1"):
        exported(model, (torch.ones(3),), [{0: rows}])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check(model, torch.ones(3), torch.ones(2), dims=[{0: Dim("rows", min=2, max=8)}])


@pytest.mark.parametrize("contents", [None, b"", b"not an archive", "cut", "state dict"])
def test_a_bad_pt2_is_named(tmp_path, contents):
    path = tmp_path / "model.pt2"
    if contents == "cut":
        torch.export.save(exported(small_model(), (torch.randn(3, 4),)), path)
        path.write_bytes(path.read_bytes()[:500])
    elif contents == "state dict":
        torch.save(small_model().state_dict(), path)
    elif contents is not None:
        path.write_bytes(contents)
    with pytest.raises(ptec.PtecError, match="model.pt2"):
        ptec.compile(path)


def test_training_mode_is_warned_about():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.randn(3, 4)
    with pytest.warns(UserWarning, match=r"training mode.*eval"):
        ptec.compile(model, (x,))
    with pytest.warns(UserWarning, match=r"training mode.*eval"):
        ptec.compile(torch.export.export(model, (x,)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model")
        ptec.compile(model.eval(), (x,))


def test_one_example_tensor_given_twice_is_still_two_inputs():
    x, y = torch.randn(2, 3).unbind()
    assert_same(Loaded(ptec.compile(Wrapped(torch.sub), (x, x)))(x, y), [x - y])


def test_an_example_of_size_one_is_explained():
    with pytest.raises(ptec.PtecError, match="example a size of at least 2"):
        exported(small_model(), (torch.randn(1, 4),), [{0: rows}])


def test_a_dim_that_pytorch_cannot_prove_is_proved_here():
    def model(x):
        frames = nn.functional.avg_pool1d(nn.functional.avg_pool1d(x, 10, 5), 8, 4).mT.contiguous()
        return frames.view(1, frames.shape[1], -1, 2).reshape(1, frames.shape[1], -1)

    dims, calls = [{2: Dim("samples", min=200, max=900)}], [torch.randn(1, 8, n) for n in (400, 200, 777, 900)]
    with pytest.raises(Exception, match="Constraints violated"):
        torch.export.export(Wrapped(model), (calls[0],), dynamic_shapes=(tuple(dims),))
    check(model, *calls, dims=dims)


@pytest.mark.parametrize("test", [lambda n: n > 4, lambda n: n % 2 == 0, lambda n: n % 4 == 0, lambda n: n != 7])
def test_a_dim_that_python_tests_is_not_taken_for_proved(test):
    check(lambda x: x + 1 if test(x.shape[0]) else x, *map(torch.randn, (6, 4, 7, 8)), dims=[{0: rows}])


def test_a_dim_that_an_operator_limits_is_refused():
    with pytest.raises(ptec.PtecError, match="declared dynamic cannot stay so"):
        exported(lambda x: x + torch.ones(6), (torch.randn(6),), [{0: rows}])


def test_watching_for_fixed_sizes_does_not_disturb_the_trace():
    check(lambda x: torch.arange(0, x.shape[0], 2), torch.ones(6), torch.ones(9), dims=[{0: Dim.AUTO(min=4, max=30)}])
