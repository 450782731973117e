"""Delegates are cut where that saves memory, and only there."""

import torch
from torch import nn
from torch.export import Dim

from ptec import report
from ptec.target.profile import Profile
from tests.support import check, compiled, exported

UNCUT = Profile(cut_bytes=1 << 60, delegate_weight_bytes=1 << 60)


def described(program):
    return report.describe(program._executable)["methods"][0]


def chain(width, length):
    return nn.Sequential(*(layer for _ in range(length) for layer in (nn.Linear(width, width), nn.ReLU())))


def test_a_long_chain_needs_two_tensors_at_a_time():
    model, dims = chain(16, 12), ({0: Dim("rows", max=8192)},)
    calls = [torch.randn(rows, 16) for rows in (5, 8192, 0, 1)]
    cut = described(check(model, *calls, dims=dims, backends=["xnnpack"]).program)
    whole = described(compiled(exported(model, calls[:1], dims), _profile=UNCUT))
    tensor = 8192 * 16 * 4
    assert whole["xnnpack"]["workspace"] > 10 * tensor
    assert cut["xnnpack"]["workspace"] + cut["memory"]["arenas"] < 2.1 * tensor


def test_a_small_model_stays_one_delegate():
    assert described(compiled(exported(chain(16, 12), [torch.randn(8, 16)])))["delegate_calls"] == 1


def test_no_delegate_has_most_of_the_weights():
    profile = Profile(delegate_weight_bytes=0)
    program = check(chain(64, 12), torch.randn(2, 64), backends=["xnnpack"], _profile=profile).program
    assert 6 <= described(program)["delegate_calls"] <= 8


def test_a_reshape_at_a_cut_is_no_delegate_of_its_own():
    first, second = nn.Linear(8, 64), nn.Linear(32, 32)
    model = nn.Sequential(first, nn.Unflatten(1, (2, 32)), second, nn.Flatten(), nn.Linear(64, 8))
    program = check(model, torch.randn(64, 8), backends=["xnnpack"], _profile=Profile(cut_bytes=0)).program
    assert described(program)["delegate_calls"] == 3
