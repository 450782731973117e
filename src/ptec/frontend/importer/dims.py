"""The dynamic sizes of a method's inputs: a bounded symbol for each."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import sympy
import torch

from ptec import shapes
from ptec.errors import ShapeError
from ptec.frontend.symbolic import Symbols, range_of

# For each input, by name, and each of its axes: the largest size, or the smallest and the largest.
Bounds = Mapping[str, Mapping[int, int | tuple[int, int]]]


class _Axis(NamedTuple):
    input: str
    index: int  # type: ignore[assignment]
    size: sympy.Expr

    def __str__(self) -> str:
        return f"{self.input}.shape[{self.index}]"


def _given_ranges(bounds: Bounds, tensors: Mapping[str, torch.Tensor]) -> dict[tuple[str, int], tuple[Any, int]]:
    given: dict[tuple[str, int], tuple[int | None, int]] = {}
    for name, axes in bounds.items():
        if name not in tensors:
            raise ShapeError(f"`bounds` names the input {name!r}, but the tensor inputs are {', '.join(tensors)}.")
        if not isinstance(axes, Mapping):
            raise ShapeError(f"`bounds` must map each input's axes to sizes, as in {{{name!r}: {{0: 128}}}}.")
        shape = tensors[name].shape
        for axis, bound in axes.items():
            if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
                raise ShapeError(f"`bounds` names axis {axis!r} of {name}, which has {len(shape)} axes.")
            if isinstance(shape[axis], int):
                raise ShapeError(f"Axis {axis} of {name} was exported with the fixed size {shape[axis]}. "
                                 "Export the model again with a Dim for it.")  # fmt: skip
            match bound:
                case int(hi) if hi >= 1:
                    given[name, axis % len(shape)] = (None, hi)
                case (int(lo), int(hi)) if 0 <= lo <= hi:
                    given[name, axis % len(shape)] = (lo, hi)
                case _:
                    raise ShapeError(f"The bound of axis {axis} of {name} must be a size or a (min, max): {bound!r}.")
    return given


def _linear(axis: _Axis) -> tuple[int, int] | None:
    """(a, b), if the size is a * symbol + b."""
    if axis.size.is_Symbol:
        return 1, 0
    offset, term = axis.size.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    return (int(scale), int(offset)) if symbol.is_Symbol and scale > 0 else None


def _symbol_range(axes: list[_Axis], symbols: Symbols, given: dict[tuple[str, int], Any]) -> tuple[int, Any]:
    def of_symbol(axis: _Axis, lo: Any, hi: Any) -> tuple[int, Any]:
        scale, offset = _linear(axis) or (1, 0)
        least = max(0, shapes.ceil_div(max(lo, 0) - offset, scale))
        return least, hi if math.isinf(hi) else (hi - offset) // scale

    first = axes[0]
    lo, hi = of_symbol(first, *range_of(symbols.ranges[first.size])) if first.size in symbols.ranges else (0, math.inf)
    for axis in axes:
        if bound := given.get((axis.input, axis.index)):
            least, most = of_symbol(axis, bound[0] or 0, bound[1])
            if bound[0] is not None:
                # Export reports a minimum of 2 when it was told none, so that one may be lowered.
                lo = least if lo <= 2 else max(lo, least)
            hi = min(hi, most)
    if lo > hi:
        raise ShapeError(f"The bounds given for {first} leave it no size: the model needs at least {lo}.")
    return lo, hi


def _dim_name(tensor: Any, symbol: sympy.Symbol) -> str | None:
    """What the user called the Dim. A saved program no longer knows."""
    env = tensor.fake_mode.shape_env
    names = (
        env.source_name_to_debug_name.get(source.name, source.name) for source in env.var_to_sources.get(symbol, ())
    )
    return next((name for name in names if name.isidentifier() and name != symbol.name), None)


def declare_dims(tensors: Mapping[str, torch.Tensor], symbols: Symbols, bounds: Bounds) -> None:
    """Makes the inputs' symbols known. Raises ShapeError if one has no upper bound."""
    given = _given_ranges(bounds, tensors)
    by_symbol: dict[sympy.Symbol, list[_Axis]] = {}
    for name, tensor in tensors.items():
        for index, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and _linear(axis := _Axis(name, index, size.node.expr)):
                by_symbol.setdefault(next(iter(axis.size.free_symbols)), []).append(axis)
    unbounded = []
    for symbol, axes in by_symbol.items():
        axes.sort(key=lambda axis: not axis.size.is_Symbol)
        lo, hi = _symbol_range(axes, symbols, given)
        scale, offset = _linear(axes[0]) or (1, 0)
        name = f"({axes[0]} - {offset})" if offset else str(axes[0])
        name = _dim_name(tensors[axes[0].input], symbol) or (name if scale == 1 else f"({name} / {scale})")
        symbols.known[symbol] = shapes.symbol(name, lo, hi)
        if math.isinf(hi):
            unbounded.append(axes[0])
    if unbounded:
        first = unbounded[0]
        raise ShapeError(
            f"No upper bound for {', '.join(f'axis {a.index} of input {a.input!r}' for a in unbounded)}. "
            "ExecuTorch plans its memory ahead, so every dynamic size needs one. Export with "
            f'{{{first.index}: Dim("name", max=...)}} for {first.input}, or bound the exported program: '
            f"bounds={{{first.input!r}: {{{first.index}: 128}}}}, or --bound {first.input}:{first.index}=128."
        )
