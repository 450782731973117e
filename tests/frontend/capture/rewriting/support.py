import warnings

import pytest
import torch
from torch.export import Dim

import ptec
from ptec.errors import PtecWarning
from tests.support import check, exported

ROWS = Dim("rows", min=1, max=12)


def rows(*counts, width=3):
    """Calls whose data differs in sign and scale, so that tests on it go both ways."""
    generator = torch.Generator().manual_seed(0)
    scales = (1, -3, 0.1, 4)
    return [(torch.randn(n, width, generator=generator) + 0.4) * scales[at % 4] for at, n in enumerate(counts)]


def agrees(model, *calls, dims=({0: ROWS},), **options):
    """Without a warning, by default on inputs of 1 to 12 rows."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        return check(model, *(calls or rows(4, 12, 1, 7, 2, 5)), dims=dims, **options)


def refusal(model, example=None, dims=({0: ROWS},)):
    with pytest.raises(ptec.PtecError) as caught:
        ptec.compile(exported(model, example or rows(4), dims))
    return str(caught.value)
