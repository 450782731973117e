"""Emitting one method: its inputs and their checks, its body, and what it writes back and returns."""

import math

from ptec import ops
from ptec.emit.control import BlockAssembler
from ptec.emit.options import EmitOptions
from ptec.emit.storage import Home, Slot
from ptec.emit.tensors import overwritable
from ptec.ir import Function, Input, Node, Output, State, TensorType, Value
from ptec.notes import Origin
from ptec.shapes import Expr, substitute, symbol
from ptec.shapes.algebra import terms_of
from ptec.target import Target


class MethodAssembler(BlockAssembler):
    def __init__(self, function: Function, target: Target, options: EmitOptions) -> None:
        super().__init__(function, target, options)
        self.function = function
        self.states: dict[Slot, State] = {}

    def run(self) -> None:
        function, method = self.function, self.method
        declared = {entry: self._declare(entry) for entry in function.inputs if isinstance(entry.value, Value)}
        method.inputs = [declared[e].index if e in declared else self.value(e.value) for e in function.inputs]  # type: ignore[arg-type]
        for parameter, state in function.states.items():
            self.origin = Origin(state.name)
            self.hold(parameter, self.allocate(state.type, Home.CALLER if self._unplanned("buffers") else Home.STATE))
            self.states[self.slots[parameter]] = state
        self.origin = Origin()
        self._read_sizes(declared)
        for entry, slot in declared.items():
            assert isinstance(entry.value, Value)
            self.hold(entry.value, self.view(slot, entry.value.type) if entry.dim_order else slot)
        targets = [self.slots[parameter] for parameter in function.updates]
        results = function.body.results
        for parameter, index in function.updates.items():
            for node in _path(parameter, results[index]):
                self.updating.setdefault(node, set()).add(self.slots[parameter].buffer)
        self.emit_block(function.body)
        returned = [results[output.index] for output in function.outputs if output.index is not None]
        self.assign(targets, [results[index] for index in function.updates.values()], returned)
        outputs = [self._output(output) for output in function.outputs]
        method.outputs = [self.touch(x) if isinstance(x, Slot) else x for x in outputs]
        method.input_tree, method.output_tree = function.input_tree, function.output_tree
        if not method.instructions:  # The runtime rejects a method without any.
            self.jump(1)

    def _unplanned(self, kind: str) -> bool:
        return kind in self.options.unplanned

    def _declare(self, entry: Input) -> Slot:
        assert isinstance(entry.value, Value)
        self.origin = Origin(code=f"input {entry.name}")
        # What is written back must be the caller's own memory.
        is_callers = self._unplanned("inputs") or entry.value in self.function.updates
        slot = self.allocate(TensorType(entry.value.dtype, entry.shape), Home.CALLER if is_callers else Home.ARENA)
        slot.tensor.dim_order = entry.dim_order
        return slot

    def _read_sizes(self, declared: dict[Input, Slot]) -> None:
        """The runtime checks only the rank and the element count of a dynamic input."""
        axes = [(e, axis) for e, slot in declared.items() if slot.tensor.dynamic for axis in range(len(e.shape))]
        read_from: dict[Expr, Expr] = {}
        # A symbol is read from an axis that it is the size of, if there is one, before any that derives from it.
        for entry, axis in sorted(axes, key=lambda pair: getattr(pair[0].shape[pair[1]], "op", "") != "symbol"):
            dim, name = entry.shape[axis], f"{entry.name}.shape[{axis}]"
            unbound = [s for s in dim.symbols if s not in self.computed] if isinstance(dim, Expr) else []
            if not unbound and not self.options.guards:
                continue
            size = self.size(declared[entry], axis)
            if isinstance(dim, Expr) and unbound:
                self.guard_range(size, dim.lo or -math.inf, dim.hi, name)
                self.computed[unbound[0]] = self._solved(size, dim, unbound[0])
                if dim is unbound[0]:
                    read_from[dim] = symbol(name)
            if not unbound or dim is not unbound[0]:
                self.guard_equal(size, dim, f"{name} must be {substitute(dim, read_from)}")

    def _solved(self, size: int, dim: Expr, unknown: Expr) -> int:
        if dim is unknown:
            return size
        terms = terms_of(dim)
        shifted = self.primitive("sub", int, size, self.literal(terms.get((), 0)))
        return self.primitive("floordiv", int, shifted, self.literal(terms[unknown,]))

    def _output(self, output: Output) -> Slot | int:
        if output.index is None:
            return self.scalar(output.literal) if isinstance(output.literal, Expr) else self.value(output.literal)
        value = self.function.body.results[output.index]
        if order := output.dim_order:
            home = Home.CALLER if self._unplanned("outputs") else Home.ARENA
            return self.copy(self.ordered(value, order), self.ordered(value, order, home))
        slot = self.slot(value)
        if not self._unplanned("outputs"):
            return self.duplicate(value) if slot.is_pointer or slot.buffer.home is Home.CALLER else slot
        if slot.buffer.home is Home.ARENA and slot.buffer.slots == [slot] and slot.buffer.block:
            slot.buffer.home = Home.CALLER
            return slot
        return self.copy(slot, self.allocate(value.type, Home.CALLER))


def _path(parameter: Value, result: Value) -> list[Node]:
    """The nodes that could turn `parameter` into `result` in its own memory."""
    pending = [result]
    readers: dict[Value, Value | None] = {result: None}  # For each value, the one that leads from it to `result`.
    while pending and parameter not in readers:
        value = pending.pop()
        if node := value.node:
            sources = node.inputs if node.op is ops.RESHAPE else overwritable(node) if value is node.outputs[0] else ()
            if node.op is ops.LOOP:
                sources = [node.inputs[node.outputs.index(value)]]
            unseen = [source for source in sources if source not in readers]
            readers |= dict.fromkeys(unseen, value)
            pending += unseen
    path = []
    step = readers.get(parameter)
    while step and step.node:
        path.append(step.node)
        step = readers[step]
    return path
