"""Emitting blocks: branches and loops become jumps, and their results are copied to where they are carried."""

import math
from collections.abc import Sequence

from ptec import ops
from ptec.emit.delegates import DelegateAssembler
from ptec.emit.storage import Slot
from ptec.ir import Block, Node, Value
from ptec.ops.attributes import Bind, Guard, If, Loop
from ptec.pte import model
from ptec.shapes import lower, upper


class BlockAssembler(DelegateAssembler):
    def emit_block(self, block: Block) -> None:
        outer = self.block, self.origin
        self.block = block
        for node in block:
            self.origin = node.origin
            name = "kernel" if node.op is ops.OPAQUE_KERNEL else node.op.name
            getattr(self, f"emit_{name}")(node)
        self.block, self.origin = outer

    def assign(self, targets: Sequence[Slot], values: Sequence[Value], kept: Sequence[Value] = ()) -> None:
        """Copies all values at once: one that lives in another's target is set aside first, as are those `kept`."""
        moves = [(target, x) for target, x in zip(targets, values, strict=True) if not target.has_data_of(self.slot(x))]
        overwritten = {target.buffer for target, _ in moves}
        for value in dict.fromkeys((*(x for _, x in moves), *kept)):
            if self.slot(value).buffer in overwritten:
                self.slots[value] = self.duplicate(value)
        for target, value in moves:
            self.copy(self.slot(value), target)

    def emit_guard(self, node: Node[Guard]) -> None:
        self.guard(node.attrs.condition, node.attrs.message)

    def emit_item(self, node: Node) -> None:
        [symbol] = node.binds
        source = self.touch(self.slot(node.inputs[0]))
        self.computed[symbol] = self.primitive("aten::_local_scalar_dense", symbol.kind, source)
        if symbol.kind is int:
            self.guard_range(self.computed[symbol], symbol.lo, symbol.hi, "a value that depends on data")

    def emit_bind(self, node: Node[Bind]) -> None:
        [symbol], value = node.binds, node.attrs.value
        self.computed[symbol] = self.scalar(value)
        lo = symbol.lo if symbol.lo > lower(value) else -math.inf
        hi = symbol.hi if symbol.hi < upper(value) else math.inf
        self.guard_range(self.computed[symbol], lo, hi, "the model checks that a value that depends on data")

    def _emit_region(self, region: Block, targets: Sequence[Slot]) -> None:
        slots = dict(self.slots)
        with self.scope():
            self.emit_block(region)
            self.assign(targets, region.results)
        self.slots |= slots  # An outer value that was set aside here is still where it was for other code.

    def emit_if(self, node: Node[If]) -> None:
        condition = self.scalar(node.attrs.condition)
        targets = [self.allocate(value.type) for value in node.outputs]
        with self.unless_false(condition):
            self._emit_region(node.regions[0], targets)
            past_other = self.jump()
        self._emit_region(node.regions[1], targets)
        past_other.destination = self.here
        for value, target in zip(node.outputs, targets, strict=True):
            self.hold(value, target)
        self.bind_sizes(node)

    def _carried(self, node: Node) -> list[Slot]:
        return [self.slot(x) if self.may_overwrite(node, x) else self.duplicate(x) for x in node.inputs]

    def _holding(self, values: Sequence[Value], slots: Sequence[Slot]) -> None:
        for value, slot in zip(values, slots, strict=True):
            slot.buffer.last_use = -1
            self.hold(value, slot)

    def emit_loop(self, node: Node[Loop]) -> None:
        [body], [index] = node.regions, node.binds
        count, carried = self.scalar(node.attrs.turns), self._carried(node)
        counter = self.value(0)
        self.append(model.MoveCall(self.literal(0), counter))
        with self.repeating(), self.scope():
            start = self.here
            with self.unless_false(self.primitive("lt", bool, counter, count)):
                self.computed[index] = counter
                self._holding(body.parameters, carried)
                self._emit_region(body, carried)
                self.primitive("add", int, counter, self.literal(1), into=counter)
                self._keep(carried)
                self.jump(start)
        self._holding(node.outputs, carried)

    def emit_while(self, node: Node) -> None:
        (test, body), carried = node.regions, self._carried(node)
        with self.repeating(), self.scope():
            start = self.here
            self._holding(test.parameters, carried)
            for slot in carried:
                slot.buffer.last_use = math.inf  # The body has yet to read them.
            self.emit_block(test)
            with self.unless_false(self.touch(self.slot(test.results[0]))):
                self._holding(body.parameters, carried)
                self._emit_region(body, carried)
                self._keep(carried)
                self.jump(start)
        self._holding(node.outputs, carried)

    def _keep(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            self.touch(slot)
