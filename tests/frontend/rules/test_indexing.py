"""Scatters, bags, rearrangements and views of raw storage."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import ptec
from tests.support import check, compiled, exported

ROWS = {0: Dim("n", min=1, max=40)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("how", ["sum", "mean", "prod", "amax", "amin"])
def test_scatter_reductions(how):
    def model(x, index, source):
        both = [x.scatter_reduce(0, index, source, how, include_self=own) for own in (True, False)]
        return both, x.long().scatter_reduce(0, index, (source * 2).long(), how, include_self=False)

    calls = [(torch.randn(5, 3), torch.randint(4, (n, 3)), torch.randn(n, 3)) for n in (7, 40, 1)]
    check(model, *calls, dims=[None, ROWS, ROWS])


def test_writing_by_one_index():
    def model(x, index, rows):
        reduced = x.index_add(0, index, rows, alpha=2), x.index_reduce(0, index, rows, "amax", include_self=False)
        return reduced, x.index_fill(0, index - 5, 7), x.put(index - 3, rows[:, 0], accumulate=True), x.take(-index)

    calls = [(torch.randn(5, 3), torch.randint(4, (n,)), torch.randn(n, 3)) for n in (7, 40, 1)]
    check(model, *calls, dims=[None, ROWS, ROWS])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode):
    bag = torch.nn.EmbeddingBag(6, 4, mode=mode, padding_idx=2)
    calls = [(torch.randint(6, (n,)), torch.tensor(starts)) for n, starts in [(7, [0, 3, 3]), (40, [0, 1, 9, 39])]]
    check(bag, *calls, dims=[ROWS, {0: Dim("bags", max=8)}])
    check(bag, torch.randint(6, (3, 5)), torch.randint(6, (1, 5)), dims=[ROWS])


def test_the_training_results_of_a_bag_are_refused():
    example = torch.randn(6, 4), torch.tensor([1, 2, 3]), torch.tensor([0, 1])
    with pytest.raises(ptec.PtecError, match="only its first result"):
        compiled(exported(lambda *x: torch.embedding_bag(*x)[2], example))


def test_one_hot_checks_its_classes():
    method = check(lambda x: functional.one_hot(x, 4), torch.tensor([0, 3]), torch.tensor([2]), dims=[ROWS])
    with pytest.raises(RuntimeError):
        method(torch.tensor([4]))


def test_rearrangements():
    def model(x):
        moved = x.flip(0, 1), x.roll((2, -1), (0, 1)), x.roll(5), x.tril(-1), x.triu(2), x.tensor_split(2, 1)
        return moved, x.diagonal(1), torch.eye(x.shape[0]), torch.linspace(x[0, 0], 2, 7), x[:, 0].diag_embed()

    check(model, *(torch.randn(n, 5) for n in (7, 40, 4)), dims=[{0: Dim("n", min=4, max=40)}])


def test_writing_to_a_diagonal():
    def model(x):
        y = x * 2
        y.diagonal(-1).add_(1)
        return y, x.clone().fill_diagonal_(3)

    check(model, torch.randn(4, 4))


def test_as_strided_follows_the_layout_of_eager():
    def model(x):
        y = x + 1
        return y.as_strided((3, 4), (2, 1), 1), y.T.as_strided((2, 3), (1, 5)), y[1:].as_strided((2, 2), (3, 1))

    check(model, torch.randn(4, 5))


def test_as_strided_over_gaps_is_refused():
    with pytest.raises(ptec.PtecError, match=r"as_strided.*contiguous"):
        compiled(exported(lambda x: x[:, ::2].as_strided((2, 2), (1, 1)), (torch.randn(4, 6),)))


def test_integers_are_viewed_as_other_integers():
    words = torch.randint(-(2**31), 2**31, (3, 4), dtype=torch.int32)
    check(lambda x: [x.view(dtype) for dtype in (torch.uint8, torch.int16, torch.int64)], words)
    with pytest.raises(ptec.PtecError, match="bits of float32 as int32"):
        compiled(exported(lambda x: x.view(torch.int32), (torch.randn(4),)))


def test_a_slice_may_start_at_a_size():
    check(lambda x: torch.arange(12)[x.shape[0] :] * x[0], torch.randn(6), torch.randn(9), dims=[{0: Dim("n", max=9)}])


def test_masks():
    def model(x, source):
        mask = x > 0
        return x.masked_select(mask), x.masked_scatter(mask, source), torch.where(mask), mask.nonzero_static(size=4)

    calls = [(x, torch.randn(120)) for x in (torch.randn(5, 3), -torch.rand(2, 3), torch.rand(40, 3))]
    check(model, *calls, dims=[ROWS, None])


def test_a_selection_that_export_bounds_wrongly_is_refused():
    with pytest.raises(ptec.PtecError, match="expand it first"):
        compiled(exported(torch.masked_select, (torch.randn(3), torch.ones(2, 3, dtype=torch.bool))))


def test_an_embedding_with_a_largest_norm():
    table = torch.nn.Embedding(9, 4, max_norm=1.5).requires_grad_(False)
    check(table, *(torch.randint(9, (n,)) for n in (5, 1, 40)), dims=[ROWS])


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "padding_value": 2.0, "padding_side": "left"}])
def test_padding_sequences_of_any_lengths(options):
    calls = [(torch.randn(n, 2), torch.randn(m, 2)) for n, m in ((3, 5), (9, 2), (4, 4))]
    dims = [{0: Dim.DYNAMIC(max=9)}, {0: Dim.DYNAMIC(max=9)}]
    check(lambda *rows: torch.nn.utils.rnn.pad_sequence(list(rows), **options), *calls, dims=dims)
