"""Complex tensors as pairs of real ones. Each operation is split as it is built, so no later stage sees one."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from ptec import ops
from ptec.dtypes import COMPLEXES, DType
from ptec.errors import UnsupportedError
from ptec.ir import NoAttributes, Op, TensorType, Trait, Value
from ptec.ops import Builder
from ptec.ops.elementwise import BY_NAME
from ptec.shapes import Condition, Dim
from ptec.target import Kernel

_PART = {DType.complex32: DType.float16, DType.complex64: DType.float32, DType.complex128: DType.float64}
_WHOLE = {part: whole for whole, part in _PART.items()}

# Whatever reads a pair looks through it to its operands, which leaves it unused.
_PAIR = Op(
    "pair", NoAttributes, lambda real, _: TensorType(_WHOLE[real.dtype], real.shape), torch.complex, Trait.ELEMENTWISE
)

_ON_EACH_PART = (
    *(ops.RESHAPE, ops.EXPAND, ops.PERMUTE, ops.SLICE, ops.WRITE_SLICE, ops.CONCAT, ops.TAKE, ops.PUT, ops.WHERE),
    *(ops.PAD, ops.SCALAR, ops.EMPTY, ops.SUM, ops.MEAN, ops.ADD, ops.SUB, BY_NAME["neg"]),
)
_PRODUCTS = (ops.MUL, ops.MATMUL, ops.LINEAR, ops.CONV, ops.CONV_TRANSPOSE)
_LINEAR_KERNELS = (
    *("as_strided_copy", "cumsum", "diagonal_copy", "flip", "gather", "index", "index_put", "masked_scatter"),
    *("roll", "scatter_add", "tril", "unfold_copy"),
)

# How the other operations follow from these. Each takes the builder and the complex operands.
_FORMULAS: dict[Op, Callable[..., Value]] = {}


def define_formula(op: Op, formula: Callable[..., Value]) -> None:
    _FORMULAS[op] = formula


def is_complex(x: Any) -> bool:
    """Whether `x` is a complex tensor, type or number."""
    dtype = x.dtype if isinstance(x, Value | TensorType) else x
    return isinstance(dtype, complex) or (isinstance(dtype, DType) and dtype in COMPLEXES)


def part_type(dtype: DType) -> DType:
    return _PART.get(dtype, dtype)


def _is_zero(x: Value) -> bool:
    while x.node and (Trait.MOVES in x.node.op.traits or x.op is ops.CAST):
        x = x.node.inputs[0]
    return x.is_constant and x.numel == 1 and x.weight.scalar == 0


class ComplexBuilder(Builder):
    def pair(self, real: Value, imaginary: Value | None = None) -> Value:
        imaginary = imaginary or self.scalar(0, real.dtype)
        shape = self.broadcast([real.shape, imaginary.shape])
        return super().build(_PAIR, self.expand(real, shape), self.expand(imaginary, shape))

    def parts(self, x: Value) -> tuple[Value, Value]:
        if not is_complex(x):
            return x, self.full(x.shape, 0, x.dtype)
        if x.is_constant:
            type = x.type._replace(dtype=_PART[x.dtype])
            return self.derive(type, torch.real, x), self.derive(type, torch.imag, x)
        assert x.node and x.op is _PAIR
        return x.node.inputs[0], x.node.inputs[1]

    def conjugate(self, x: Value) -> Value:
        real, imaginary = self.parts(x)
        return x if _is_zero(imaginary) else self.pair(real, self.elementwise("neg", imaginary))

    def as_real(self, x: Value) -> Value:
        """A complex tensor as it lies in eager's memory, with a last axis of two. A real one stays as it is."""
        return self.stack(self.parts(x), -1) if is_complex(x) else x

    def as_complex(self, x: Value) -> Value:
        return self.pair(self.select(x, -1, 0), self.select(x, -1, 1))

    def _part(self, argument: Any, index: int) -> Any:
        """What stands for an operand or an attribute in the operation on the real (0) or imaginary (1) parts."""
        if isinstance(argument, list):
            return [self._part(item, index) for item in argument]
        if not is_complex(argument):
            return argument
        if isinstance(argument, Value):
            return self.parts(argument)[index]
        if isinstance(argument, TensorType):
            return argument._replace(dtype=_PART[argument.dtype])
        return _PART[argument] if isinstance(argument, DType) else (argument.real, argument.imag)[index]

    def _build_part(self, op: Op, inputs: Sequence[Value], attrs: dict[str, Any], index: int) -> Value:
        own = {name: self._part(value, index) for name, value in attrs.items()}
        if index and "value" in attrs and not is_complex(attrs["value"]):
            own["value"] = 0
        parts = [self._part(x, index) for x in inputs]
        if op is ops.PAD and own["value"] == 0 and _is_zero(parts[0]) and op.infer:
            return self.full(op.infer(*parts, **own).shape, 0, parts[0].dtype)
        return super().build(op, *parts, **own)

    def _product(self, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value:
        """Leaves out the products with a part that is zero, as that of a real operand is."""
        (a, b), (c, d) = self.parts(inputs[0]), self.parts(inputs[1])
        multiply = partial(super().build, op, **attrs)
        biases = [self._part(list(inputs[2:]), index) for index in (0, 1)]
        real = multiply(a, c, *biases[0])
        if not _is_zero(b) and not _is_zero(d):
            real = self.sub(real, multiply(b, d))
        terms = [multiply(a, d, *biases[1])] if biases[1] or not _is_zero(d) else []
        if not _is_zero(b):
            terms.append(multiply(b, c))
        return self.pair(real, reduce(self.add, terms) if terms else None)

    def _convert(self, x: Value, dtype: DType) -> Value:
        if not is_complex(x):
            return self.pair(self.cast(x, _PART[dtype]))
        real, imaginary = (self.cast(part, part_type(dtype)) for part in self.parts(x))
        if dtype is DType.bool:
            return self.elementwise(ops.OR, real, imaginary)
        return self.pair(real, imaginary) if is_complex(dtype) else real

    def build(self, op: Op, *inputs: Value, **attrs: Any) -> Value:
        if not any(map(is_complex, (*inputs, *attrs.values()))):
            return super().build(op, *inputs, **attrs)
        if op is ops.CAST:
            return self._convert(inputs[0], attrs["dtype"])
        if op in _ON_EACH_PART:
            return self.pair(*(self._build_part(op, inputs, attrs, index) for index in (0, 1)))
        if op in _PRODUCTS:
            return self._product(op, inputs, attrs)
        if op in _FORMULAS:
            return _FORMULAS[op](self, *inputs)
        raise UnsupportedError(f"{op} is not available for complex numbers; compute with .real and .imag")

    def kernel(self, name: str | Kernel, arguments: Sequence[Any], types: Sequence[TensorType]) -> Sequence[Value]:
        call = super().kernel
        if not any(map(is_complex, (*arguments, *types))):
            return call(name, arguments, types)
        stem = (name if isinstance(name, str) else name.name).removeprefix("aten::").partition(".")[0]
        if stem not in _LINEAR_KERNELS or not all(map(is_complex, types)):
            raise UnsupportedError("it is not available for complex numbers; compute with .real and .imag")
        parts = [call(name, self._part(list(arguments), at), self._part(list(types), at)) for at in (0, 1)]
        return list(map(self.pair, *parts))

    # A region takes and gives real tensors only.

    def _all_real(self, values: Sequence[Value]) -> list[Value]:
        return list(map(self.as_real, values))

    def _like(self, values: Sequence[Value], models: Sequence[Value]) -> list[Value]:
        return [self.as_complex(x) if is_complex(model) else x for x, model in zip(values, models, strict=True)]

    def loop(self, count: Dim, carried: Sequence[Value], body: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        def step(index: Dim, *values: Value) -> list[Value]:
            return self._all_real(body(index, *self._like(values, carried)))

        return self._like(super().loop(count, self._all_real(carried), step), carried)

    def while_loop(
        self, carried: Sequence[Value], test: Callable[..., Value], body: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        last = super().while_loop(
            self._all_real(carried),
            lambda *values: test(*self._like(values, carried)),
            lambda *values: self._all_real(body(*self._like(values, carried))),
        )
        return self._like(last, carried)

    def branch(
        self, condition: Condition, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> Sequence[Value]:
        given: list[Value] = []

        def side(run: Callable[[], Sequence[Value]]) -> list[Value]:
            given[:] = run()
            return self._all_real(given)

        return self._like(super().branch(condition, partial(side, then), partial(side, otherwise)), given)
