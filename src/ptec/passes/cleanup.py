"""Removing dead code and common subexpressions."""

from typing import Any

from ptec import ops
from ptec.ir import Block, Function, Node, Trait, Value
from ptec.ops.attributes import Guard
from ptec.ops.calls import KernelCall
from ptec.shapes import Expr, symbols_in


def _remove_dead(block: Block, needed: set[Expr]) -> bool:
    """Whether anything with an effect is left in the block. Adds the symbols that it uses to `needed`."""
    has_effect = False
    needed |= block.end.mentions()
    for node in reversed(list(block)):
        inner_effects = [_remove_dead(region, needed) for region in node.regions]
        # A range that is checked is the user's own check, and so is an effect.
        effect = node.has_effect or any(inner_effects) or node.op is ops.BIND
        is_needed = any(value.users for value in node.outputs) or (node.op is not ops.LOOP and needed & {*node.binds})
        if effect or is_needed:
            has_effect |= effect
            needed |= symbols_in((*node.attrs, *(value.shape for value in node.outputs)))
        else:
            node.erase()
    return has_effect


def remove_dead(function: Function) -> None:
    _remove_dead(function.body, set())


def _operand_key(value: Value) -> Any:
    return value.weight.identity if value.is_constant else value


def _key(node: Node) -> Any:
    # By text, since 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    attrs = node.attrs.condition if isinstance(node.attrs, Guard) else repr(node.attrs)
    kernel = node.attrs.kernel if isinstance(node.attrs, KernelCall) else None
    return node.op, tuple(map(_operand_key, node.inputs)), attrs, kernel, tuple(value.type for value in node.outputs)


def _merge(block: Block, seen: dict[Any, Node]) -> None:
    for node in block:
        for region in node.regions:
            _merge(region, dict(seen))
        if Trait.UNIQUE not in node.op.traits and (first := seen.setdefault(_key(node), node)) is not node:
            for old, new in zip(node.outputs, first.outputs, strict=True):
                old.replace_with(new)
            node.erase()


def merge_duplicates(function: Function) -> None:
    _merge(function.body, {})
