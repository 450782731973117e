"""Compiling a function again, as pieces that share its variables through cells.

The new code defines the pieces, and hands them to the helpers' `call`. Files, names and line numbers stay as they were.
"""

import ast
import copy
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from ptec.frontend.capture.rewriting.python import statements as kinds
from ptec.frontend.capture.rewriting.python.expressions import HELPERS, Expressions, helper, parameters, variable
from ptec.frontend.capture.rewriting.python.liveness import note_live
from ptec.frontend.capture.rewriting.python.source import Definition
from ptec.frontend.capture.rewriting.python.statements import Body, Exit, Live, Names, Statement

_BODY = "<ptec's statements>"
_PIECE = "_ptec_piece"
_ARGUMENT = "_ptec_argument"
_NONE: Names = frozenset()


def _mangle(tree: ast.AST, owner: str) -> None:
    """Spells private names as Python does within the class `owner`."""
    for node in ast.walk(tree):
        for field in ("id", "attr", "arg") if not isinstance(node, ast.keyword) else ():
            name = getattr(node, field, None)
            if isinstance(name, str) and name.startswith("__") and not name.endswith("__"):
                setattr(node, field, f"_{owner.lstrip('_')}{name}")


def _reads(*trees: ast.AST) -> Names:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    loaded = [node for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)]
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    return frozenset(node.id for node in (*loaded, *updated) if isinstance(node, ast.Name))


def _bound(targets: Iterable[ast.expr]) -> Iterator[str]:
    for target in targets:
        if isinstance(target, ast.Name):
            yield target.id
        elif isinstance(target, ast.Tuple | ast.List):
            yield from _bound(target.elts)


def _captured(tree: ast.FunctionDef) -> Names:
    """The names in code that may run later than its statement."""
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    arguments = {argument for node in nodes if isinstance(node, ast.Call) for argument in node.args}
    stored = [node for node in nodes if isinstance(node, ast.GeneratorExp) and node not in arguments]
    return _reads(*stored, *(node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef)))


class _Pieces:
    def __init__(self, code: CodeType, tree: ast.FunctionDef) -> None:
        self.variables = frozenset(filter(str.isidentifier, code.co_varnames + code.co_cellvars))
        self.cells = sorted(self.variables.union(code.co_freevars))
        self.definitions: list[ast.stmt] = []
        declared = [name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names]
        self._globals = sorted(set(declared).difference(self.cells))
        self._expressions = Expressions(code.co_varnames[0] if "__class__" in code.co_freevars else None)

    def piece(self, at: ast.stmt, statement: ast.stmt) -> int:
        scopes = [ast.Nonlocal(self.cells)] * bool(self.cells) + [ast.Global(self._globals)] * bool(self._globals)
        definition: Any = ast.parse(f"def {_PIECE}{len(self.definitions)}({_ARGUMENT}=None): pass").body[0]
        definition.body = [*scopes, self._expressions.visit(ast.copy_location(statement, at))]
        definition.args.defaults = [ast.Constant(None)]
        definition.args.args = [ast.arg(_ARGUMENT)]
        self.definitions.append(ast.copy_location(definition, at))
        return len(self.definitions) - 1

    def block(self, body: list[ast.stmt]) -> list[Statement]:
        return [self._statement(node) for node in body if not isinstance(node, ast.Global | ast.Nonlocal | ast.Pass)]

    def _header(self, at: ast.stmt, value: ast.expr) -> tuple[int, int, Names]:
        reads = _reads(value)
        return at.lineno, self.piece(at, ast.Return(value)), reads

    def _statement(self, node: ast.stmt) -> Statement:
        match node:
            case ast.Return(value):
                return kinds.Return(*self._header(node, value or ast.Constant(None)))
            case ast.Break() | ast.Continue():
                return kinds.Jump(node.lineno, exit=Exit.BREAK if isinstance(node, ast.Break) else Exit.CONTINUE)
            case ast.If(test, body, otherwise):
                return kinds.If(*self._header(node, test), body=self.block(body), otherwise=self.block(otherwise))
            case ast.While(test, body, otherwise):
                done: list[Statement] = [kinds.Jump(node.lineno, exit=Exit.DONE)]
                turn = kinds.If(*self._header(node, test), body=self.block(body), otherwise=done)
                return kinds.Loop(node.lineno, body=[turn], otherwise=self.block(otherwise))
            case ast.For():
                return self._for(node)
            case ast.With() | ast.Try() | ast.Match():
                return self._compound(node)
        reads, binds = _reads(node), frozenset(_bound(getattr(node, "targets", ())))
        kind = kinds.Raise if isinstance(node, ast.Raise) else Statement
        return kind(node.lineno, self.piece(node, node), reads, binds)

    def _for(self, node: ast.For) -> Statement:
        is_over_a_variable = isinstance(node.iter, ast.Name | ast.Attribute)
        line, items, reads = self._header(node, node.iter)
        return kinds.Loop(
            line,
            items,
            reads | _reads(node.target),
            frozenset(_bound([node.target])),
            assign=self.piece(node, ast.Assign([node.target], variable(_ARGUMENT))),
            body=self.block(node.body),
            otherwise=self.block(node.orelse),
            is_over_a_variable=is_over_a_variable,
        )

    def _compound(self, node: ast.With | ast.Try | ast.Match) -> Statement:
        compound = kinds.Compound(node.lineno)
        for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for field in ("body", "orelse", "finalbody"):
                if body := getattr(owner, field, None):
                    if field == "finalbody":
                        compound.final = len(compound.blocks)
                    run = ast.Expr(ast.Call(variable(_ARGUMENT), [ast.Constant(len(compound.blocks))], []))
                    setattr(owner, field, [ast.copy_location(run, body[0])])
                    compound.blocks.append(self.block(body))
        compound.reads = _reads(node)
        compound.piece = self.piece(node, node)
        return compound


