from functools import partial

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

import ptec
from ptec import ops
from ptec.target.profile import Profile
from tests import support
from tests.support import compiled, exported, instructions

batch, queries, keys = Dim("batch", min=1, max=3), Dim("queries", min=1, max=6), Dim("keys", min=1, max=7)
SIZES = ((2, 4, 5), (3, 6, 7), (1, 1, 1))
DIMS = [{0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: keys}]


HEAD = 3 * 6 * 7 * 4
# Small tensors are made to take the paths of large ones. Each comes with its number of softmax calls for four heads.
WAYS = {
    "whole": (Profile(), 1),
    "by groups": (Profile(cached_score_bytes=2 * HEAD), 2),
    "by heads": (Profile(cached_score_bytes=1), 4),
    "by blocks": (Profile(cached_score_bytes=1, blocked_score_bytes=HEAD // 2, least_queries=2), 4),
}


@pytest.fixture(params=WAYS)
def check(request):
    torch.manual_seed(0)
    return partial(support.check, _profile=WAYS[request.param][0])


def operands(b, rows, columns, key_heads=4):
    return torch.randn(b, 4, rows, 3), torch.randn(b, key_heads, columns, 3), torch.randn(b, key_heads, columns, 2)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_is_taken(way):
    profile, softmaxes = WAYS[way]
    calls = instructions(compiled(exported(attend, operands(*SIZES[0]), DIMS), backend="portable", _profile=profile))
    assert calls.count("aten::_softmax.out") == softmaxes
    assert ("aten::index_put_" in calls) == (way == "by blocks")


def test_causal_with_grouped_queries(check):
    calls = [operands(*size, key_heads=2) for size in SIZES]
    program = check(lambda *qkv: attend(*qkv, is_causal=True, enable_gqa=True), *calls, dims=DIMS).program
    assert "aten::bmm.out" in instructions(program)


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_gives_zeros(check, additive):
    def mask(b, rows, columns):
        visible = torch.rand(b, 4 if additive else 1, rows, columns) > 0.4
        visible[0, :, 0] = False
        return torch.where(visible, torch.randn(visible.shape), -torch.inf) if additive else visible

    calls = [(*operands(*size), mask(*size)) for size in SIZES]
    check(attend, *calls, dims=[*DIMS, {0: batch, 2: queries, 3: keys}])


def test_written_out_attention_with_repeated_keys_is_recognized(check):
    def model(q, k, v, hidden):
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        return (q @ k.mT / 3**0.5).masked_fill(hidden, -1e9).softmax(-1) @ v

    calls = [(*operands(*size, key_heads=2), torch.rand(size[0], 1, 1, size[2]) > 0.7) for size in SIZES]
    calls[0][3][0] = True
    dims = [*DIMS, {0: batch, 3: keys}]
    program = check(model, *calls, dims=dims, backends=["xnnpack"]).program
    assert not {"aten::bmm.out", "aten::expand_copy.out"} & set(instructions(program))
    seen = set()
    ptec.compile(exported(model, calls[0], dims), _listeners=[lambda _, f: seen.update(n.op for n in f.body.walk())])
    assert ops.ATTENTION in seen


LEAST = torch.finfo().min
FILLS = {
    "two fills": lambda s, future, padding: s.masked_fill(future, -1e9).masked_fill(padding, -1e9),
    "unequal fills": lambda s, future, padding: s.masked_fill(future, -1e12).masked_fill(padding, -1e9),
    "a fill, then a sum": lambda s, future, padding: torch.where(~future, s, LEAST) + padding * LEAST,
    "a sum, then a fill": lambda s, future, padding: (s + padding * -1e9).masked_fill(future, -1e9),
    "a small fill, scaled": lambda s, future, padding: s.masked_fill(future | padding, -3) / 2,
    "large scores": lambda s, future, padding: (s * 1e12).masked_fill(future | padding, -1e9),
}


@pytest.mark.parametrize("name", FILLS)
def test_filled_scores_are_gone(check, name):
    def model(q, k, v, future, padding):
        return FILLS[name](q @ k.mT, future, padding).softmax(-1) @ v

    def call(b, rows, columns):
        return *operands(b, rows, columns), torch.ones(rows, columns).triu(1).bool(), torch.arange(columns) < 2

    calls = [call(*size) for size in SIZES]
    if name != "a sum, then a fill" and name != "a fill, then a sum":
        calls.append(call(*SIZES[0]))
        calls[-1][1][:, :, :2] = torch.tensor([torch.nan, torch.inf, 1])
    check(model, *calls, dims=[*DIMS, {0: queries, 1: keys}, {0: keys}])


def test_layers_share_their_mask(check):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 4, 16, batch_first=True) for _ in range(2))

        def forward(self, x, padding):
            for layer in self.layers:
                x = layer(x, src_key_padding_mask=padding)
            return x

    calls = [(torch.randn(b, n, 8), torch.arange(n).repeat(b, 1) > 2) for b, _, n in SIZES]
    program = check(Encoder().eval(), *calls, dims=[{0: batch, 1: keys}] * 2, backends=["xnnpack"]).program
    assert instructions(program).count("aten::amax.out") == 1


def test_a_length_that_may_be_zero(check):
    calls = [torch.randn(4, n, 7) for n in (5, 0, 9, 1)]
    check(lambda x: (x @ x.mT / 8).softmax(-1) @ x, *calls, dims=[{1: Dim("n", max=9)}])


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.ones(2, 2, dtype=torch.bool).tril()}])
def test_a_huge_key_under_the_mask_stays_hidden(options, check):
    q, k, v = torch.ones(1, 1, 2, 4), torch.ones(1, 1, 2, 4), torch.arange(8.0).reshape(1, 1, 2, 4)
    k[:, :, 1] = 1e33
    check(lambda q, k, v: attend(q, k, v, **options), (q, k, v))
