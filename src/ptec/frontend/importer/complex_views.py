"""Writing through a view that is not a mere choice of elements: a part of a complex tensor, or its conjugate."""

from ptec.frontend.importer.aliasing import Variable
from ptec.frontend.importer.complex_pairs import ComplexBuilder, is_complex
from ptec.frontend.importer.routes import Route, View
from ptec.ir import Value
from ptec.ops import Builder

_CONJUGATING = ("conj", "_conj", "adjoint", "mH", "matrix_H")


def changes_elements(source: Value, result: Value, name: str) -> bool:
    return is_complex(source) != is_complex(result) or (is_complex(source) and name in _CONJUGATING)


class ComplexView(Variable):
    """`name` is that of the operator that made the view."""

    def __init__(self, value: Value, parent: Variable, view: View, name: str) -> None:
        super().__init__(value, parent, view)
        self._base, self._pick, self._name = parent, view, name

    def _pulled(self, b: Builder) -> Value:
        return self._pick(self._base.read())

    def _push(self, b: Builder, value: Value) -> None:
        assert isinstance(b, ComplexBuilder)
        self._base.write(b, self._new_base(b, value))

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
        route = Route(base.shape).extended(b, self._pick, real.type, value.shape)
        return route.replaced(b, base, b.conjugate(value))