def _finished(code: CodeType, name: str, constants: dict[str, Any]) -> CodeType:
    """With the helpers in place, and each piece named as its function, for tracebacks."""

    def finish(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _finished(constant, name, constants)
        return constants.get(constant, constant) if isinstance(constant, str) else constant

    own_name = name if code.co_name.startswith(_PIECE) else code.co_name
    return code.replace(co_name=own_name, co_consts=tuple(map(finish, code.co_consts)))


def _inner(code: CodeType) -> CodeType:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]


def _bare(arguments: ast.arguments) -> ast.arguments:
    """Defaults and annotations belong to the function, not to its code."""
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return arguments


class _Constant:
    """Hashable whatever it holds, as the constants of code must be."""

    def __init__(self, body: Body) -> None:
        self.body = body


def translated(code: CodeType, definition: Definition, helpers: object) -> CodeType:
    """Code with the same parameters and free variables as `code`, which can take its place in a function."""
    tree = copy.deepcopy(definition.tree)
    if owners := [scope.name for scope in definition.around if isinstance(scope, ast.ClassDef)]:
        _mangle(tree, owners[-1])
    pieces, captured = _Pieces(code, tree), _captured(tree)
    statements = pieces.block(tree.body)
    note_live(statements, Live(_NONE, _NONE, _NONE, _NONE, captured))
    declarations = ast.parse("\n".join(f"{name}: object" for name in sorted(pieces.variables))).body
    functions = ast.Tuple([variable(f"{_PIECE}{number}") for number in range(len(pieces.definitions))], ast.Load())
    cells = ast.Lambda(parameters(), ast.Tuple(list(map(variable, pieces.cells)), ast.Load()))
    call = ast.Return(helper("call", ast.Attribute(ast.Constant(_BODY), "body", ast.Load()), functions, cells))
    tree.name, tree.args, tree.decorator_list, tree.returns = _PIECE, _bare(tree.args), [], None
    tree.body = [*declarations, *pieces.definitions, call]
    module: Any = ast.parse(f"def around({', '.join(code.co_freevars)}): pass")
    module.body[0].body = [tree]
    ast.fix_missing_locations(module)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)
        compiled = _inner(_inner(compile(module, code.co_filename, "exec", dont_inherit=True)))
    body = Body(code.co_filename, statements, pieces.variables, captured)
    return _finished(compiled, code.co_name, {HELPERS: helpers, _BODY: _Constant(body)})
