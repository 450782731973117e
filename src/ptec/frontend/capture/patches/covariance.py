"""`cov` and `corrcoef`, whose own code reads tensors' values, which export cannot follow."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from ptec.frontend.capture.patches.overrides import Override, overriding


def _covariance(input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    x = input[None] if input.dim() == 1 else input
    weights = x.new_ones(x.shape[1])
    for given in (fweights, aweights):
        if given is not None:
            torch._assert_async((given >= 0).all(), "the weights of a covariance cannot be negative")
            weights = weights * given.to(x.dtype)
    total = weights.sum()
    if fweights is not None or aweights is not None:
        torch._assert_async(total != 0, "the weights of a covariance cannot sum to zero")
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = x - (x * weights).sum(1, keepdim=True) / total
    return (centred @ (centred * weights).T / (total - lost).clamp(min=0)).squeeze()


def _correlation(input: Tensor) -> Tensor:
    covariance = _covariance(input)
    if not covariance.dim():
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


def _applies(input: Tensor, **_: Any) -> bool:
    return is_fake(input) and input.is_floating_point() and input.dim() in (1, 2)


def traced_covariance() -> AbstractContextManager[Any]:
    ours = {"cov": _covariance, "corrcoef": _correlation}
    return overriding(
        {getattr(owner, name): Override(_applies, ours[name]) for name in ours for owner in (torch, Tensor)}
    )
