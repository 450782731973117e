import torch

from tests.support import check


def test_an_empty_buffer_may_be_written():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("nothing", torch.zeros(0, 4))

        def forward(self, x):
            self.nothing.add_(x)
            return x + self.nothing.sum()

    check(Model(), torch.randn(4), torch.randn(4))
