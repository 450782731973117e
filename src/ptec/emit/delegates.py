"""Emitting calls of delegates, at whose boundary a tensor may have a dim order."""

from collections.abc import Sequence
from itertools import repeat

from ptec import ops
from ptec.emit.storage import Home, Slot
from ptec.emit.tensors import TensorAssembler
from ptec.ir import DimOrder, Node, TensorType, Value
from ptec.ops.calls import DelegateCall, fill_operands
from ptec.pte import model
from ptec.shapes import Expr, Scalar, kind_of, less


class DelegateAssembler(TensorAssembler):
    def ordered(self, value: Value, order: DimOrder, home: Home | None = None) -> Slot:
        """`value`, which holds its axes in `order`, as a tensor with that dim order. With `home`, an empty one."""
        if not order:
            return self.allocate(value.type, home) if home else self.slot(value)
        type = TensorType(value.dtype, tuple(value.shape[axis] for axis in ops.inverse(order)))
        slot = self.allocate(type, home) if home else self.view(self.slot(value), type)
        slot.tensor.dim_order = order
        return slot

    def _scalar_result(self, result: Scalar, node: Node) -> int:
        index = self.value(kind_of(result)())
        if isinstance(result, Expr) and result in node.binds:
            self.computed[result] = index
        return index

    def _call(self, node: Node[DelegateCall], outs: Sequence[Slot]) -> None:
        operands = list(map(self.ordered, node.inputs, node.attrs.input_orders or repeat(None)))
        arguments = fill_operands(node.attrs.arguments, operands)
        scalars = {at: self.argument(x, "Scalar") for at, x in enumerate(arguments) if not isinstance(x, Slot)}
        results = outs if node.attrs.results is None else fill_operands(node.attrs.results, outs)
        inputs = [scalars[at] if at in scalars else self.touch(x) for at, x in enumerate(arguments)]
        outputs = [self.touch(x) if isinstance(x, Slot) else self._scalar_result(x, node) for x in results]
        self.named_data |= node.attrs.payload.named_data
        self.method.delegates.append(node.attrs.payload.delegate)
        self.append(model.DelegateCall(len(self.method.delegates) - 1, (*inputs, *outputs)))

    def emit_delegate(self, node: Node[DelegateCall]) -> None:
        outs = list(map(self.ordered, node.outputs, node.attrs.output_orders or repeat(None), repeat(Home.ARENA)))
        for out, origin in zip(outs, node.attrs.origins, strict=False):
            out.buffer.origin = origin
        if node.attrs.unless_zero is not None:
            for value, out in zip(node.outputs, outs, strict=True):
                self.resize(out, value.type)
            with self.unless_false(self.scalar(less(0, node.attrs.unless_zero))), self.scope():
                self._call(node, outs)
        else:
            self._call(node, outs)
        for value, out in zip(node.outputs, outs, strict=True):
            self.hold(value, self.view(out, value.type) if out.tensor.dim_order else out)
        self.bind_sizes(node)
        for symbol in (symbol for symbol in node.binds if symbol.kind is int):
            self.guard_range(self.computed[symbol], symbol.lo, symbol.hi, "a value that depends on data")
