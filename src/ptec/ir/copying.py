"""Copying a function, so that passes can try something on it."""

from dataclasses import replace

from ptec.ir.graph import Block, Function, Node, Value


class _Copier:
    def __init__(self) -> None:
        self._values: dict[Value, Value] = {}

    def value(self, value: Value) -> Value:
        """A constant is copied too, since it knows its users. Its weight is shared."""
        if value.is_constant and value not in self._values:
            self._values[value] = Value(value.type, weight=value.weight)
        return self._values[value]

    def block(self, block: Block) -> Block:
        copy = Block(value.type for value in block.parameters)
        self._values |= zip(block.parameters, copy.parameters, strict=True)
        for node in block:
            types = [value.type for value in node.outputs]
            twin = Node(node.op, list(map(self.value, node.inputs)), types, node.attrs, node.origin)
            twin.regions, twin.binds = tuple(map(self.block, node.regions)), node.binds
            twin.move_before(copy.end)
            self._values |= zip(node.outputs, twin.outputs, strict=True)
        copy.end.attrs = block.end.attrs
        copy.end.set_inputs(list(map(self.value, block.results)))
        return copy


def copied(function: Function) -> Function:
    copier = _Copier()
    return replace(
        function,
        body=copier.block(function.body),
        inputs=[replace(x, value=copier.value(x.value)) if isinstance(x.value, Value) else x for x in function.inputs],
        states={copier.value(value): state for value, state in function.states.items()},
        updates={copier.value(value): index for value, index in function.updates.items()},
        nonzero=set(function.nonzero),
        fallbacks=list(function.fallbacks),
    )
