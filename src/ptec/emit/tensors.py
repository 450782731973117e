"""Emitting the nodes that make tensors, as aliases or in place wherever that is safe."""

from collections.abc import Sequence

from ptec import ops
from ptec.emit.liveness import Liveness
from ptec.emit.options import EmitOptions
from ptec.emit.scalars import ScalarAssembler
from ptec.emit.storage import Buffer, Home, Slot
from ptec.ir import Function, Node, TensorType, Value
from ptec.ops.attributes import Along, Slice
from ptec.ops.calls import KernelCall, fill_operands
from ptec.passes.aliases import concat_offsets, slice_offset
from ptec.shapes import Expr, lower
from ptec.target import Target


def overwritable(node: Node) -> Sequence[Value]:
    """The operands whose memory the node's first result could take."""
    kernel = node.attrs.kernel if isinstance(node.attrs, KernelCall) else None
    if node.op is ops.PUT or (kernel and kernel.updates_self):
        return node.inputs[:1]
    return [x for x in node.inputs if x.type == node.outputs[0].type] if kernel and kernel.in_place else []


class TensorAssembler(ScalarAssembler):
    def __init__(self, function: Function, target: Target, options: EmitOptions) -> None:
        super().__init__(function.name, target, options)
        self.liveness = Liveness(function)
        self.slots: dict[object, Slot] = {}
        # State and the caller's tensors are overwritten only on the way to their own new values.
        self.updating: dict[Node, set[Buffer]] = {}

    def slot(self, value: Value) -> Slot:
        if not value.is_constant:
            return self.slots[value]
        if (key := value.weight.identity) not in self.slots:
            self.slots[key] = self.allocate(value.type, Home.FILE)
            self.slots[key].tensor.data = value.weight.data
        return self.slots[key]

    def hold(self, value: Value, slot: Slot) -> None:
        self.slots[value] = slot
        slot.buffer.last_use = max(slot.buffer.last_use, self.liveness.last_use[value])

    def may_overwrite(self, node: Node, value: Value) -> bool:
        buffer = self.slot(value).buffer
        if buffer.home is not Home.ARENA and buffer not in self.updating.get(node, ()):
            return False
        others = [x for x in node.inputs if self.slot(x).buffer is buffer]
        is_in_place = isinstance(node.attrs, KernelCall) and node.attrs.kernel.in_place
        is_alone = len(others) == 1 or (is_in_place and set(others) == {value})
        return is_alone and buffer.last_use <= self.liveness.position[node]

    def copy(self, source: Slot, destination: Slot) -> Slot:
        self.call("aten::clone.out", [source, None], [destination])
        return destination

    def duplicate(self, value: Value) -> Slot:
        return self.copy(self.slot(value), self.allocate(value.type))

    def resize(self, slot: Slot, type: TensorType) -> Slot:
        """Gives a dynamic tensor its shape without touching its data."""
        if not type.is_static:
            self.call("aten::empty.out", [type.shape, None], [slot])
        return slot

    def bind_sizes(self, node: Node) -> None:
        for value in node.outputs:
            for axis, dim in enumerate(value.shape):
                if isinstance(dim, Expr) and dim in node.binds:
                    self.computed[dim] = self.size(self.slots[value], axis)

    def emit_kernel(self, node: Node[KernelCall]) -> None:
        arguments = fill_operands(node.attrs.arguments, list(map(self.slot, node.inputs)))
        reused = next((self.slot(x) for x in overwritable(node) if self.may_overwrite(node, x)), None)
        outs = [reused if reused and not at else self.allocate(x.type) for at, x in enumerate(node.outputs)]
        if any(0 not in x.shape for x in node.outputs) or node.binds:
            self.call(node.attrs.kernel, arguments, outs)
        for value, out in zip(node.outputs, outs, strict=True):
            self.hold(value, self.resize(out, value.type) if 0 in value.shape else out)
        self.bind_sizes(node)

    def emit_empty(self, node: Node) -> None:
        type = node.output.type
        slot = self.resize(self.allocate(type), type)
        if self._touched and type.is_static:  # Or the file would seem to read what the last turn of a loop left.
            self.call("aten::empty.out", [type.shape, None], [slot])
        self.hold(node.output, slot)

    def _alias(self, source: Slot, type: TensorType, offset: int = 0) -> Slot | None:
        """The runtime checks a tensor's bound against its arena, and a bound can exceed what is ever used."""
        buffer, offset = source.buffer, source.offset + offset
        if buffer.home not in (Home.ARENA, Home.STATE) or offset % self.options.alignment:
            return None
        return self.place(type, buffer, offset) if offset + type.max_bytes <= buffer.type.max_bytes else None

    def view(self, source: Slot, type: TensorType) -> Slot:
        """The same elements in another shape."""
        slot = self._alias(source, type)
        if slot and type.is_static and not source.tensor.dynamic:
            return slot
        if slot is None:
            slot = self.place(type, source.buffer, source.offset)
            slot.is_pointer = True
        self.call("executorch_prim::et_view.default", [source, type.shape], [slot])
        return slot

    def emit_reshape(self, node: Node) -> None:
        self.hold(node.output, self.view(self.slot(node.inputs[0]), node.output.type))

    def emit_slice(self, node: Node[Slice]) -> None:
        source, type, offset = self.slot(node.inputs[0]), node.output.type, slice_offset(node)
        if offset is not None and (slot := self._alias(source, type, offset)):
            self.resize(slot, type)
        else:
            slot = self.allocate(type)
            end = node.attrs.start + node.attrs.length * node.attrs.step
            self.call(
                "aten::slice_copy.Tensor_out", [source, node.attrs.axis, node.attrs.start, end, node.attrs.step], [slot]
            )
        self.hold(node.output, slot)

    def _can_be_gathered(self, node: Node, offsets: list[int]) -> bool:
        """Whether the parts can be moved into the result's buffer, so that their producers write it."""
        buffers = [self.slot(x).buffer for x in node.inputs]
        return len(set(buffers)) == len(buffers) and all(
            buffer.home is Home.ARENA
            and buffer.block is node.block
            and buffer.type.max_bytes == x.type.max_bytes
            and offset % self.options.alignment == 0
            for x, buffer, offset in zip(node.inputs, buffers, offsets, strict=True)
        )

    def emit_concat(self, node: Node[Along]) -> None:
        type, offsets = node.output.type, concat_offsets(node)
        slot = self.allocate(type)
        if offsets and self._can_be_gathered(node, offsets):
            for x, offset in zip(node.inputs, offsets, strict=True):
                slot.buffer.absorb(self.slot(x).buffer, offset)
            self.resize(slot, type)
        elif 0 in type.shape:
            self.resize(slot, type)
        else:
            self.call("aten::cat.out", [list(map(self.slot, node.inputs)), node.attrs.axis], [slot])
            if lower(node.output.numel) == 0:  # The kernel gets the shape of an empty result wrong.
                self.resize(slot, type)
        self.hold(node.output, slot)

    def emit_put(self, node: Node[Along]) -> None:
        x, index, update = node.inputs
        slot = self.slot(x) if self.may_overwrite(node, x) else self.duplicate(x)
        self.call("aten::index_put_", [slot, [None] * node.attrs.axis + [self.slot(index)], self.slot(update), False])
        self.hold(node.output, slot)
