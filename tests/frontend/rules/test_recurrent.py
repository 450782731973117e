import pytest
import torch
from torch import nn
from torch.export import Dim, _patches

from tests.support import Loaded, assert_same, check, compiled, exported, instructions

batch, steps = Dim("batch", min=1, max=4), Dim("steps", min=1, max=9)
SIZES = ((2, 5), (1, 1), (4, 9), (3, 2))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 2, "bidirectional": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"bias": False}),
        (nn.GRU, {"num_layers": 3, "bidirectional": True, "batch_first": True, "dropout": 0.5}),
        (nn.RNN, {"bidirectional": True}),
        (nn.RNN, {"num_layers": 2, "nonlinearity": "relu", "batch_first": True}),
    ],
)
def test_length_and_batch_stay_dynamic(kind, options):
    torch.manual_seed(0)
    order = 1 if options.get("batch_first") else -1
    calls = [torch.randn(*size[::order], 3) for size in SIZES]
    check(kind(3, 4, **options).eval(), *calls, dims=[dict(enumerate((batch, steps)[::order]))])


def test_a_given_state():
    calls = [(torch.randn(n, b, 3), (torch.randn(2, b, 4), torch.randn(2, b, 4))) for b, n in SIZES]
    check(nn.LSTM(3, 4, num_layers=2), *calls, dims=[{0: steps, 1: batch}, ({1: batch}, {1: batch})])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_unbatched_input(kind):
    check(kind(3, 4, bidirectional=True), *(torch.randn(n, 3) for _, n in SIZES), dims=[{0: steps}])


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind):
    check(kind(3, 4), *(torch.randn(b, 3) for b, _ in SIZES), dims=[{0: batch}])


def test_a_wide_layer_at_every_batch_size():
    check(nn.LSTM(3, 128), *(torch.randn(n, b, 3) for b, n in SIZES), dims=[{0: steps, 1: batch}], backends=["xnnpack"])


def test_a_static_length_is_a_loop_too():
    model = nn.GRU(3, 4)
    short, long = (instructions(check(model, torch.randn(n, 1, 3), backends=["xnnpack"]).program) for n in (4, 200))
    assert short == long
    assert long.count("delegate") == 2


@pytest.mark.parametrize("inside", [False, True])
def test_a_program_exported_under_pytorchs_patch(inside):
    model, x = nn.LSTM(3, 4).eval(), torch.randn(7, 1, 3)
    with _patches.register_lstm_while_loop_decomposition():
        program = torch.export.export(model, (torch.randn(4, 1, 3),), dynamic_shapes=[{0: steps}])
        compiled_inside = compiled(program) if inside else None
    output, (hidden, cell) = model(x)
    assert_same(Loaded(compiled_inside or compiled(program))(x), [output, hidden, cell])


def test_exporting_leaves_pytorch_as_it_was():
    model, x = nn.GRU(3, 4).eval(), torch.randn(5, 2, 3)
    before = model(x)[0], dict(torch.ops.aten.gru.input.py_kernels)
    exported(model, (x,), [{0: steps}])
    assert torch.equal(model(x)[0], before[0])
    assert torch.ops.aten.gru.input.py_kernels == before[1]
