"""Slices whose length export gets wrong at a small size: to it, `x[:1]` has one element even where `x` is empty.

The slice itself is right in the file. A length that Python has read from it is not.
"""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from ptec.frontend.capture.patches.size_tests import Point

_DEFAULTS = (0, None, None, 1)  # The axis, the start, the end and the step.


def _expr(number: Any) -> Any:
    number = number.meta["val"] if isinstance(number, fx.Node) else number
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.sympify(number)


def misjudged_at(node: fx.Node, example: Point) -> Iterator[Point]:
    """Small sizes at which a slice has another length than export says."""
    if node.target is not torch.ops.aten.slice.Tensor or "val" not in node.meta:
        return
    axis, *indices = node.args[1:] + _DEFAULTS[len(node.args) - 1 :]
    whole, part = (x.meta["val"].shape[axis] for x in (node.all_input_nodes[0], node))
    terms = list(map(_expr, (whole, part, *indices)))
    symbols = sorted({symbol for term in terms if term is not None for symbol in term.free_symbols}, key=str)
    if not symbols or not example.keys() >= set(symbols):  # Sizes from data cannot be chosen.
        return
    changes = [{symbol: value} for value in (1, 0) for symbol in symbols]
    for change in (*changes, dict.fromkeys(symbols, 1)):
        point = {**example, **change}
        values = {symbol: sympy.Integer(value) for symbol, value in point.items()}
        try:
            size, length, *ends = (term if term is None else int(term.xreplace(values)) for term in terms)
            is_right = size is None or len(range(size)[slice(*ends)]) == length
        except (TypeError, ValueError, ZeroDivisionError):  # Eager fails there too.
            continue
        if not is_right:
            yield point
