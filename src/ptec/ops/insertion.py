"""Adding nodes to a function, with constants folded as they are built."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ptec.dtypes import DType
from ptec.errors import ShapeError, UnsupportedError
from ptec.ir import Block, Function, Node, Op, TensorType, Trait, Value
from ptec.ir.graph import Attrs
from ptec.notes import Origin
from ptec.ops import calls, control, movement
from ptec.ops.weight import Weight, to_torch
from ptec.shapes import Condition, Dim, Expr, Scalar, equal, lower, symbol, symbols_in, upper
from ptec.target import Kernel, Target


def _stored(value: Value) -> Value | None:
    """The constant that `value` is, or is a static broadcast of."""
    if value.node and value.op is movement.EXPAND and value.type.is_static:
        value = value.node.inputs[0]
    return value if value.is_constant else None


def _weight(value: Value) -> Weight:
    if value.node:
        return Weight(value.type, lambda x: x.expand(value.type.bounds), [value.node.inputs[0].weight])
    return value.weight  # type: ignore[no-any-return]


class Inserter:
    """Inserts nodes before `anchor`, on behalf of the source line `origin`."""

    def __init__(self, function: Function, target: Target) -> None:
        self.function = function
        self.target = target
        self.anchor = function.body.end
        self.origin = Origin()

    def insert(
        self, op: Op[Attrs], inputs: Sequence[Value] = (), types: Sequence[TensorType] = (), **attrs: Any
    ) -> Node[Attrs]:
        node = Node(op, inputs, types, op.attributes(**attrs), self.origin)
        node.move_before(self.anchor)
        return node

    def build(self, op: Op, *inputs: Value, **attrs: Any) -> Value:
        """The result of an operation that has one, and a type rule."""
        assert op.infer
        types = [op.infer(*inputs, **attrs)]
        return (self.fold(op, inputs, types, attrs) or self.insert(op, inputs, types, **attrs).outputs)[0]

    def apply(self, op: Op[Attrs], attrs: Attrs, *inputs: Value) -> Value:
        return self.build(op, *inputs, **attrs._asdict())

    def copy(self, node: Node, *inputs: Value) -> Value:
        """The result of the same operation on other operands."""
        return self.apply(node.op, node.attrs, *inputs)

    def fold(self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType], attrs: dict[str, Any]) -> list[Value]:
        """The results as constants, or nothing if they are not constant or would bloat the file."""
        run = op.evaluate
        if run is None or op is movement.EXPAND or Trait.UNIQUE in op.traits:
            return []
        if not all(map(_stored, inputs)) or symbols_in(attrs.values()):
            return []
        if not all(value.is_constant for value in inputs) and op.traits & (Trait.MOVES | Trait.ELEMENTWISE):
            return []  # The broadcast is moved past these, which leaves less to store.
        return self.fold_call(lambda *tensors: run(*tensors, **attrs), inputs, types)

    def fold_call(self, run: Callable[..., Any], inputs: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
        """As `fold`, for any function of tensors."""
        stored = [value for value in map(_stored, inputs) if value]
        if len(stored) < len(inputs) or not all(type.is_static for type in types):
            return []
        growth = sum(type.max_bytes for type in types) - sum(value.type.max_bytes for value in stored)
        if growth > self.target.profile.free_constant_bytes:
            return []

        def part(index: int) -> Callable[..., torch.Tensor]:
            def compute(*tensors: torch.Tensor) -> torch.Tensor:
                result = run(*tensors)
                tensor = result if isinstance(result, torch.Tensor) else result[index]
                return tensor.to(to_torch(types[index].dtype)).reshape(types[index].bounds)

            return compute

        try:
            weights = [Weight(type, part(index), list(map(_weight, inputs))) for index, type in enumerate(types)]
        except (RuntimeError, IndexError, NotImplementedError):
            return []  # Perhaps in a branch that never runs. If it does, the kernel reports the fault.
        return [Value(weight.type, weight=weight) for weight in weights]

    def constant(self, tensor: torch.Tensor, name: str = "A constant") -> Value:
        weight = Weight.of(tensor, name)
        return Value(weight.type, weight=weight)

    def derive(self, type: TensorType, compute: Callable[..., torch.Tensor], *constants: Value) -> Value:
        """A constant computed from others, whatever its size."""
        return Value(type, weight=Weight(type, compute, [value.weight for value in constants]))

    def kernel(self, name: str | Kernel, arguments: Sequence[Any], types: Sequence[TensorType]) -> Sequence[Value]:
        """Calls a kernel of the target with all of its arguments. Raises UnsupportedError if it cannot take them."""
        kernel = self.target.kernel(name) if isinstance(name, str) else name
        if kernel is None:
            raise UnsupportedError(f"the target has no kernel {name}")
        operands: list[Value] = []
        attrs = {"kernel": kernel, "arguments": calls.take_operands(arguments, operands)}
        is_pure = kernel.functional and not kernel.name.startswith(("aten::rand", "aten::native_dropout"))
        op = calls.KERNEL if is_pure else calls.OPAQUE_KERNEL
        if folded := self.fold(op, operands, types, attrs):
            return folded
        values = calls.fill_operands(attrs["arguments"], operands)
        if refusal := kernel.refusal({p.name: v for p, v in zip(kernel.parameters, values, strict=True)}, types):
            raise UnsupportedError(f"the kernel {kernel.name} cannot run it: {refusal}")
        return self.insert(op, operands, types, **attrs).outputs

    def call(self, name: str, *arguments: Any, type: TensorType) -> Value:
        """An ATen kernel with one result."""
        return self.kernel(f"aten::{name}", arguments, [type])[0]

    def new_symbol(self, stem: str, lo: float, hi: float, kind: type = int) -> Expr:
        return symbol(self.function.symbol_name(stem), lo, hi, kind)

    def item(self, x: Value, lo: float = -torch.inf, hi: float = torch.inf) -> Scalar:
        """The only element of `x`. The call fails if an integer is outside [lo, hi]."""
        if x.is_constant:
            return x.weight.scalar  # type: ignore[no-any-return]
        dtype = to_torch(x.dtype)
        kind = bool if x.dtype is DType.bool else float if dtype.is_floating_point else int
        node = self.insert(control.ITEM, [x])
        node.binds = (self.new_symbol("u", lo, hi, kind),)
        return node.binds[0]

    def assume(self, value: Dim, lo: float, hi: float) -> Dim:
        """`value`, known from here on to lie in [lo, hi], since the call fails if it does not."""
        if lo <= lower(value) and upper(value) <= hi:
            return value
        node = self.insert(control.BIND, value=value)
        node.binds = (self.new_symbol("u", max(lo, lower(value)), min(hi, upper(value))),)
        return node.binds[0]

    def guard(self, condition: Condition, message: str) -> None:
        if condition is False and self.anchor.block is self.function.body:
            raise ShapeError(f"Every call would fail {self.origin}: {message}.")
        if condition is not True:
            self.insert(control.GUARD, condition=condition, message=message)

    def guard_same(self, a: Dim, b: Dim) -> None:
        if a != b:
            self.guard(equal(a, b), f"the sizes {a} and {b} must be equal")

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.anchor = self.anchor, block.end
        try:
            yield
        finally:
            self.anchor = outer

    def region(self, parameters: Sequence[TensorType], body: Callable[..., Sequence[Value]]) -> Block:
        block = Block(parameters)
        with self.inside(block):
            block.end.set_inputs(body(*block.parameters))
        return block

    def loop(self, count: Dim, carried: Sequence[Value], body: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        """Runs `body(index, *carried)`, which gives the next carried values, `count` times."""
        if upper(count) <= 1 and isinstance(count, int):
            return body(0, *carried) if count == 1 else carried
        index = self.new_symbol("i", 0, upper(count) - 1)
        types = [value.type for value in carried]
        block = self.region(types, lambda *values: body(index, *values))
        node = self.insert(control.LOOP, carried, types, turns=count)
        node.regions, node.binds = (block,), (index,)
        return node.outputs

    def while_loop(
        self, carried: Sequence[Value], test: Callable[..., Value], body: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        types = [value.type for value in carried]
        regions = self.region(types, lambda *values: [test(*values)]), self.region(types, body)
        node = self.insert(control.WHILE, carried, types)
        node.regions = regions
        return node.outputs

    def branch(
        self, condition: Condition, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> Sequence[Value]:
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        return self.joined(condition, (self.region((), then), self.region((), otherwise)))

    def joined(self, condition: Expr, regions: tuple[Block, Block]) -> Sequence[Value]:
        """The results of the region that `condition` chooses."""
        inner = {symbol for region in regions for node in region.walk() for symbol in node.binds}
        merged: list[Expr] = []

        def merge(a: Dim, b: Dim) -> Dim:
            if equal(a, b) is True and not symbols_in([a]) & inner:
                return a
            merged.append(self.new_symbol("u", min(lower(a), lower(b)), max(upper(a), upper(b))))
            return merged[-1]

        pairs = zip(regions[0].results, regions[1].results, strict=True)
        types = [TensorType(a.dtype, tuple(map(merge, a.shape, b.shape))) for a, b in pairs]
        node = self.insert(control.IF, (), types, condition=condition)
        node.regions, node.binds = regions, tuple(merged)
        return node.outputs
