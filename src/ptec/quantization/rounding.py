"""Choosing scales and codes, in the forms that XNNPACK takes: symmetric, with positive scales."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ptec.recipes import Format

_LEAST_SCALE = 1e-20  # Products with other scales must stay normal numbers.
_CHUNK_ELEMENTS = 1 << 16
_COLUMNS_AT_ONCE = 32


class Coded(NamedTuple):
    codes: Tensor  # int8, of the weight's shape.
    scales: Tensor  # [rows, groups]
    bits: int

    def rows(self, index: Tensor | slice) -> "Coded":
        return Coded(self.codes[index], self.scales[index], self.bits)

    def decoded(self) -> Tensor:
        groups = torch.unflatten(self.codes.flatten(1), 1, (self.scales.shape[1], -1))
        return groups.float().mul_(self.scales[..., None].float()).reshape(self.codes.shape)


def joined(parts: list[Coded]) -> Coded:
    return Coded(torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts]), parts[0].bits)


def _limits(format: Format) -> tuple[int, int]:
    """Not -128: some of XNNPACK's kernels for Arm add two products in 16 bits."""
    return (-127, 127) if format.bits == 8 else (-8, 7)


def _candidates(groups: Tensor, format: Format) -> Iterator[Tensor]:
    """From the scale that just holds each group, down to those that cut off its largest weights."""
    lo, hi = _limits(format)
    fitting = torch.maximum(groups.amax(2) / hi, groups.amin(2) / lo)
    for share in [1.0] if format.bits == 8 else torch.linspace(1.04, 0.8 if format.group else 0.55, 8).tolist():
        # XNNPACK holds the scales of groups in bfloat16.
        yield (fitting * share).clamp(min=_LEAST_SCALE).to(torch.bfloat16 if format.group else torch.float32)


def _best_scales(groups: Tensor, format: Format) -> Tensor:
    candidates = torch.stack(list(_candidates(groups, format)))
    if len(candidates) == 1:
        return candidates[0]
    errors = []
    for scales in candidates.float():
        steps = groups / scales[..., None]
        errors.append(steps.sub_(steps.round().clamp_(*_limits(format))).square_().sum(2) * scales.square())
    return candidates.gather(0, torch.stack(errors, -1).argmin(-1)[None])[0]


def _scales(weight: Tensor, format: Format) -> Tensor:
    groups = weight.flatten(1).unflatten(1, (-1, format.group or weight[0].numel()))
    return torch.cat([_best_scales(rows, format) for rows in groups.split(_CHUNK_ELEMENTS // weight[0].numel() + 1)])


def nearest(weight: Tensor, format: Format, least_scales: Tensor | None = None) -> Coded:
    scales = _scales(weight, format) if least_scales is None else _scales(weight, format).maximum(least_scales)
    steps = weight.reshape(*scales.shape, -1) / scales[..., None].float()
    return Coded(steps.round_().clamp_(*_limits(format)).to(torch.int8).reshape(weight.shape), scales, format.bits)


class Feedback:
    """GPTQ: columns are rounded in turn, and each makes up for the errors before it, as far as the inputs allow."""

    def __init__(self, gram: Tensor, damping: float) -> None:
        """`gram` is the sum of x xᵀ over the inputs. `damping`, a share of its diagonal, stands for unseen inputs."""
        self._order = gram.diag().argsort(stable=True)
        damped = gram[self._order][:, self._order]
        usual = max(float(gram.diag().median()), 1e-4 * float(gram.diag().mean()), 1e-30)
        damped.diagonal().add_(damping * usual)
        while (attempt := torch.linalg.cholesky_ex(damped)).info:  # Rounding has made it indefinite.
            damped.diagonal().mul_(1.01)
        self._factor: Tensor = attempt.L

    @property
    def remaining(self) -> float:
        """A row's squared error over the inputs, for each unit of mean squared rounding error."""
        return float(self._factor.diag().square().sum())

    def norm(self, rows: Tensor) -> Tensor:
        """Of what weights give for the inputs."""
        return (rows[:, self._order] @ self._factor).square().sum().sqrt()

    def solved(self, rows: Tensor) -> Tensor:
        """`rows` times the inverse of the damped Gram matrix."""
        return torch.cholesky_solve(rows.T[self._order], self._factor)[self._order.argsort()].T

    def rounded(self, weight: Tensor, format: Format) -> Coded:
        """The loudest channel goes first. Scales are fixed beforehand, so that groups stay contiguous."""
        (lo, hi), scales, order = _limits(format), _scales(weight, format), self._order.flip(0)
        shares = (self._factor / self._factor.diag()).T.flip(0, 1)  # Of each earlier column's error, for each column.
        steps = scales.float().T.contiguous()
        groups = (order // (format.group or len(order))).tolist()
        columns = weight.T[order].contiguous()
        errors, codes = torch.empty_like(columns), torch.empty(columns.shape, dtype=torch.int8)
        for start in range(0, len(order), _COLUMNS_AT_ONCE):
            block = slice(start, start + _COLUMNS_AT_ONCE)
            targets = torch.addmm(columns[block], shares[block, :start], errors[:start])
            for at, target in enumerate(targets, start):
                step = steps[groups[at]]
                code = torch.addmv(target, errors[start:at].T, shares[at, start:at]).div_(step)
                codes[at] = code.round_().clamp_(lo, hi)
                torch.addcmul(columns[at], code, step, value=-1, out=errors[at])
        return Coded(codes[order.argsort()].T.contiguous(), scales, format.bits)
