import pytest
import torch
from torch import linalg
from torch.export import Dim

import ptec
from tests.support import check, compiled, exported

BATCH = {0: Dim("batch", max=4)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_tall_wide_and_singular_systems():
    def model(a, known):
        singular = linalg.lstsq(a[..., [0, 1, 0]].mT, known[:, :3, 0], rcond=1e-4, driver="gelsd")
        broadcast = linalg.lstsq(a[:1], known)
        return tuple(broadcast), singular.solution, singular.rank, singular.singular_values

    calls = [(torch.randn(n, 5, 3), torch.randn(n, 5, 2)) for n in (4, 1)]
    check(model, *calls, dims=[BATCH, BATCH])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"driver": "gelsd"}, "residuals"), ({"rcond": 0.1}, "gelsd"), ({"driver": "gels"}, "gelsd")],
)
def test_refusals(options, message):
    with pytest.raises(ptec.PtecError, match=message):
        compiled(exported(lambda a, y: tuple(linalg.lstsq(a, y, **options)), [torch.randn(4, 2), torch.randn(4)]))
