"""The kinds of numbers that inputs and weights are filled with."""

import torch


def _among(options, shape):
    return torch.tensor(options)[torch.randint(len(options), shape)]


def normal(shape):
    return torch.randn(shape)


def whole(shape):
    return torch.randint(-4, 10, shape).float()


def mask(shape):
    return (torch.rand(shape) < torch.rand(()) + 0.2).float()


def squares(shape):
    return torch.randint(0, 64, shape).float().square()


def constant_rows(shape):
    return (torch.randint(-20, 200, (*shape[:-1], 1)) / 4) + torch.zeros(shape)


def large_mean(shape):
    return torch.randint(-12, 13, shape) / 4 + _among([100.0, -250.0, 1000.0], ())


def signed_zeros(shape):
    return _among([0.0, -0.0, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5], shape)


def wide(shape):
    """Large enough to saturate activations, and to overflow `exp`."""
    return torch.randn(shape) * _among([1.0, 8.0, 100.0], shape)


def special(shape):
    return torch.where(torch.rand(shape) < 0.15, _among([torch.inf, -torch.inf, torch.nan], shape), whole(shape))


def small_normal(shape):
    return torch.randn(shape) * 0.6


def halves(shape):
    return torch.randint(-3, 4, shape) / 2


INPUTS = (*[normal] * 6, *[whole] * 3, mask, mask, squares, constant_rows, large_mean, signed_zeros, wide, special)
WEIGHTS = (small_normal, halves)
