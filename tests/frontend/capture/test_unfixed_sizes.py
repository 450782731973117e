"""Functions in which plain export would fix a dynamic size."""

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


MODELS = {
    "max_pool1d": lambda x: (torch.nn.MaxPool1d(3, 2, 1)(x), torch.max_pool1d(x[0], (2,), ceil_mode=True)),
    "windows": lambda x: (torch.hann_window(x.size(2)), torch.hamming_window(x.size(0), periodic=False)),
    "one_hot": lambda x: functional.one_hot(x.argmax(-1), num_classes=x.size(2)),
    "take_along_dim": lambda x: (x.take_along_dim(x.argsort() - 3, -1), torch.take_along_dim(x, x[:, :1].argsort(), 2)),
    "covariance": lambda x: (
        torch.corrcoef(x[0]),
        x[0, 0].cov(correction=0),
        torch.cov(x[0], fweights=(x[0, 0] > 0) + 1, aweights=x[0, 1].abs()),
    ),
    "affine_grid": lambda x: (
        functional.affine_grid(x[:, :2, :3], (x.size(0), 1, x.size(0), x.size(2)), align_corners=True),
        functional.affine_grid(x[:, :3, :4], (x.size(0), 1, 2, 3, x.size(2)), align_corners=False),
    ),
}


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("name", MODELS)
def test_the_size_stays_dynamic(name):
    torch.manual_seed(0)
    calls = [torch.randn(batch, 3, length) for batch, length in ((2, 8), (4, 21), (1, 6))]
    check(MODELS[name], *calls, dims=[{0: Dim("batch", max=4), 2: Dim("length", min=6, max=21)}], backends=["xnnpack"])
