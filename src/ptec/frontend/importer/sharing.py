"""Whether a call gives a view or a copy in eager. For `reshape` and `contiguous`, that depends on strides and sizes."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map

from ptec import shapes
from ptec.errors import UnsupportedError
from ptec.frontend.symbolic import Symbols
from ptec.shapes import Condition, Dim, Expr, all_of, any_of, equal, product

_RESHAPES = ("aten::reshape", "aten::reshape_as", "aten::flatten")
_COMPACTING = ("aten::contiguous", "aten::ravel")


def _example(value: Any) -> Any:
    """A recorded value as a plain number, or as a tensor with strides and no data."""
    if isinstance(value, torch.Tensor):
        size, stride = ([_example(n) for n in numbers] for numbers in (value.shape, value.stride()))
        return torch.empty_strided(size, stride, dtype=value.dtype, device="meta")
    if isinstance(value, torch.SymInt):
        expr, hint = value.node.expr, value.node.hint
        return int(expr.xreplace(dict.fromkeys(expr.free_symbols, 12)) if hint is None else hint)
    return torch.device("meta") if isinstance(value, torch.device) else value


def aliased_operands(node: torch.fx.Node) -> list[torch.fx.Node | None] | None:
    """For each result, the operand whose storage it shares in eager. None if that cannot be found out.

    Whether `reshape`, `contiguous` or `to` copies depends on strides, and a loaded program no longer records
    which tensors share storage. So the operator is run again, on tensors without data.
    """
    try:
        examples = {operand: tree_map(_example, operand.meta["val"]) for operand in node.all_input_nodes}
        args, kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda a: examples[a] if isinstance(a, torch.fx.Node) else _example(a)
        )
        results = tree_leaves(node.target(*args, **kwargs))  # type: ignore[operator]
    except (RuntimeError, KeyError, TypeError):
        return None
    owners = {x.untyped_storage()._cdata: operand for operand, x in examples.items() if isinstance(x, torch.Tensor)}
    return [owners.get(x.untyped_storage()._cdata) if isinstance(x, torch.Tensor) else None for x in results]


def _is_compact(sizes: Sequence[Dim], strides: Sequence[Dim]) -> Condition:
    in_place = (any_of(equal(size, 1), equal(strides[at], product(sizes[at + 1 :]))) for at, size in enumerate(sizes))
    condition: Condition = all_of(*in_place)
    return condition


def _can_be_viewed(sizes: Sequence[Dim], strides: Sequence[Dim], shape: Sequence[Dim]) -> Condition:
    """Neighbouring axes, not counting those of size 1, must be evenly spaced unless the new shape also parts them."""
    condition: Condition = True
    for inner in range(1, len(sizes)):
        is_parted = any_of(*(equal(product(sizes[inner:]), product(shape[at:])) for at in range(len(shape))))
        for outer in range(inner):
            are_neighbours = all_of(
                *(shapes.negate(equal(sizes[at], 1)) for at in (outer, inner)),
                *(equal(size, 1) for size in sizes[outer + 1 : inner]),
            )
            is_even = equal(strides[outer], strides[inner] * sizes[inner])
            condition = all_of(condition, any_of(shapes.negate(are_neighbours), is_even, is_parted))
    return condition


def _stride(stride: Any, symbols: Symbols) -> Any:
    """PyTorch writes max(1, n) for the sake of empty tensors, where sharing makes no difference."""

    def is_floored(expr: sympy.Basic) -> bool:
        return type(expr).__name__ == "Max" and len(expr.args) == 2 and expr.args[0] == 1

    if not isinstance(stride, torch.SymInt):
        return stride
    return symbols.convert(stride.node.expr.replace(is_floored, lambda expr: expr.args[1]))


def _shares(node: fx.Node, source: torch.Tensor, symbols: Symbols) -> Condition:
    sizes = symbols.type_of(source).shape
    strides = [_stride(stride, symbols) for stride in source.stride()]
    if node.target._schema.name in _RESHAPES:  # type: ignore[union-attr]
        return _can_be_viewed(sizes, strides, symbols.type_of(node.meta["val"]).shape)
    is_channels_last = node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d)
    order = [0, *range(2, source.ndim), 1] if is_channels_last else range(source.ndim)
    return _is_compact([sizes[axis] for axis in order], [strides[axis] for axis in order])


def sharing_condition(node: fx.Node, symbols: Symbols) -> Expr | None:
    """When the call gives a view of its first operand, if it does so at some sizes and not at others."""
    if node.target._schema.name not in _RESHAPES + _COMPACTING:  # type: ignore[union-attr]
        return None
    try:
        condition = _shares(node, node.all_input_nodes[0].meta["val"], symbols)
    except (UnsupportedError, KeyError):  # The strides are not known in terms of the sizes.
        return None
    positive = {s: shapes.symbol(s.text, 1, s.hi) for s in shapes.symbols_in([condition]) if s.lo == 0}
    varies = isinstance(shapes.substitute(condition, positive), Expr)
    return condition if varies and isinstance(condition, Expr) else None
