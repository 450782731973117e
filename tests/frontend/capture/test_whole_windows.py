import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from ptec.errors import ShapeError
from tests.support import check, exported

PLANE = [{2: Dim("height", min=2, max=8), 3: Dim("width", min=2, max=8)}]


def test_a_window_as_large_as_the_image():
    def model(x):
        return functional.avg_pool2d(x, x.shape[2:]), functional.max_pool2d(x, (x.size(2), x.size(3)), stride=1)

    check(model, torch.randn(1, 2, 4, 5), torch.randn(1, 2, 8, 2), dims=PLANE)


@pytest.mark.parametrize(
    "model",
    [lambda x: functional.max_pool2d(x, x.size(2)), lambda x: functional.max_pool2d(x, x.shape[2:], padding=1)],
)
def test_any_other_dynamic_window_is_refused(model):
    with pytest.raises(ShapeError):
        exported(model, [torch.randn(1, 2, 4, 5)], PLANE)
