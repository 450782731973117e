"""Where XNNPACK itself would go wrong, and the partitioner keeps it from that."""

import torch
from torch.export import Dim

from ptec.pte import reader
from tests.support import check, instructions

batch, steps = Dim("batch", min=1, max=4), Dim("steps", min=1, max=8)


def test_a_broadcast_operand_is_not_overwritten_after_a_call_where_it_was_full_size():
    def model(x, positions):
        return (positions.tanh() + x) @ torch.ones(16, 3)

    calls = [(torch.randn(b, n, 16), torch.randn(n, 16)) for b, n in ((2, 2), (1, 8), (2, 4), (4, 2))]
    check(model, *calls, dims=[{0: batch, 1: steps}, {0: steps}])


def test_sizes_of_zero():
    def model(x, y):
        return (x @ x.mT).softmax(-1) @ x, y.tanh(), x.mT @ x, x.sum(1), torch.max_pool2d(y.view(-1, 1, 2, 1), (2, 1))

    calls = [(torch.randn(b, n, 3), torch.randn(b, 2)) for b, n in ((2, 3), (2, 0), (0, 2), (4, 8))]
    any_batch = Dim("batch", max=4)
    check(model, *calls, dims=[{0: any_batch, 1: Dim("steps", max=8)}, {0: any_batch}])


def test_only_packed_weights_are_named_data():
    """With the weight cache on, as on phones, named data is freed after loading."""
    weight, gain = torch.randn(5, 3), torch.randn(5)
    program = check(lambda x: (x @ weight.T).tanh() * gain, torch.randn(2, 3), backends=["xnnpack"]).program
    assert instructions(program) == ["delegate"]
    assert [data.size for data in reader.from_bytes(program.to_bytes()).named_data.values()] == [weight.nbytes]


def test_a_long_chain_is_split_between_delegates():
    def model(x):
        for _ in range(600):
            x = x.tanh() + 0.25
        return x

    assert instructions(check(model, torch.randn(3), backends=["xnnpack"]).program) == ["delegate"] * 2


def test_the_inverse_root_of_zero_is_infinite():
    check(lambda degrees: (degrees.rsqrt(), degrees**-0.5), torch.tensor([4.0, 0.0, 2.0]))


def test_infinities_and_nans_reach_the_model_s_own_tests_for_them():
    def model(x):
        return (x.log().relu() * 2).nan_to_num(5.0), (1 / x).sqrt().isinf(), x.sqrt().exp().isnan()

    check(model, torch.tensor([4.0, 0.0, -2.0]))


def test_padding_of_nothing_before_a_convolution():
    weight, bias = torch.randn(4, 1, 2), torch.randn(4)
    calls = [torch.randn(1, 1, n) for n in (3, 0, 8)]
    check(lambda x: torch.conv1d(torch.constant_pad_nd(x, (1, 1)), weight, bias), *calls, dims=[{2: Dim("n", max=8)}])
