"""Giving functions their rewritten code for the length of a trace."""

import ast
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

from ptec.frontend.capture.rewriting.python.source import Key, definition_of, first_line
from ptec.frontend.capture.rewriting.python.translating import translated


def _functions_of(keys: set[Key]) -> list[FunctionType]:
    """A frame does not tell its function, so the collector is asked."""
    files = {key.filename for key in keys}
    functions = (found for found in gc.get_objects() if type(found) is FunctionType)
    return [f for f in functions if f.__code__.co_filename in files and Key.of(f.__code__) in keys]


def _all_functions_of(keys: set[Key]) -> list[FunctionType]:
    """It lists no frozen object, as a server that forks has."""
    functions = _functions_of(keys)
    if keys <= {Key.of(function.__code__) for function in functions} or not gc.get_freeze_count():
        return functions
    gc.unfreeze()
    functions = _functions_of(keys)
    gc.freeze()
    return functions


def _own_codes(code: CodeType) -> Iterator[CodeType]:
    """Its pieces, and their lambdas and comprehensions, but no function that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and (constant.co_name[0] == "<" or "_ptec_argument" in constant.co_varnames):
            yield from _own_codes(constant)


class Rewritten:
    """The functions that are rewritten. Each is added when it first makes a test that tracing cannot decide."""

    def __init__(self, helpers: object) -> None:
        self._helpers = helpers
        self._keys: set[Key] = set()
        self._translations: dict[CodeType, CodeType] = {}
        self._own: set[int] = set()
        self._originals: list[tuple[FunctionType, CodeType]] = []
        self._functions: list[FunctionType] | None = None

    def __bool__(self) -> bool:
        return bool(self._keys)

    def owns(self, code: CodeType) -> bool:
        return id(code) in self._own

    def add(self, code: CodeType) -> bool:
        """Whether that is news. The functions around a nested one are added too, since they make it anew."""
        if self.owns(code) or Key.of(code) in self._keys or not (definition := definition_of(code)):
            return False
        around = [scope for scope in definition.around if isinstance(scope, ast.FunctionDef)]
        self._keys |= {Key.of(code), *(Key(code.co_filename, first_line(scope), scope.name) for scope in around)}
        self._functions = None
        return True

    def adopt(self, function: Any) -> None:
        code = function.__code__
        if Key.of(code) not in self._keys or self.owns(code):
            return
        if code not in self._translations and (definition := definition_of(code)):
            self._translations[code] = translated(code, definition, self._helpers)
            self._own.update(map(id, _own_codes(self._translations[code])))
        if code in self._translations:
            self._originals.append((function, code))
            function.__code__ = self._translations[code]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        if self._keys and self._functions is None:
            self._functions = _all_functions_of(self._keys)
        try:
            for function in self._functions or ():
                self.adopt(function)
            yield
        finally:
            while self._originals:
                function, code = self._originals.pop()
                function.__code__ = code
