import torch
from torch.export import Dim

from tests.support import check


def test_matrices_of_any_size_in_one_batch():
    torch.manual_seed(0)
    turns = torch.randn(4, 3, 3)
    mixed = (turns - turns.mT) * torch.tensor([0, 1e-3, 1, 40])[:, None, None]
    calls = [torch.randn(2, 3, 3), mixed, torch.full((1, 3, 3), torch.nan), torch.empty(0, 3, 3)]
    check(torch.linalg.matrix_exp, *calls, dims=[{0: Dim("batch", max=4)}])


def test_one_matrix_in_float64():
    check(torch.matrix_exp, torch.tensor([[1.0, 7.0], [-2.0, 0.5]], dtype=torch.float64), tolerance=1e-12)
