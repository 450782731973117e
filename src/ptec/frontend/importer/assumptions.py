"""What export assumed of the input sizes beyond their ranges, such as `n % 2 == 0`, turned into guards.

An ExportedProgram keeps these as Python source, which is interpreted here and never run.
"""

import ast
import warnings
from typing import Any

from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ptec import shapes
from ptec.errors import PtecWarning, UnsupportedError
from ptec.frontend.capture.small_sizes import warn_if_bounds_allow
from ptec.frontend.importer.scalars import SCALAR_FUNCTIONS
from ptec.frontend.symbolic import holds_from_two
from ptec.ir import Input, Value
from ptec.ops import Builder

_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.USub: "neg", ast.Not: "not_", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le",
    ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip


def _interpret(tree: ast.AST, arguments: dict[str, Any]) -> Any:
    def value(child: ast.AST) -> Any:
        return _interpret(child, arguments)

    match tree:
        case ast.Constant(constant):
            return constant
        case ast.Name("L"):
            return arguments
        case ast.Call(ast.Attribute(tensor, "size")):
            return value(tensor).shape
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
            return SCALAR_FUNCTIONS[name](*map(value, operands))
        case ast.Subscript(container, key):
            return value(container)[value(key)]
        case ast.Attribute(container, name) if not name.startswith("_"):
            return getattr(value(container), name)
        case ast.UnaryOp(op, operand):
            return SCALAR_FUNCTIONS[_OPERATORS[type(op)]](value(operand))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return SCALAR_FUNCTIONS[_OPERATORS[type(op)]](value(left), value(right))
        case ast.BoolOp(op, operands):
            return (shapes.all_of if isinstance(op, ast.And) else shapes.any_of)(*map(value, operands))
    raise KeyError(tree)


def guard_assumptions(b: Builder, program: ExportedProgram, inputs: list[Input]) -> None:
    warn_if_bounds_allow(program, inputs)
    sources = [code for code in getattr(program, "_guards_code", None) or () if ".size()" in code]
    if not sources:
        return
    leaves = [entry if isinstance(entry.value, Value) else entry.value for entry in inputs]
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    arguments = {"flat_args": leaves, "args": args, "kwargs": kwargs, **dict(zip(names, args, strict=False)), **kwargs}
    # The parameter `*xs` is listed as xs_0, xs_1 and so on.
    for name, argument in zip(names, args, strict=False):
        stem, _, position = name.rpartition("_")
        if position.isdigit() and stem not in names:
            arguments[stem] = (*arguments.get(stem, ()), argument)
    for code in sources:
        try:
            condition = _interpret(ast.parse(code, mode="eval").body, arguments)
        except (LookupError, AttributeError, TypeError, SyntaxError, UnsupportedError):
            warnings.warn(f"Export assumed that {code}, and the file will not check it.", PtecWarning, stacklevel=2)
            continue
        if not holds_from_two(condition):
            b.guard(condition, f"the model was exported for inputs where {code if condition is False else condition}")
