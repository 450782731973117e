"""What a group of layers reads in all samples."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ptec import ops
from ptec.ir import Node, Value
from ptec.quantization import products
from ptec.quantization.matrices import Group
from ptec.quantization.sensitivity import Sensitivity, emphases
from ptec.quantization.tape import Methods, Tape

_ROWS_AT_ONCE = 1024


class Seen(NamedTuple):
    """One reading of an input."""

    rows: Tensor
    key: tuple[int, Value]  # The sample and the input.
    time: int


def _note(seen: list[Tensor], *operands: Tensor) -> Tensor:
    seen.append(operands[0])
    return products.linear(*operands)


def _readings(methods: Methods, tape: Tape, layer: Node) -> list[Tensor]:
    if layer in methods.reads:
        return tape.operands(layer, 0)
    seen: list[Tensor] = []
    tape.rehearse(methods.owners[layer], {layer: partial(_note, seen)})
    return seen


def gather(methods: Methods, tapes: Sequence[Tape], group: Group) -> list[Seen]:
    """Brings each tape up to the group's layers."""
    layers: dict[Value, Node] = {}
    for use in (use for matrix in group for use in matrix.uses if use.op is ops.LINEAR):
        layers.setdefault(use.inputs[0], use)
    return [
        Seen(x.reshape(-1, group[0].width), (sample, value), time)
        for sample, tape in enumerate(tapes)
        for value, layer in layers.items()
        for time, x in enumerate(_readings(methods, tape, layer))
    ]


def emphasis(seen: Sequence[Seen], sensitivity: Sensitivity) -> Tensor:
    """A factor for each of all the rows. Rows without a measured gradient take the mean."""
    gradients = []
    for rows, key, time in seen:
        known = sensitivity.rows.get(key, [])[time : time + 1]
        gradients.append(known[0] if known and len(known[0]) == len(rows) else rows.new_full([len(rows)], torch.nan))
    squares, norms = torch.cat(gradients), torch.cat([x.rows.square().sum(1) for x in seen])
    usual = float(squares.nanmean())
    return emphases(squares.nan_to_num(usual) if usual > 0 else 1 / norms / len(norms), norms)


def _columns(parts: Sequence[Tensor], factors: Tensor) -> Iterator[Tensor]:
    """The rows of all parts, each times its factor, as the columns of a few matrices."""
    start, batch = 0, []
    for at, part in enumerate(parts, 1):
        batch.append(part)
        if (count := sum(map(len, batch))) >= _ROWS_AT_ONCE or at == len(parts):
            yield (torch.cat(batch) * factors[start : start + count, None]).nan_to_num_(0, 0, 0).T.contiguous()
            start, batch = start + count, []


def correlation(left: Sequence[Tensor], right: Sequence[Tensor], factors: Tensor) -> Tensor:
    """The sum of l rᵀ over pairs of rows, each times its factor."""
    total = left[0].new_zeros(left[0].shape[1], right[0].shape[1])
    others = None if left is right else _columns(right, factors)
    for columns in _columns(left, factors):
        total += products.product(columns, next(others) if others else columns)
    return total
