import torch
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

from tests.support import Loaded, assert_same, check, compiled, exported, instructions

rows = Dim("rows", min=2, max=8)


def test_branches_hold_delegates_and_share_memory():
    class Choice(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.Sequential(nn.Linear(4, 500), nn.LayerNorm(500), nn.Linear(500, 3)) for _ in "ab")

        def forward(self, x):
            return torch.cond(x.mean() > 0, self.a, self.b, (x,))

    model, calls = Choice().eval(), (torch.rand(3, 4), -torch.rand(8, 4), torch.rand(2, 4))
    both = check(model, *calls, dims=[{0: rows}], backends=["xnnpack"]).program
    one = compiled(exported(model.a, calls[:1], [{0: rows}]))
    assert "aten::mm.out" in instructions(compiled(exported(model, calls[:1]), backend="portable"))
    assert "aten::mm.out" not in instructions(both)
    assert instructions(both).count("delegate") >= 4  # One on each side of each branch's norm.
    assert both._executable.methods[0].arenas[0] < 1.1 * one._executable.methods[0].arenas[0]


def test_branches_may_give_different_sizes():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x[:1].clone(), lambda x: torch.cat([x, x]), (x,)).exp()

    check(model, torch.rand(3, 2), -torch.rand(8, 2), torch.rand(2, 2), -torch.rand(2, 2), dims=[{0: rows}])


def test_nested_loops_with_trip_counts_from_data():
    def model(x, outer, inner):
        def row(i, x):
            def cell(j, y):
                return j + 1, torch.cond(j > i, lambda y: y.sin(), lambda y: y * 0.5 + x, (y,))

            return i + 1, torch.while_loop(lambda j, _: j < inner, cell, (torch.tensor(0), x))[1] + 1

        return torch.while_loop(lambda i, _: i < outer, row, (torch.tensor(0), x))

    counts = ((2, 3), (0, 3), (3, 0), (2, 3))
    calls = [(torch.randn(n, 2), *map(torch.tensor, c)) for n, c in zip((3, 8, 2, 5), counts, strict=True)]
    check(model, *calls, dims=[{0: rows}, None, None])


def test_carried_values_may_trade_places_and_be_numbers():
    def model(a, b):
        return torch.while_loop(
            lambda i, a, b: i < a.shape[0], lambda i, a, b: (i + 1, b.clone(), a.clone()), (0, a, b)
        )

    check(model, *((torch.randn(n), torch.randn(n)) for n in (3, 8, 2)), dims=[{0: rows}, {0: rows}])


def test_scan_in_reverse_along_an_inner_axis():
    def model(x, weight):
        def step(state, row):
            state = (state @ weight + row).tanh()
            return state, state * 2

        return scan(step, torch.zeros(2, 3), x, dim=1, reverse=True)

    check(model, *((torch.randn(2, n, 3), torch.randn(3, 3)) for n in (3, 8, 2)), dims=[{1: rows}, None])


def test_map_over_any_number_of_rows():
    def model(x, y):
        return map_rows(lambda row, y: (row @ y).relu(), x, y)

    y = torch.randn(3, 5)
    method = Loaded(compiled(exported(model, (torch.randn(4, 3), y), [{0: Dim("count", max=8)}, None])))
    for x in (torch.randn(count, 3) for count in (8, 0, 1)):
        assert_same(method(x, y), [(x @ y).relu()])


def test_no_grad_and_disabled_autocast_are_looked_through():
    def model(x):
        with torch.no_grad():
            x.mul_(2)
        with torch.autocast("cpu", enabled=False):
            return x + 1

    check(model, torch.randn(3), torch.randn(3))


def test_autocast_gives_eager_s_types():
    weight = torch.randn(5, 4)

    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return nn.functional.linear(x, weight).relu()

    check(model, torch.randn(3, 4), torch.randn(8, 4), dims=[{0: rows}], tolerance=1e-2)


def test_vmap_keeps_sizes_dynamic_and_state_in_place():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 3)
            self.register_buffer("total", torch.ones(3, 3))

        def forward(self, x):
            squares = torch.vmap(torch.outer)(*[self.gru(x)[0]] * 2)
            self.total.add_(squares.sum(0))
            return squares + self.total

    check(Model(), *(torch.randn(n, 4) for n in (3, 1, 8)), dims=[{0: Dim("rows", min=1, max=8)}])


def test_sizes_from_data_may_be_zero():
    def model(x, weight):
        kept = x[x[:, 0] > 0]
        return (kept @ weight).softmax(-1), kept.T @ kept, kept.sum(0), (kept @ kept.T).softmax(-1), kept.shape[0]

    calls = [(x, torch.randn(3, 2)) for x in (torch.randn(5, 3), -torch.rand(8, 3), torch.rand(8, 3))]
    check(model, *calls, dims=[{0: rows}, None])


def test_a_branch_may_change_state():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))

        @torch.no_grad()
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x, t: t.add_(x) + 1, lambda x, t: x * 2, (x, self.total)) + self.total

    check(Gated(), torch.rand(3), -torch.rand(3), torch.rand(3))


def test_a_recurrent_layer_in_a_branch():
    class Optional(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(3, 3)

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.gru(x)[0].clone(), lambda x: x * 2, (x,))

    with torch._dynamo.config.patch(allow_rnn=True):
        check(Optional(), torch.rand(5, 2, 3), -torch.rand(7, 2, 3), torch.rand(8, 2, 3), dims=[{0: rows}])


def test_a_decoder_that_stops_on_its_own_output():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.table, self.head = nn.GRUCell(4, 4), nn.Embedding(9, 4), nn.Linear(4, 9)

        def step(self, at, token, tokens, hidden):
            hidden = self.cell(self.table(token), hidden)
            token = self.head(hidden).argmax(-1)
            return at + 1, token, tokens.index_copy(0, at[None], token), hidden

        def forward(self, hidden):
            start = torch.tensor(0), torch.zeros(1).long(), torch.zeros(6).long(), hidden
            return torch.while_loop(lambda at, token, *_: (at < 6) & (token[0] != 1), self.step, start)[2]

    torch.manual_seed(0)
    check(Decoder(), torch.randn(1, 4), 3 * torch.randn(1, 4))
