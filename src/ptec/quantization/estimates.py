"""What each form would cost each matrix: its rounding error over the inputs, times how much its results matter."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ptec.quantization import inputs
from ptec.quantization.allocation import Option
from ptec.quantization.matrices import Group, Matrix
from ptec.quantization.mixing import Mixing, balancing
from ptec.quantization.rounding import Feedback, chunks, rounding_share, some_rows
from ptec.quantization.sensitivity import Sensitivity
from ptec.recipes import Format

_ROUNDING_NOISE = (6.5 / 255) ** 2 / 12  # Of an input that is rounded to 8 bits, as a share of its mean square.

# For each matrix, from the smallest. The last two are 8 bits and float32.
Options = dict[Matrix, list[Option]]


class Basis(NamedTuple):
    mixing: Mixing
    # A table is read before any other layer is rounded, so its statistics are kept from the float model.
    feedback: Feedback | None


def _priced(matrix: Matrix, energies: Tensor, unit: Mapping[Format, float]) -> list[Option]:
    """From each row's energy, and each format's loss for a unit of it."""

    def loss(format: Format) -> float:
        wide, rest = energies[: format.wide_rows], energies[format.wide_rows :]
        return float(wide.sum()) * unit[Format(8)] + float(rest.sum()) * unit[format]

    options = [Option(format, matrix.size(format), loss(format)) for format in matrix.formats]
    return [*options, Option(None, matrix.size(None), 0.0)]


def _column_squares(weight: Tensor, shares: Tensor) -> Tensor:
    parts = chunks(weight)
    pairs = zip(shares.split([len(part) for part in parts]), parts, strict=True)
    return torch.stack([own @ part.square() for own, part in pairs]).sum(0)


def of_filter(matrix: Matrix, found: Sensitivity) -> list[Option]:
    return _priced(matrix, torch.ones(1), {Format(8): found.filter_loss})


def of_group(group: Group, seen: Sequence[inputs.Seen], found: Sensitivity) -> tuple[Basis, Options]:
    rows, width = [x.rows for x in seen], group[0].width
    gram = torch.zeros(width, width, dtype=torch.float32) if found.lookups is None else found.lookups.clone()
    if seen:
        gram += inputs.correlation(rows, rows, inputs.emphasis(seen, found))
    is_seen = bool(gram.nan_to_num_(0, 0, 0).any())
    columns = torch.stack([_column_squares(matrix.tensor(), found.shares(matrix)) for matrix in group]).sum(0)
    mixing = balancing(gram.diag() if is_seen else torch.ones_like(columns), columns)
    feedback = Feedback(mixing.of_gram(gram), sum(map(len, rows)))
    noise, options = _ROUNDING_NOISE * float(gram.diag() @ mixing.gains.square()), {}
    for matrix in group:
        weight = matrix.tensor()
        squares = torch.cat([(part / mixing.gains).square().mean(1) for part in chunks(weight)])
        tried = mixing.of_weights(some_rows(weight))
        unit = {format: rounding_share(tried, format) * feedback.remaining + noise for format in matrix.formats}
        options[matrix] = _priced(matrix, found.shares(matrix) * squares * is_seen, unit)
    return Basis(mixing, feedback if any(matrix.is_table for matrix in group) else None), options


def of_unseen(options: Options) -> Options:
    """Samples say nothing of a layer that none of them reaches, so it counts as one of the more sensitive."""
    known = sorted(wide.loss / exact.size for *_, wide, exact in options.values() if wide.loss > 0)
    usual, guessed = known[len(known) * 3 // 4] if known else 1.0, {}
    for matrix, (*_, wide, exact) in options.items():
        if not wide.loss > 0:
            tried = some_rows(matrix.tensor())
            unit = {format: rounding_share(tried, format) + _ROUNDING_NOISE for format in matrix.formats}
            energies = torch.full([matrix.rows], usual * exact.size / unit[Format(8)] / matrix.rows)
            guessed[matrix] = _priced(matrix, energies, unit)
    return guessed
