"""Mutation as values: a write to a view becomes a new value of its base."""

from __future__ import annotations

from ptec.dtypes import DType
from ptec.frontend.importer.routes import Route, View
from ptec.ir import Value
from ptec.ops import Builder
from ptec.shapes import Expr, Scalar


class Variable:
    """A tensor of the traced program. Its value changes when it, or another view of its storage, is written.

    A view is read and written through its base: the root, or the nearest view above it that does more than pick.
    """

    def __init__(self, value: Value, parent: Variable | None = None, view: View | None = None) -> None:
        self._value, self._parent, self._view = value, parent, view
        self.root: Variable = parent.root if parent else self
        self.version: int = parent.root.version if parent else 0
        # How many bases lie between it and the root.
        self.depth: int = parent.depth if parent else 0
        if parent and not self._only_picks:
            self.depth += 1
        self._route: tuple[Variable, Route] | None = None
        self._writer: Builder | None = None  # Of a root that has been written.

    @property
    def _only_picks(self) -> bool:
        return self._parent is not None and type(self) is Variable

    def read(self) -> Value:
        if self.version != self.root.version:
            assert self.root._writer
            self._value, self.version = self._pulled(self.root._writer), self.root.version
        return self._value

    def write(self, b: Builder, value: Value) -> None:
        value = b.conform(b.cast(value, self._value.dtype), self._value.shape)
        if self._parent:
            self._push(b, value)
        else:
            self.version, self._writer = self.version + 1, b
        self._value, self.version = value, self.root.version

    def rewind(self, value: Value) -> None:
        """For a root, as a region that wrote it ends. Its views are then out of date."""
        self._value, self.version = value, self.version + 1

    def _pulled(self, b: Builder) -> Value:
        base, route = self._routed(b)
        return route.picked(b, base.read())

    def _push(self, b: Builder, value: Value) -> None:
        base, route = self._routed(b)
        base.write(b, route.replaced(b, base.read(), value))

    def _routed(self, b: Builder) -> tuple[Variable, Route]:
        """Routes are found when first needed, since most views are of tensors that are never written."""
        pending, known = [], self
        while known._parent and known._only_picks and not known._route:
            pending.append(known)
            known = known._parent
        base, route = known._route or (known, Route(known._value.shape))
        for variable in reversed(pending):
            assert variable._view
            route = route.extended(b, variable._view, known._value.type, variable._value.shape)
            variable._route, known = (base, route), variable
        return base, route


class ViewOrCopy(Variable):
    """A view on the calls where `shares` holds, and a copy on the others, as `x[:, 0].contiguous()` is."""

    def __init__(self, value: Value, parent: Variable, view: View, shares: Expr) -> None:
        super().__init__(value, parent, view)
        self._as_view, self._shares = Variable(value, parent, view), shares

    def _pulled(self, b: Builder) -> Value:
        return b.where(b.scalar(self._shares, DType.bool), self._as_view.read(), self._value)

    def _push(self, b: Builder, value: Value) -> None:
        self._as_view.write(b, b.where(b.scalar(self._shares, DType.bool), value, self._as_view.read()))


class Boxed(Variable):
    """A number that has crossed the edge of a branch or loop as a tensor. Reading it gives `number` back."""

    def __init__(self, value: Value, number: Scalar) -> None:
        super().__init__(value)
        self.number = number
