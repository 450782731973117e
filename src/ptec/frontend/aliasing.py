"""Mutation as values: a write to a view becomes a new value of its base."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ptec import ops
from ptec.ir import Node, Value
from ptec.ops import Builder, inverse


class Variable:
    """A tensor of the traced program. Its value changes when it, or another view of its storage, is written."""

    def __init__(self, value: Value, parent: Variable | None = None, view: Callable[[Value], Value] | None = None):
        self._value, self._parent, self._view = value, parent, view
        self.root: Variable = parent.root if parent else self
        self.version: int = parent.root.version if parent else 0

    def read(self) -> Value:
        if self._parent and self._view and self.version != self.root.version:
            self._value, self.version = self._view(self._parent.read()), self.root.version
        return self._value

    def write(self, b: Builder, value: Value) -> None:
        value = b.conform(b.cast(value, self._value.dtype), self._value.shape)
        if self._parent and self._view:
            self._parent.write(b, _scatter(b, self._parent.read(), self._view, value))
        else:
            self.version += 1
        self._value, self.version = value, self.root.version


def _scatter(b: Builder, base: Value, view: Callable[[Value], Value], update: Value) -> Value:
    """`base`, with the elements that `view` picks replaced by `update`."""
    probe = b.empty(base.shape, base.dtype)
    steps: list[Node] = []
    value = view(probe)
    while step := value.made_by(ops.RESHAPE, ops.PERMUTE, ops.SLICE):
        steps.insert(0, step)
        value = step.inputs[0]
    if value is probe:
        return _undo(b, base, steps, update)
    # Any other view is applied to the positions themselves.
    positions = view(b.reshape(b.arange(base.numel), base.shape))
    flat, index, values = (b.reshape(x, [x.numel]) for x in (base, positions, update))
    return b.reshape(b.put(flat, 0, index, values), base.shape)


def _undo(b: Builder, base: Value, steps: list[Node], update: Value) -> Value:
    if not steps:
        return update
    step, *rest = steps
    inner = _undo(b, b.build(step.op, base, **step.attrs), rest, update)
    if step.op is ops.SLICE:
        return b.write_slice(base, inner, step["axis"], step["start"], step["step"])
    return b.permute(inner, inverse(step["order"])) if step.op is ops.PERMUTE else b.reshape(inner, base.shape)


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
