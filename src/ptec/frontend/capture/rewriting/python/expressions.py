"""Rewriting expressions, so that builtins, indices and comprehensions can take symbolic values."""

import ast
from typing import Any

# Stands for the helpers, and is replaced by them among the constants of the compiled code.
HELPERS = "<ptec's helpers>"
_CONSUMERS = ("sum", "list", "tuple", "min", "max")


def helper(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Constant(HELPERS), name, ast.Load()), list(arguments), [])


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def variable(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _is_new_list(node: ast.expr) -> bool:
    match node:
        case ast.List() | ast.Call(ast.Name("list")):
            return True
        case ast.BinOp(left, _, right):
            return _is_new_list(left) or _is_new_list(right)
    return False


def _is_flag(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, bool)


class Expressions(ast.NodeTransformer):
    """Leaves nested functions and classes alone. `receiver` is the first parameter, which `super()` needs."""

    def __init__(self, receiver: str | None) -> None:
        self._receiver = receiver

    def visit(self, node: ast.AST) -> Any:
        return ast.copy_location(super().visit(node), node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        adopt = ast.Attribute(ast.Constant(HELPERS), "adopted", ast.Load())
        node.decorator_list.append(ast.copy_location(adopt, node))
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """An annotated name cannot be nonlocal."""
        return self.visit_Assign(ast.Assign([node.target], node.value)) if node.value else ast.Pass()

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self._own_lists(node, "value")
        return self.generic_visit(node)

    def _own_lists(self, node: Any, field: str) -> None:
        value = getattr(node, field)
        if _is_new_list(value):
            setattr(node, field, ast.copy_location(helper("listed", value), value))
        elif isinstance(value, ast.Tuple):
            value.elts = [ast.copy_location(helper("listed", x), x) if _is_new_list(x) else x for x in value.elts]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("super"), [], []) if self._receiver:
                return ast.Call(node.func, [variable("__class__"), variable(self._receiver)], [])
            case ast.Call(ast.Name(name), [ast.GeneratorExp(element, clauses) as items, *_]) if name in _CONSUMERS:
                node.args[0] = ast.copy_location(ast.ListComp(element, clauses), items)
        self.generic_visit(node)
        for keyword in node.keywords:
            if keyword.arg and not isinstance(keyword.value, ast.Constant):
                keyword.value = ast.copy_location(helper("decided", keyword.value), keyword.value)
        node.args = [ast.copy_location(helper("decided", x), x) if isinstance(x, ast.Name) else x for x in node.args]
        node.func = ast.copy_location(helper("symbolic", node.func), node)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.slice, ast.Constant) or isinstance(node.ctx, ast.Store):
            node.value = ast.copy_location(helper("indexed", node.value), node)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot) and _is_flag(node.comparators[0]):
            node.left = ast.copy_location(helper("decided", node.left), node)
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        node.subject = self.visit(node.subject)
        if any(isinstance(part, ast.MatchClass) for case in node.cases for part in ast.walk(case.pattern)):
            node.subject = ast.copy_location(helper("classified", node.subject), node)
        for case in node.cases:  # A pattern may hold no call.
            case.guard = case.guard and self.visit(case.guard)
            case.body = list(map(self.visit, case.body))
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        """`[y for x in xs if c]` is `collected(lambda out: each(xs, lambda v: [out.append(y) for x in (v,) if c]))`."""
        shares_variables = any(isinstance(inner, ast.NamedExpr | ast.Lambda) for inner in ast.walk(node))
        self.generic_visit(node)
        if shares_variables:
            return node
        step: ast.expr = ast.Call(ast.Attribute(variable("_ptec_list"), "append", ast.Load()), [node.elt], [])
        for clause in reversed(node.generators):
            one = ast.comprehension(clause.target, ast.Tuple([variable("_ptec_item")], ast.Load()), clause.ifs, 0)
            step = helper("each", clause.iter, ast.Lambda(parameters("_ptec_item"), ast.ListComp(step, [one])))
        return helper("collected", ast.Lambda(parameters("_ptec_list"), step))
