"""The grid that suits the numbers which a tensor takes in all samples."""

import torch
from torch import Tensor

from ptec.dtypes import DType
from ptec.ops.quantized import Grid
from ptec.quantization import fills

_PATTERNS = 1 << 16
_NORM = 2.4  # Over 2, since the few large numbers that clipping changes matter more than their squares say.
_LEAST_SPAN = 1e-6


class Histogram:
    """Numbers are counted by their bfloat16 bits, which needs no range beforehand."""

    def __init__(self) -> None:
        self._counts = torch.zeros(_PATTERNS, dtype=torch.int64)

    def add(self, x: Tensor) -> None:
        bits = x.bfloat16().flatten().view(torch.int16).int() + _PATTERNS // 2
        self._counts += bits.bincount(minlength=_PATTERNS)

    def grid(self) -> Grid | None:
        """The one with the least error. None if no number was seen, or one that is not finite, or a mask's fill."""
        seen = self._counts.nonzero()[:, 0]
        numbers = (seen - _PATTERNS // 2).short().view(torch.bfloat16).double()
        if not len(seen) or not numbers.isfinite().all():
            return None
        counts = self._counts[seen].double()
        if fills.first_octave(fills.by_octave(numbers, counts)):
            return None

        def error(lo: float, hi: float) -> float:
            step = (hi - lo) / 255
            rounding = numbers.abs().clamp(max=step / 2 / (_NORM + 1) ** (1 / _NORM))
            return float((rounding + (numbers - numbers.clamp(lo, hi)).abs()).pow(_NORM) @ counts)

        shares = (0.95 ** torch.arange(40)).tolist()
        least, most = min(float(numbers.min()), 0), max(float(numbers.max()), 0)
        hi = min((most * share for share in shares), key=lambda hi: error(least, hi))
        lo = min((least * share for share in shares), key=lambda lo: error(lo, hi))
        scale = float(torch.tensor(max(hi - lo, _LEAST_SPAN) / 255, dtype=torch.float32))
        return Grid(scale, -128 - round(lo / scale), DType.int8)
