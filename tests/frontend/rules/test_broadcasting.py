"""A slice such as `a[:1]` of a dynamic axis has the size min(1, n), which must broadcast as a 1 does."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from tests.support import Loaded, check, compiled, exported

BATCH = {0: Dim("batch", max=4)}


def _written(a, b):
    b = b.clone()
    b[:] = a[-1:]
    return b


MODELS = {
    "elementwise": lambda a, b: (a[:1] + b, b * a[-1:], torch.where(a[:1] > 0, b, a[-1:]), a[:1] - a[-1:]),
    "products": lambda a, b: (a[:1] @ b, b @ a[-1:], torch.einsum("...ij,...jk->...ik", a[:1], b)),
    "attention": lambda a, b: functional.scaled_dot_product_attention(b, a[:1], a[-1:], a[:1]),
    "distances": lambda a, b: torch.cdist(a[:1], b),
    "indexing": lambda a, b: (b.masked_select(a[:1] > 0), b[b[:, 0, 0].argsort(), a[:1, 0].argmax(-1)]),
    "writing": _written,
}


@pytest.mark.parametrize("name", MODELS)
def test_the_first_row_meets_all_rows(name):
    torch.manual_seed(0)
    check(MODELS[name], *[(torch.randn(n, 3, 3), torch.randn(n, 3, 3)) for n in (2, 4, 1)], dims=[BATCH, BATCH])


def test_an_empty_batch_gives_an_empty_result():
    check(lambda a: (a[:1] + a, a[:1] @ a), *(torch.randn(n, 3, 3) for n in (2, 0, 4)), dims=[BATCH])


def test_an_empty_slice_is_not_broadcast():
    dims = [BATCH, {0: Dim("rows", max=4)}]
    method = Loaded(compiled(exported(lambda a, b: a[:1] + b, [torch.ones(2, 3), torch.ones(3, 3)], dims)))
    with pytest.raises(RuntimeError):
        method(torch.ones(0, 3), torch.ones(3, 3))
