"""Signs in an exported program that it should be captured in another way."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_symbols

from ptec.frontend.checks import ASSERT
from ptec.frontend.graphs import all_nodes, input_nodes
from ptec.frontend.symbolic import SYMBOLIC


def _is_of_float_or_flag(interval: Any) -> bool:
    return bool(interval.is_float or (interval.lower, interval.upper) == (0, 1))


def has_unused_number(program: ExportedProgram) -> bool:
    """Whether the model reads a float or a boolean from a tensor, and no operator or result depends on it."""
    fakes: list[Any] = [node.meta.get("val") for _, node in input_nodes(program)]
    env = next((fake.fake_mode.shape_env for fake in fakes if hasattr(fake, "fake_mode")), None)
    from_data = env.var_to_range.keys() - env.backed_var_to_val.keys() if env else ()
    read = {symbol for symbol in from_data if env and _is_of_float_or_flag(env.var_to_range[symbol])}
    if not read:
        return False
    users = [n for n in all_nodes(program.graph_module) if n.op == "output" or isinstance(n.target, OperatorBase)]
    operands = [x.meta.get("val") for user in users if user.target is not ASSERT for x in user.all_input_nodes]
    return bool(read.difference(*(free_symbols(x) for x in operands if isinstance(x, (torch.Tensor, *SYMBOLIC)))))


def presumes_a_test(program: ExportedProgram) -> bool:
    """Strict mode takes a tensor for true where a builtin such as `any` or `min` tests it, and checks that it is."""
    checks = program.graph.find_nodes(op="call_function", target=ASSERT)
    tests = (test for check in checks for test in check.all_input_nodes if test.target is operator.eq)
    numbers = (number for test in tests for number in test.all_input_nodes)
    return any(isinstance(x.meta.get("val"), torch.SymBool) for number in numbers for x in number.all_input_nodes)


def can_affect_results(program: ExportedProgram, prefix: str) -> bool:
    """Whether the buffers whose names begin so reach an output, a check or any other tensor that is written."""
    own = {node for spec, node in input_nodes(program) if (spec.target or "").startswith(prefix)}
    reached = set(own)
    for node in program.graph.nodes:
        if reached.isdisjoint(node.all_input_nodes):
            continue
        reached.add(node)
        op = node.target
        is_view = isinstance(op, OpOverload) and any(result.alias_info for result in op._schema.returns)
        if is_view and node.args[0] in own:
            own.add(node)
        elif node.op == "output" or node.is_impure() or isinstance(op, HigherOrderOperator):
            return True
    return False


def fixed_axes(program: ExportedProgram) -> Iterator[str]:
    """Those of a derived Dim, such as `2 * n`, which export lets the model fix without a word."""
    for _, node in input_nodes(program):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            is_derived = isinstance(size, torch.SymInt) and not size.node._expr.is_Atom
            if is_derived and size.node.expr.is_number:
                yield f"{node.name}.shape[{axis}]"
