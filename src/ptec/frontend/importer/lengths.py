"""Sizes that export spells so that they can be negative: to it, `x[2:]` has n - 2 elements even where n may be 1."""

from contextlib import suppress
from typing import Any

import torch
from torch._ops import OpOverload

from ptec.errors import UnsupportedError
from ptec.frontend.graphs import map_sizes
from ptec.frontend.importer.tracing import leaves
from ptec.frontend.symbolic import Symbols
from ptec.ir import Value
from ptec.shapes import Dim, Expr, lower, symbols_in


class Lengths:
    """Our spelling of each such size, for when the model passes it on as the size of another tensor."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._ours: dict[Expr, Dim] = {}

    def note(self, fakes: Any, results: Any) -> None:
        for fake, result in zip(leaves(fakes), leaves(results), strict=False):
            if isinstance(fake, torch.Tensor) and isinstance(result, Value) and not result.type.is_static:
                for size, ours in zip(fake.shape, result.shape, strict=False):
                    with suppress(UnsupportedError):
                        theirs = self._symbols.convert(size)
                        if lower(theirs) < 0 <= lower(ours) and symbols_in([ours]) <= theirs.symbols:
                            self._ours.setdefault(theirs, ours)

    def corrected(self, op: OpOverload, args: Any) -> Any:
        def correct(size: Any) -> Any:
            return self._ours.get(size, size) if isinstance(size, Expr) else size

        return map_sizes(op, args, correct) if self._ours else args
