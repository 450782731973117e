"""Asking PyTorch about one operator call: the types of its results, or its decomposition."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._sympy.functions import Mod, PythonMod

from ptec import shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.symbolic import Symbols, holds_from_two
from ptec.ir import Value
from ptec.ops import to_torch
from ptec.shapes import Expr

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def leaves(arguments: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(arguments, found.append)
    return found


def variables(arguments: Arguments) -> list[Value | Expr]:
    """What is known only at run time: the inputs of a traced graph."""
    return [leaf for leaf in leaves(arguments) if isinstance(leaf, Value | Expr)]


def filled(arguments: Arguments, values: Any) -> Any:
    """The arguments as PyTorch takes them, with `values` in place of the variables."""
    remaining = iter(values)

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, list | tuple):  # Not `map_aggregate`, whose lists a decomposition could not change.
            return (list if isinstance(leaf, list) else tuple)(map(fill, leaf))
        if isinstance(leaf, dict):
            return {name: fill(value) for name, value in leaf.items()}
        if isinstance(leaf, Value | Expr):
            return next(remaining)
        return to_torch(leaf) if type(leaf) is DType else leaf

    return fill(arguments)


@dataclass
class Trace:
    result: Any
    symbols: Symbols
    node: torch.fx.Node | None = None  # The call, if it is one of a graph's. Its operands record eager's strides.


def _hints(sizes: list[Expr]) -> dict[Expr, int]:
    """Values to trace with, as far as possible none under 2, which PyTorch would take for constants."""
    ranges = {s: (max(s.lo, -64), s.hi if math.isfinite(s.hi) else max(s.lo, 0) + 64) for s in shapes.symbols_in(sizes)}
    options = []
    for share in (0.5, 1.0, 0.25):
        point = {s: int(lo + math.ceil((hi - lo) * share)) for s, (lo, hi) in ranges.items()}
        options.append({size: shapes.evaluate(size, point) for size in sizes})
    return max(options, key=lambda hints: sum(hint >= 2 for hint in hints.values()))


def _is_at_least_two(guard: Any) -> bool:
    """PyTorch asks this of a number of elements to choose strides, which mean nothing here."""
    return bool(isinstance(guard, sympy.GreaterThan) and guard.rhs == 2 and not guard.has(Mod, PythonMod))


@contextmanager
def _examples(arguments: Arguments, symbols: Symbols) -> Iterator[list[Any]]:
    """Fake operands, in a shape environment of their own. Whatever is assumed of their sizes must hold for all."""
    operands = variables(arguments)
    operand_shapes = [x.shape if isinstance(x, Value) else (x,) for x in operands]
    dims = [dim for shape in operand_shapes for dim in shape if isinstance(dim, Expr)]
    if any(dim.kind is bool for dim in dims):
        raise UnsupportedError("one of its flags is known only at run time")
    env = ShapeEnv(duck_shape=False)
    sizes: dict[Any, Any] = {}
    for dim in dict.fromkeys(dim for dim in dims if dim.kind is float):
        with env.ignore_fresh_unbacked_symbols():
            sizes[dim] = env.create_unbacked_symfloat()
        symbols.known[sizes[dim].node.expr] = dim
    for dim, value in _hints(list(dict.fromkeys(dim for dim in dims if dim.kind is int))).items():
        source = ConstantSource(f"size{len(sizes)}")
        hint = max(value, 2) if dim.lo >= 0 else value
        create = env.create_symbol if dim.lo >= 0 else env.create_unspecified_symbol
        symbol = create(hint, source, dynamic_dim=DimDynamic.DYNAMIC)
        symbols.known[symbol] = dim
        sizes[dim] = env.create_symintnode(symbol, hint=hint)
    with FakeTensorMode(shape_env=env, allow_non_fake_inputs=True), enable_python_dispatcher(), torch.no_grad():
        yield [
            torch.empty([sizes.get(dim, dim) for dim in x.shape], dtype=to_torch(x.dtype))
            if isinstance(x, Value)
            else sizes[x]
            for x in operands
        ]
    for guard in env.guards:
        condition = symbols.convert(guard.expr)
        if not holds_from_two(condition) and not _is_at_least_two(guard.expr):
            raise UnsupportedError(
                f"PyTorch can break it down only where {'its sizes are fixed' if condition is False else condition}"
            )
    symbols.ranges = dict(env.var_to_range)


def _traced(arguments: Arguments, run: Callable[[list[Any]], Any]) -> Trace:
    symbols = Symbols()
    try:
        with _examples(arguments, symbols) as examples:
            return Trace(run(examples), symbols)
    except UnsupportedError:
        raise
    except Exception as error:  # Decompositions raise every kind of error.
        raise UnsupportedError(f"PyTorch cannot trace it ({str(error).strip().partition(chr(10))[0][:160]})") from error


def fake_results(op: OpOverload, arguments: Arguments) -> Trace:
    def run(examples: list[Any]) -> Any:
        args, kwargs = filled(arguments, examples)
        return op(*args, **kwargs)

    return _traced(arguments, run)


@cache
def decompositions(op: OpOverload) -> list[Callable[..., Any]]:
    """PyTorch's ways to write `op` as other operators, the plainest first."""
    from torch._decomp import decomposition_table

    composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    ways: list[Callable[..., Any]] = [op.decompose] if composite else []
    if op in decomposition_table:
        ways.append(decomposition_table[op])
    return ways


def trace(function: Callable[..., Any], arguments: Arguments) -> Trace:
    """The graph of `function`, whose inputs are `variables(arguments)`."""

    def flat(*values: Any) -> Any:
        args, kwargs = filled(arguments, values)
        result = function(*args, **kwargs)
        if result is NotImplemented:
            raise UnsupportedError("PyTorch has no decomposition for these arguments")
        return tuple(result) if isinstance(result, tuple) else result  # A named tuple would be built by a node.

    return _traced(arguments, lambda examples: make_fx(flat, tracing_mode="symbolic")(*examples))
