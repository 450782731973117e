"""The meaning of a node on real tensors, with its regions and the symbols that it binds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ptec import ops, shapes
from ptec.errors import PtecError, UnsupportedError
from ptec.ir import Block, Node, Value
from ptec.ops.quantized import DECODE, DEQUANTIZE, split_into_blocks
from ptec.quantization import products
from ptec.shapes import Expr

Symbols = dict[Expr, Any]
# What to compute in place of some nodes, from their operands and their attributes by keyword.
Overrides = Mapping[Node, Callable[..., Tensor]]


def _decode(codes: Tensor, scales: Tensor, zeros: Tensor | None = None, **_: int) -> Tensor:
    split, spread = (list(map(shapes.upper, shape)) for shape in split_into_blocks(codes.shape, scales.shape))
    blocks = codes.float().reshape(split) - (0 if zeros is None else zeros.reshape(spread))
    return (blocks * scales.reshape(spread)).reshape(codes.shape)


_MEANINGS: dict[Any, Callable[..., Any]] = {
    ops.LINEAR: products.linear,
    DECODE: _decode,
    DEQUANTIZE: lambda codes, *, grid: grid.number(codes.float()),
}


def meaning(node: Node) -> Callable[..., Any]:
    if (call := node.matching(ops.OPAQUE_KERNEL)) and call.attrs.kernel.functional:
        return ops.KERNEL.evaluate  # type: ignore[return-value]
    if found := _MEANINGS.get(node.op, node.op.evaluate):
        return found
    name = call.attrs.kernel.name if call else node.op.name
    raise UnsupportedError(
        f'Cannot run the model on samples: {name} {node.origin} runs only in a file. Use quantize="int8" or "8da4w", '
        "which need no samples."
    )


def _concrete(attribute: Any, symbols: Symbols) -> Any:
    if isinstance(attribute, Expr):
        return symbols[attribute] if attribute.op == "symbol" else shapes.evaluate(attribute, symbols)
    if not isinstance(attribute, tuple) or not shapes.symbols_in(attribute):
        return attribute
    return tuple(_concrete(part, symbols) for part in attribute)


def _bind_sizes(node: Node, results: Sequence[Tensor], symbols: Symbols) -> None:
    for value, tensor in zip(node.outputs, results, strict=True):
        symbols.update(
            (dim, size)
            for dim, size in zip(value.shape, tensor.shape, strict=True)
            if isinstance(dim, Expr) and dim in node.binds
        )


def _bind_number(node: Node, number: Any, symbols: Symbols) -> None:
    [symbol] = node.binds
    if symbol.kind is int and not symbol.lo <= number <= symbol.hi:
        raise PtecError(f"{number} is not from {symbol.lo} to {symbol.hi} {node.origin}")
    symbols[symbol] = number


def _run_block(block: Block, tensors: dict[Value, Tensor], symbols: Symbols, overrides: Overrides) -> list[Tensor]:
    def read(values: Sequence[Value]) -> list[Tensor]:
        return [x.weight.tensor() if x.is_constant else tensors[x] for x in values]

    for node in block:
        tensors.update(zip(node.outputs, run(node, read(node.reads()), symbols, overrides), strict=True))
    return read(block.results)


def _run_regions(node: Node, tensors: dict[Value, Tensor], symbols: Symbols, overrides: Overrides) -> list[Tensor]:
    def enter(block: Block, arguments: list[Tensor]) -> list[Tensor]:
        for value, tensor in zip(block.parameters, arguments, strict=True):
            tensors[value] = tensor
        return _run_block(block, tensors, symbols, overrides)

    carried = [tensors[x] for x in node.inputs]
    if branch := node.matching(ops.IF):
        return enter(node.regions[not _concrete(branch.attrs.condition, symbols)], [])
    if loop := node.matching(ops.LOOP):
        for index in range(_concrete(loop.attrs.turns, symbols)):
            symbols[node.binds[0]] = index
            carried = enter(node.regions[0], carried)
        return carried
    while enter(node.regions[0], carried)[0]:
        carried = enter(node.regions[1], carried)
    return carried


def run(node: Node, operands: Sequence[Tensor], symbols: Symbols, overrides: Overrides) -> list[Tensor]:
    """`operands` are the tensors of `node.reads()`. The symbols that the node binds are added to `symbols`."""
    if node.regions:
        results = _run_regions(node, dict(zip(node.reads(), operands, strict=True)), symbols, overrides)
    else:
        attrs = {name: _concrete(attribute, symbols) for name, attribute in node.attrs._asdict().items()}
        if node.op is ops.GUARD:
            if not attrs["condition"]:
                raise PtecError(attrs["message"])
            return []
        if node.op in (ops.ITEM, ops.BIND):
            _bind_number(node, operands[0].item() if operands else attrs["value"], symbols)
            return []
        made = (overrides.get(node) or meaning(node))(*operands, **attrs)
        pairs = zip(node.outputs, [made] if isinstance(made, Tensor) else made, strict=True)
        results = [tensor.to(ops.to_torch(value.dtype)) for value, tensor in pairs]
    if node.binds:
        _bind_sizes(node, results, symbols)
    return results


def run_on_each(node: Node, operands: Sequence[Tensor], are_stacked: Sequence[bool], overrides: Overrides) -> Tensor:
    """For a node with fixed attributes, where some operands hold several cases along a new first axis."""
    if node.op is ops.LINEAR and not any(are_stacked[1:]):
        return run(node, operands, {}, overrides)[0]
    axes = tuple(0 if is_stacked else None for is_stacked in are_stacked)
    result: Tensor = torch.vmap(lambda *one: run(node, one, {}, {})[0], axes)(*operands)
    return result
