"""Computing expressions at run time, and checking them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, reduce

from ptec import shapes
from ptec.dtypes import DType
from ptec.emit.assembler import Assembler
from ptec.emit.options import EmitOptions
from ptec.emit.storage import Slot
from ptec.pte import model
from ptec.shapes import Condition, Expr, Scalar
from ptec.target import Target

_PRIMITIVES = {
    "fadd": "add", "fmul": "mul", "truediv": "truediv", "floordiv": "floordiv", "mod": "mod", "min": "sym_min",
    "max": "sym_max", "float": "sym_float", "ceil": "ceil", "trunc": "trunc", "round": "round", "le": "le",
    "lt": "lt", "eq": "eq", "not": "sym_not", "select": "sym_ite",
}  # fmt: skip
_LONGEST_MESSAGE = 200  # The runtime's log cuts lines at 256 bytes.


def _operands(expr: Expr) -> list[Expr]:
    operands = [factor for _, factors in expr.args for factor in factors] if expr.op == "sum" else expr.args
    return [operand for operand in operands if isinstance(operand, Expr)]


class ScalarAssembler(Assembler):
    def __init__(self, name: str, target: Target, options: EmitOptions) -> None:
        super().__init__(name, target, options)
        self.computed: dict[Expr, int] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What a region computes is not there when the region is skipped."""
        outer, self.computed = self.computed, dict(self.computed)
        yield
        self.computed = outer

    def primitive(self, name: str, kind: type, *operands: int, into: int | None = None) -> int:
        result = self.value(kind()) if into is None else into
        self.append(model.KernelCall(name if "::" in name else f"executorch_prim::{name}.Scalar", (*operands, result)))
        return result

    def size(self, slot: Slot, axis: int) -> int:
        return self.primitive("aten::sym_size.int", int, self.touch(slot), self.literal(axis))

    def scalar(self, value: Scalar) -> int:
        if not isinstance(value, Expr):
            return self.literal(value)
        pending = [value]  # Not recursion: a loop in the model can nest an expression to any depth.
        while pending:
            expr = pending[-1]
            if expr in self.computed:
                pending.pop()
            elif missing := [operand for operand in _operands(expr) if operand not in self.computed]:
                pending += reversed(missing)
            else:
                self.computed[expr] = self._compute(expr)
        return self.computed[value]

    def _compute(self, expr: Expr) -> int:
        op, args = expr.op, expr.args
        assert op != "symbol", f"{expr} is not bound"
        if op == "sum":
            terms = [[self.scalar(f) for f in ((c,) if c != 1 or not fs else ()) + fs] for c, fs in args]
            products = [reduce(lambda a, b: self.primitive("mul", int, a, b), term) for term in terms]
            return reduce(lambda a, b: self.primitive("add", int, a, b), products)
        if op in ("floordiv", "mod"):  # Dividing by zero would kill the process.
            self.guard(shapes.negate(shapes.equal(args[1], 0)), f"{args[1]} is a divisor, and must not be 0")
        # The runtime has no floor, its remainder takes the dividend's sign, and its extremes take only integers.
        if op == "floor":
            return self.scalar(-shapes.apply("ceil", -args[0]))
        if op == "mod" and min(map(shapes.lower, args)) < 0:
            multiple = self.primitive(
                "mul", int, self.primitive("floordiv", int, *map(self.scalar, args)), self.scalar(args[1])
            )
            return self.primitive("sub", int, self.scalar(args[0]), multiple)
        if op in ("min", "max") and expr.kind is float:
            return self.scalar(shapes.select(shapes.less(*args), *(args if op == "min" else args[::-1])))
        return self.primitive(_PRIMITIVES[op], expr.kind, *map(self.scalar, args))

    @cached_property
    def _nothing(self) -> int:
        return self.value(model.Tensor(DType.float32, (1,), data=model.Data(4, "zero", lambda: bytes(4))))

    def fail_if(self, violated: int, message: str) -> None:
        """The runtime has no assertion, but GELU fails on an approximation it does not know, and logs its name."""
        text = self.literal(f"[ptec] {message}".encode()[:_LONGEST_MESSAGE].decode(errors="ignore"))
        with self.unless_false(violated):
            if self.target.kernel("aten::gelu.out"):
                self.append(model.KernelCall("aten::gelu.out", (self._nothing, text, self._nothing, self._nothing)))
            else:
                self.append(model.JumpFalse(text, self.here + 1))

    def located(self, message: str) -> str:
        return f"{message} (at {self.origin.line})" if self.origin.line else message

    def guard(self, condition: Condition, message: str) -> None:
        if self.options.guards and condition is not True:
            self.fail_if(self.scalar(shapes.negate(condition)), self.located(message))

    def guard_range(self, index: int, lo: float, hi: float, name: str) -> None:
        """Compares the value itself, since an expression of it would be decided by the very range being checked."""
        for op, bound, word in (("lt", lo, "least"), ("gt", hi, "most")):
            if self.options.guards and math.isfinite(bound):
                violated = self.primitive(op, bool, index, self.literal(int(bound)))
                self.fail_if(violated, self.located(f"{name} must be at {word} {bound}"))

    def guard_equal(self, index: int, expected: Scalar, message: str) -> None:
        if self.options.guards:
            equal = self.primitive("eq", bool, index, self.scalar(expected))
            self.fail_if(self.primitive("sym_not", bool, equal), message)
