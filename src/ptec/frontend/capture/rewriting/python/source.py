"""Whose code a frame runs, and the syntax tree that it was compiled from."""

import ast
import dis
import inspect
import linecache
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import zip_longest
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ptec.frontend.origins import is_users

_TORCH = PurePath(torch.__file__).parent
_LAYERS = (_TORCH / "nn", _TORCH / "distributions")
_CALLING = _TORCH / "nn" / "modules" / "module.py"
_STANDARD = sysconfig.get_path("stdlib")
_TOOLS = ("sympy", "numpy", "mpmath", "typing_extensions.py")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NEEDS_ITS_FRAME = frozenset(("locals", "eval", "exec"))
_TELLING = (ast.Raise, ast.Assert, ast.Expr)
_WITH_OPERAND = ("LOAD_CONST", "LOAD_GLOBAL", "LOAD_FAST", "STORE_FAST", "STORE_ATTR", "BINARY_OP", "COMPARE_OP")


class Key(NamedTuple):
    """A `def`, however often it is run or compiled."""

    filename: str
    line: int
    name: str

    @classmethod
    def of(cls, code: CodeType) -> "Key":
        return cls(code.co_filename, code.co_firstlineno, code.co_name)


class Definition(NamedTuple):
    tree: ast.FunctionDef
    around: tuple[ast.FunctionDef | ast.ClassDef, ...]  # From the outermost.


@cache
def is_authors(filename: str) -> bool:
    """Whether the file is part of a model, and not of Python, PyTorch or ptec."""
    if filename.startswith("<"):
        return not filename.startswith(("<eval_with_key", "<frozen"))
    is_standard = filename.startswith(_STANDARD) and "-packages" not in filename
    return is_users(filename) and not is_standard and not any(f"-packages/{tool}" in filename for tool in _TOOLS)


@cache
def is_models(filename: str) -> bool:
    """As `is_authors`, but PyTorch's layers and distributions count too."""
    path = PurePath(filename)
    return is_authors(filename) or (path != _CALLING and any(map(path.is_relative_to, _LAYERS)))


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def described(filename: str, line: int) -> str:
    text = linecache.getline(filename, line).strip()
    return f"{PurePath(filename).name}:{line}" + (f" ({text})" if text else "")


@lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.parse("")


def _tree(filename: str) -> ast.Module:
    return _parsed("".join(linecache.getlines(filename)))


def first_line(tree: ast.FunctionDef) -> int:
    return min([tree.lineno, *(decorator.lineno for decorator in tree.decorator_list)])


def _as_def(node: ast.Lambda) -> ast.FunctionDef:
    tree: Any = ast.parse("def _(): pass").body[0]
    tree.name, tree.args, tree.body = "<lambda>", node.args, [ast.copy_location(ast.Return(node.body), node.body)]
    return ast.copy_location(tree, node)  # type: ignore[no-any-return]


def _definitions(node: ast.AST, key: Key, around: tuple[ast.FunctionDef | ast.ClassDef, ...]) -> Iterator[Definition]:
    for child in ast.iter_child_nodes(node):
        tree = _as_def(child) if isinstance(child, ast.Lambda) else child
        if isinstance(tree, ast.FunctionDef) and (first_line(tree), tree.name) == (key.line, key.name):
            yield Definition(tree, around)
        if key.line <= (getattr(child, "end_lineno", None) or key.line):
            inner = (*around, child) if isinstance(child, ast.FunctionDef | ast.ClassDef) else around
            yield from _definitions(child, key, inner)


@lru_cache(maxsize=256)
def _search(module: ast.Module, key: Key) -> Definition | None:
    """Lambdas that share a line cannot be told apart."""
    found = list(_definitions(module, key, ()))
    return found[0] if len(found) == 1 else None


def _operands(code: CodeType) -> list[str]:
    instructions = (i for i in dis.get_instructions(code) if i.opname.startswith(_WITH_OPERAND))
    return [repr(i.argval) for i in instructions if isinstance(i.argval, int | float | str)]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@lru_cache(maxsize=32)
def _compiled(tree: ast.Module, filename: str) -> dict[Key, CodeType]:
    module = compile(tree, filename, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return {Key.of(code): code for code in _codes(module)}


def _is_current(code: CodeType) -> bool:
    """Whether the file still says what was imported. Code that a tool such as pytest has instrumented cannot tell."""
    if any(name.startswith("@") for name in code.co_names):
        return True
    fresh = _compiled(_tree(code.co_filename), code.co_filename)[Key.of(code)]
    has_definitions = any(isinstance(constant, CodeType) for constant in code.co_consts)
    if has_definitions:  # Their annotations and names are constants that depend on how the file was compiled.
        return fresh.co_varnames == code.co_varnames
    return _operands(fresh) == _operands(code)


def definition_of(code: CodeType) -> Definition | None:
    """None for a generator, a function that looks at its own frame, or one whose source is gone."""
    if code.co_flags & _SUSPENDS:
        return None
    found = _search(_tree(code.co_filename), Key.of(code))
    names = {node.id for node in ast.walk(found.tree) if isinstance(node, ast.Name)} if found else set()
    return found if found and names.isdisjoint(_NEEDS_ITS_FRAME) and _is_current(code) else None


def has_source(code: CodeType) -> bool:
    is_expression = code.co_name.startswith("<") and bool(linecache.getlines(code.co_filename))
    found = _search(_tree(code.co_filename), Key.of(code))
    return is_expression or bool(found and _is_current(code))


@lru_cache(maxsize=32)
def _attempts(tree: ast.Module) -> list[ast.Try]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Try)]


def handlers_at(filename: str, line: int) -> list[ast.ExceptHandler]:
    """Those of each `try` that the line is inside."""
    attempts = _attempts(_tree(filename))
    around = (node for node in attempts if node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0))
    return [handler for node in around for handler in node.handlers]


def catches_errors(frame: FrameType) -> bool:
    return bool(handlers_at(frame.f_code.co_filename, frame.f_lineno))


def writes_a_message(frame: FrameType) -> bool:
    """Whether its statement raises or prints, or makes the text for one that does."""
    tree, line = _tree(frame.f_code.co_filename), frame.f_lineno
    for block in (getattr(node, field, None) for node in ast.walk(tree) for field in ("body", "orelse")):
        statements = block if isinstance(block, list) else []
        for statement, following in zip_longest(statements, statements[1:]):
            if not hasattr(statement, "body") and statement.lineno <= line <= statement.end_lineno:
                return isinstance(following if isinstance(statement, ast.Assign) else statement, _TELLING)
    return True
