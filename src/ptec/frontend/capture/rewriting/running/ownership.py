"""What outlasts a call: the model's own attributes, which can be state, and what it shares, which cannot."""

import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ptec.frontend.capture.rewriting.python.source import is_authors
from ptec.frontend.capture.rewriting.running.heap import Heap


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_authors_module(module: Any) -> bool:
    if not isinstance(module, ModuleType):
        return False
    return module.__name__ == "__main__" or is_authors(vars(module).get("__file__") or "<frozen>")


class Own(Heap):
    """What a model holds itself, and not through its code."""

    def _inside_function(self, function: FunctionType) -> list[Any]:
        return []


class Shared(Heap):
    """The globals, class attributes and closures that a model's code can reach."""

    def __init__(self, own: Own) -> None:
        super().__init__((), own)
        self._reach(map(type, own.objects()))
        for function in (value for value in own.objects() if isinstance(value, FunctionType)):
            self._reach(self._inside_function(function))
        self._beside = {}

    def _inside_function(self, function: FunctionType) -> list[Any]:
        if not is_authors(function.__code__.co_filename):
            return [getattr(function, "__wrapped__", None)]
        names = set(_names_in(function.__code__))
        named = self._named(function.__globals__, names)
        in_modules = [self._named(vars(module), names) for module in filter(_is_authors_module, named)]
        return [*super()._inside_function(function), *named, *(value for values in in_modules for value in values)]

    def _named(self, scope: dict[str, Any], names: set[str]) -> list[Any]:
        return [value for name, value in self._save(scope).items() if name in names]

    def _visit(self, value: Any) -> Iterable[Any]:
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if not isinstance(value, type):
            return [type(value), *super()._visit(value)]
        is_authors_class = value.__module__ not in sys.modules or _is_authors_module(sys.modules[value.__module__])
        return [*self._save(value).values(), *value.__bases__] if is_authors_class else []
