"""Evaluating any value of a function in the IR, on demand, while the function is being rewritten."""

import torch

from ptec import ops, shapes
from ptec.ops.quantized import DECODE, DEQUANTIZE, split_into_blocks
from ptec.shapes import Expr


def _decode(codes, scales, zeros=0, *, bits):
    split, spread = split_into_blocks(codes.shape, scales.shape)
    zeros = zeros.reshape(spread) if torch.is_tensor(zeros) else zeros
    return ((codes.float().reshape(split) - zeros) * scales.reshape(spread)).reshape(codes.shape)


def _meaning(node):
    """The compiler gives some operations no `evaluate`, so that it never folds them."""
    if node.op is DECODE:
        return _decode
    if node.op is DEQUANTIZE:
        return lambda codes, *, grid: grid.number(codes.float())
    if node.op is ops.OPAQUE_KERNEL and node.attrs.kernel.name == "aten::_to_copy.out":
        return lambda x, **_: x  # Every result is converted to its value's type.
    if not node.op.evaluate:
        raise NotImplementedError(node.op)
    return node.op.evaluate


class Interpreter:
    """One call of a function. Inside a loop that is not itself being evaluated, it is the first iteration."""

    def __init__(self, function, tensors, symbols):
        self._function, self._tensors, self._symbols = function, tensors, symbols

    @classmethod
    def of_call(cls, function, call):
        self = cls(function, {value: state.initial.tensor() for value, state in function.states.items()}, {})
        for input, tensor in zip(function.inputs, call, strict=True):
            self._bind(input.value, tensor.permute(input.dim_order) if input.dim_order else tensor)
        return self

    def _bind(self, value, tensor):
        self._tensors[value] = tensor.to(ops.to_torch(value.dtype)).contiguous()  # Eager's gelu(inf) varies by layout.
        for dim, size in zip(value.shape, tensor.shape, strict=False):
            if isinstance(dim, Expr) and dim.op == "symbol":
                self._symbols.setdefault(dim, size)

    def tensor(self, value):
        if value.is_constant:
            return value.weight.tensor()
        if value not in self._tensors:
            if value.node:
                self._run(value.node)
            else:
                self._tensors[value] = self.tensor(self._first_carried(value))
        return self._tensors[value]

    def afresh(self, value):
        """From its operands as they are now, since a rewrite of those may have moved their last bits."""
        if value.node.op is ops.CAST and value.node.inputs[0] in self._tensors:
            self._run(value.node)
        return self.tensor(value)

    def reaches(self, node):
        """A rewrite in a branch may rely on the branch's condition."""
        if node.block is self._function.body:
            return True
        for owner in self._function.body.walk():
            if owner.op is ops.IF and node in owner.nested():
                taken = owner.regions[not self._concrete(owner.attrs.condition)]
                if node not in taken.walk():
                    return False
        return True

    def assume(self, value, tensor):
        self._tensors.setdefault(value, tensor)

    def _first_carried(self, parameter):
        for node in self._function.body.walk():
            for region in node.regions:
                if parameter in region.parameters:
                    return node.inputs[region.parameters.index(parameter)]
        raise LookupError(parameter)

    def _symbol(self, symbol):
        if symbol not in self._symbols:
            [node] = (node for node in self._function.body.walk() if symbol in node.binds)
            if node.op is not ops.LOOP:
                self._run(node)
            elif self._concrete(node.attrs.turns) > 0:
                self._symbols[symbol] = 0
        return self._symbols[symbol]

    def _concrete(self, attribute):
        if isinstance(attribute, Expr):
            return shapes.evaluate(attribute, {symbol: self._symbol(symbol) for symbol in attribute.symbols})
        is_symbolic = isinstance(attribute, tuple) and shapes.symbols_in(attribute)
        return tuple(map(self._concrete, attribute)) if is_symbolic else attribute

    def _run(self, node):
        operands = [self.tensor(x) for x in node.inputs]
        attrs = {name: self._concrete(attribute) for name, attribute in node.attrs._asdict().items()}
        if node.op is ops.ITEM or node.op is ops.BIND:
            self._symbols[node.binds[0]] = operands[0].item() if operands else attrs["value"]
            return
        results = self._control(node, operands, attrs) if node.regions else _meaning(node)(*operands, **attrs)
        for value, tensor in zip(node.outputs, [results] if torch.is_tensor(results) else results, strict=True):
            self._bind(value, tensor)

    def _control(self, node, carried, attrs):
        if node.op is ops.IF:
            return self._region(node, node.regions[not attrs["condition"]], [], {})
        if node.op is ops.LOOP:
            for index in range(attrs["turns"]):
                carried = self._region(node, node.regions[0], carried, {node.binds[0]: index})
            return carried
        while self._region(node, node.regions[0], carried, {})[0]:
            carried = self._region(node, node.regions[1], carried, {})
        return carried

    def _region(self, node, region, arguments, symbols):
        tensors = {x: self.tensor(x) for x in node.reads()} | dict(zip(region.parameters, arguments, strict=True))
        inner = Interpreter(self._function, tensors, {s: self._symbol(s) for s in node.mentions()} | symbols)
        return [inner.tensor(x) for x in region.results]
