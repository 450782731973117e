"""Packed sequences, around each recurrent layer and with what people do between the layers."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.nn.utils import rnn

import ptec
from tests.support import Loaded, check, compiled, exported

BATCH, STEPS = Dim("batch", max=4), Dim("steps", max=9)
DIMS = [{0: BATCH, 1: STEPS}, {0: BATCH}]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Around(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x, lengths):
        return self.function(x, lengths, *self.layers)


def _call(steps, *lengths):
    """The padding is NaN, so that any use of it shows."""
    lengths = torch.tensor(lengths)
    is_padding = torch.arange(steps) >= lengths[:, None]
    return torch.randn(len(lengths), steps, 3).masked_fill(is_padding[..., None], torch.nan), lengths


def _calls():
    return [_call(5, 3, 5), _call(9, 2, 9, 2, 1), _call(7, 4), _call(1, 1), _call(6, 1, 1, 1)]


def _packed(x, lengths):
    return rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)


def _through(x, lengths, layer):
    output, last = layer(_packed(x, lengths))
    return rnn.pad_packed_sequence(output, batch_first=True), last


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, proj_size=2),
        lambda: nn.GRU(3, 4, bidirectional=True, batch_first=True),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
    ],
)
def test_outputs_lengths_and_final_states(make):
    check(Around(_through, make()), *_calls(), dims=DIMS)


def _sorted_by_hand(x, lengths, layer):
    lengths, order = lengths.sort(descending=True)
    packed = rnn.pack_padded_sequence(x[order].transpose(0, 1), lengths)
    output, last = layer(packed, x[order, 0].expand(2, -1, -1))
    output, _ = rnn.pad_packed_sequence(output, padding_value=-1.0, total_length=x.shape[1])
    return output[:, order.argsort()] + x.transpose(0, 1).nan_to_num().repeat(1, 1, 2), last


def _with_data_changed(x, lengths, first, between, second):
    packed = first(_packed(x, lengths))[0]
    packed = rnn.PackedSequence(between(packed.data).relu(), *packed[1:])
    packed = second(packed._replace(data=packed.data * 2).float())[0]
    return packed, packed.data.mean(0)


def _pooled(x, lengths, layer):
    output, lengths = rnn.pad_packed_sequence(layer(_packed(x, lengths))[0], batch_first=True)
    mask = torch.arange(output.size(1)) < lengths[:, None]
    weights = output.sum(-1).masked_fill(~mask, -torch.inf).softmax(1)
    last = output[torch.arange(output.size(0)), lengths - 1]
    return (weights[:, None] @ output).squeeze(1), last, output.max(1).values, output[:, -1], output.reshape(-1, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Around(_sorted_by_hand, nn.GRU(3, 3, bidirectional=True)),
        lambda: Around(_with_data_changed, nn.GRU(3, 4), nn.Linear(4, 2), nn.LSTM(2, 2)),
        lambda: Around(_pooled, nn.GRU(3, 4)),
    ],
)
def test_what_is_done_around_the_layer(make):
    check(make(), *_calls(), dims=DIMS)


@pytest.mark.parametrize("convert", [lambda lengths: lengths.tolist(), lambda lengths: [5, 2]])
def test_lengths_in_a_list(convert):
    def model(x, lengths, layer):
        return layer(rnn.pack_padded_sequence(x.nan_to_num(), convert(lengths), batch_first=True))[1]

    check(Around(model, nn.GRU(3, 4)), _call(5, 5, 3), _call(5, 2, 1), backends=["portable"])


def test_lengths_in_a_list_as_long_as_a_dynamic_batch():
    def model(x, lengths, layer):
        packed = rnn.pack_padded_sequence(x, lengths.cpu().tolist(), batch_first=True, enforce_sorted=False)
        output = rnn.pad_packed_sequence(layer(packed)[0], batch_first=True)[0].transpose(1, 2)
        return functional.max_pool1d(output, output.size(2)), functional.avg_pool1d(output, kernel_size=output.size(2))

    check(Around(model, nn.GRU(3, 4)), *_calls(), dims=DIMS, backends=["xnnpack"])


def test_a_fixed_total_length_that_some_calls_exceed():
    def model(x, lengths):
        return rnn.pad_packed_sequence(_packed(x, lengths), total_length=6)

    method = check(Around(model), _call(5, 3, 5), _call(9, 6, 1), dims=DIMS, backends=["portable"])
    with pytest.raises(RuntimeError):
        method(*_call(9, 7))


def test_a_list_of_sequences():
    def model(a, b, layer):
        output, last = layer(rnn.pack_sequence([a, b], enforce_sorted=False))
        return rnn.unpack_sequence(output), last, rnn.pad_sequence([a, b], True, 2.0, "left")

    calls = [(torch.randn(m, 3), torch.randn(n, 3)) for m, n in ((3, 5), (9, 1), (2, 2))]
    check(Around(model, nn.GRU(3, 4, bidirectional=True)), *calls, dims=[{0: STEPS}, {0: Dim("other", max=9)}])


def test_a_sequence_that_is_given_packed():
    def model(data, batch_sizes, layer):
        return rnn.pad_packed_sequence(layer(rnn.PackedSequence(data, batch_sizes))[0])

    calls = [_packed(*call)[:2] for call in _calls()]
    check(Around(model, nn.LSTM(3, 4, bidirectional=True)), *calls, dims=[{0: Dim("total", max=20)}, {0: STEPS}])


def test_lengths_that_eager_rejects_fail_the_call():
    model = Around(lambda x, lengths: rnn.pack_padded_sequence(x, lengths, batch_first=True).data)
    program = compiled(exported(model, _call(5, 4, 2), DIMS))
    for lengths in ((2, 4), (3, 0), (6, 1)):
        with pytest.raises(RuntimeError):
            Loaded(program)(*_call(5, *lengths))


def test_a_program_from_plain_export_is_refused():
    model = Around(lambda x, lengths: rnn.pack_padded_sequence(x, lengths).data)
    with pytest.raises(ptec.PtecError, match=r"ptec\.export"):
        ptec.compile(torch.export.export(model, (torch.randn(5, 2, 3), torch.tensor([5, 3]))))
