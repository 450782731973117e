"""Choosing scales and codes, in the forms that XNNPACK takes: symmetric, with positive scales."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ptec.recipes import Format

GROUPS = (32, 64)  # Each divides the next.
_LEAST_SCALE = 1e-20  # Products with other scales must stay normal numbers.
_CACHED_ELEMENTS = 1 << 16
_CHUNK_ELEMENTS = 1 << 22
_TRIED_ROWS = 64
_DAMPING = 2.5  # With as many inputs as channels, as a multiple of the usual channel's energy.
_LEAST_DAMPING = 0.1
_COLUMNS_AT_ONCE = 32
_GROUP_SHARES = torch.linspace(1.1, 0.8, 16).tolist()
_ROW_SHARES = torch.linspace(1.0, 0.55, 12).tolist()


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
    """With the bits and the groups of the last part. Those before it may have 8 bits and a scale for each row."""
    scales = [part.scales.expand(-1, parts[-1].scales.shape[1]) for part in parts]
    return Coded(torch.cat([part.codes for part in parts]), torch.cat(scales), parts[-1].bits)


def _limits(format: Format) -> tuple[int, int]:
    """Not -128: some of XNNPACK's kernels for Arm add two products in 16 bits."""
    return (-127, 127) if format.bits == 8 else (-8, 7)


def _candidates(groups: Tensor, format: Format) -> Iterator[Tensor]:
    """From the scale that just holds each group, down to those that cut off its largest weights."""
    lo, hi = _limits(format)
    fitting = torch.maximum(groups.amax(2) / hi, groups.amin(2) / lo)
    for share in [1.0] if format.bits == 8 else (_GROUP_SHARES if format.group else _ROW_SHARES):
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
    return torch.cat([_best_scales(rows, format) for rows in groups.split(_CACHED_ELEMENTS // weight[0].numel() + 1)])


def nearest(weight: Tensor, format: Format, least_scales: Tensor | None = None) -> Coded:
    scales = _scales(weight, format) if least_scales is None else _scales(weight, format).maximum(least_scales)
    steps = weight.reshape(*scales.shape, -1) / scales[..., None].float()
    return Coded(steps.round_().clamp_(*_limits(format)).to(torch.int8).reshape(weight.shape), scales, format.bits)


def chunks(weight: Tensor) -> Sequence[Tensor]:
    """Some rows at a time, so that no whole copy of a large table is made."""
    return torch.split(weight, _CHUNK_ELEMENTS // weight[0].numel() + 1)


def some_rows(weight: Tensor) -> Tensor:
    return weight[:: len(weight) // _TRIED_ROWS + 1]


def rounding_share(weight: Tensor, format: Format) -> float:
    """The squared error of rounding a row to the nearest, as a share of its squared weights."""
    errors = (nearest(weight, format).decoded() - weight).flatten(1).square().sum(1)
    return float((errors / weight.flatten(1).square().sum(1).clamp(min=1e-30)).mean())


def _quietest_first(energies: Tensor) -> Tensor:
    """An order of the channels that keeps each group together, whatever its size."""
    order = energies.argsort(stable=True)
    for size in (size for size in GROUPS if len(energies) % size == 0):
        sums = energies.reshape(-1, size).sum(1)
        ranks = sums.argsort(stable=True).argsort()
        order = order[ranks[order // size].argsort(stable=True)]
    return order


def _in_turn(
    columns: Tensor, targets: Tensor, shares: Tensor, costs: Tensor, scales: Tensor, format: Format
) -> tuple[Tensor, Tensor]:
    """For each of the [tries, rows] scales: the codes, as [columns, tries, rows], and what they lose."""
    lo, hi = _limits(format)
    wanted = targets[:, None].repeat(1, len(scales), 1)
    codes, errors, flat = torch.empty_like(wanted), torch.empty_like(wanted), wanted.flatten(1)
    for at in range(len(columns)):
        flat[at].addmv_(errors[:at].flatten(1).T, shares[at, :at])
        torch.div(wanted[at], scales, out=codes[at]).round_().clamp_(lo, hi)
        torch.addcmul(columns[at], codes[at], scales, value=-1, out=errors[at])
    losses = costs @ wanted.addcmul_(codes, scales, value=-1).square_().flatten(1)
    return codes, losses.reshape(scales.shape)


class Feedback:
    """GPTQ: columns are rounded in turn, and each makes up for the errors before it, as far as the inputs allow."""

    def __init__(self, gram: Tensor, count: int) -> None:
        """`gram` is the sum of x xᵀ over `count` inputs. The fewer they are, the more it rounds to the nearest."""
        self._order = _quietest_first(gram.diag())
        damped = gram[self._order][:, self._order].nan_to_num_(0, 0, 0)
        usual = max(float(damped.diag().median()), 1e-4 * float(damped.diag().mean()), 1e-30)
        damping = usual * max(_LEAST_DAMPING, _DAMPING * len(gram) / max(count, 1))
        damped.diagonal().add_(damping)
        while (attempt := torch.linalg.cholesky_ex(damped)).info:  # Rounding has made it indefinite.
            damped.diagonal().add_(damping := 4 * damping)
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
        """The loudest channels go first. Each group is rounded with several scales in its turn, and keeps the best."""
        order, step = self._order.flip(0), format.group or _COLUMNS_AT_ONCE
        shares = (self._factor / self._factor.diag()).T.flip(0, 1)  # Of each earlier column's error, for each column.
        costs = self._factor.diag().square().flip(0)
        columns = weight.T[order].contiguous()
        errors, codes = torch.empty_like(columns), torch.empty(columns.shape, dtype=torch.int8)
        fixed, scales = None if format.group else _scales(weight, format).T, []
        for start in range(0, len(order), step):
            block = slice(start, start + step)
            targets = torch.addmm(columns[block], shares[block, :start], errors[:start])
            tried = torch.stack(list(_candidates(targets.T[:, None], format)))[..., 0] if fixed is None else fixed
            found, losses = _in_turn(columns[block], targets, shares[block, block], costs[block], tried.float(), format)
            best = losses.T.contiguous().argmin(1)[None]
            scales.append(tried.gather(0, best)[0])
            codes[block] = found.gather(1, best.expand(len(found), 1, -1))[:, 0]
            errors[block] = columns[block] - codes[block] * scales[-1].float()
        in_place = order[:: format.group or len(order)].argsort()
        return Coded(codes[order.argsort()].T.contiguous(), torch.stack(scales, 1)[:, in_place], format.bits)
