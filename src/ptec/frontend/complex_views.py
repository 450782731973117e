"""Writing through a view of a complex tensor, or through a complex view of a real one."""

from collections.abc import Callable

from ptec.frontend.aliasing import Variable
from ptec.frontend.complex_pairs import ComplexBuilder, is_complex
from ptec.ir import Value
from ptec.ops import Builder

_CONJUGATING = ("conj", "_conj", "adjoint", "mH", "matrix_H")


class ComplexView(Variable):
    """`name` is that of the operator that made the view."""

    def __init__(self, value: Value, parent: Variable, view: Callable[[Value], Value], name: str) -> None:
        super().__init__(value, parent, view)
        self._base, self._pick, self._name = parent, view, name

    def write(self, b: Builder, value: Value) -> None:
        assert isinstance(b, ComplexBuilder)
        value = b.conform(b.cast(value, self._value.dtype), self._value.shape)
        self._base.write(b, self._new_base(b, value))
        self._value, self.version = value, self.root.version

    def _new_base(self, b: ComplexBuilder, value: Value) -> Value:
        base = self._base.read()
        if not is_complex(base):
            return b.as_real(value)
        real, imaginary = b.parts(base)
        if self._name == "real":
            return b.pair(value, imaginary)
        if self._name == "imag":
            return b.pair(real, value)
        if not is_complex(value):
            return b.as_complex(value)
        wholes = Variable(real), Variable(imaginary)
        for whole, part in zip(
            wholes, b.parts(b.conjugate(value) if self._name in _CONJUGATING else value), strict=True
        ):
            Variable(part, whole, self._pick).write(b, part)
        return b.pair(wholes[0].read(), wholes[1].read())
