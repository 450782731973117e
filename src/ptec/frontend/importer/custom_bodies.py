"""Tracing the Python body of a `torch.library.custom_op`, if one graph can stand for all of its calls."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._guards import detect_fake_mode
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch.fx.node import map_aggregate
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

from ptec import shapes
from ptec.errors import UnsupportedError
from ptec.frontend.capture.patches.size_tests import SizeTest, noting_size_tests
from ptec.frontend.importer import tracing
from ptec.frontend.importer.scalars import SCALAR_FUNCTIONS
from ptec.frontend.importer.tracing import Arguments, Trace, leaves
from ptec.frontend.squeezes import is_squeeze, named_sizes
from ptec.frontend.symbolic import Symbols, holds_from_two
from ptec.ir import Value
from ptec.ops import Builder, from_torch


def body_of(op: OpOverload) -> Callable[..., Any] | None:
    """What eager runs on a CPU."""
    kernels = OPDEFS[op.name()]._backend_fns if op.name() in OPDEFS else {}
    return kernels.get("cpu") or kernels.get(None)


@contextmanager
def blaming_body(op: OpOverload) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        if op.namespace == "prims":  # PyTorch defines these as custom operators, but the user cannot change them.
            raise UnsupportedError("the runtime has no kernel for it") from error
        fix = "" if op._schema.is_mutable else f", or define {op._schema.name}.out and register it with the runtime"
        raise UnsupportedError(f"it has no out variant, and its body is refused: {error}. Change that{fix}") from error


def trace_body(op: OpOverload, arguments: Arguments) -> Trace:
    """Python's own state, such as a counter or `random`, is found by tracing twice."""
    trace = _trace_once(op, arguments)
    if not _is_same(trace.result, _trace_once(op, arguments).result):
        raise UnsupportedError("it does something else each time that it runs")
    writable = _writable(op, arguments, trace.result.graph)
    for node in trace.result.graph.nodes:
        if isinstance(node.target, OpOverload):
            _refuse_hidden_effects(node, writable)
            _refuse_varying_rank(node, trace.symbols)
    return trace


def _trace_once(op: OpOverload, arguments: Arguments) -> Trace:
    body, envs = body_of(op), []
    tests: dict[SizeTest, None] = {}

    def watched(*args: Any, **kwargs: Any) -> Any:
        mode = detect_fake_mode()
        assert body and mode and mode.shape_env
        envs.append(mode.shape_env)
        with noting_size_tests(tests):
            return body(*args, **kwargs)

    # Otherwise native code would be handed a null pointer for a tensor's data.
    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        trace = tracing.trace(watched, arguments)
    for test in tests:
        _refuse_small_size_test(test, trace.symbols)
    if envs[0].deferred_runtime_asserts:
        insert_deferred_runtime_asserts(trace.result, envs[0], op.name(), export=True)
        trace.result.recompile()
    return trace


def _is_same(first: fx.GraphModule, second: fx.GraphModule) -> bool:
    if first.code != second.code:
        return False
    names = [str(node.target) for node in first.graph.find_nodes(op="get_attr")]
    pairs = [(getattr(first, name), getattr(second, name)) for name in names]
    return all(
        a is b or (a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True))
        for a, b in pairs
        if isinstance(a, torch.Tensor)
    )


def _refuse_small_size_test(test: SizeTest, symbols: Symbols) -> None:
    """PyTorch decides a test as if no size were 0 or 1, and keeps no record of it."""
    if not symbols.knows(test.left) or not symbols.knows(test.right):
        return
    compare = SCALAR_FUNCTIONS[test.compare.__name__]
    condition = compare(symbols.convert(test.left), symbols.convert(test.right))
    if isinstance(condition, shapes.Expr) and any(map(holds_from_two, (condition, shapes.negate(condition)))):
        raise UnsupportedError(f"the test {condition} at {test.line} goes the other way for a size of 0 or 1")


def _refuse_varying_rank(node: fx.Node, symbols: Symbols) -> None:
    for size in named_sizes(node).values() if is_squeeze(node) else ():
        if not isinstance(size, torch.SymInt):
            continue
        if not symbols.knows(size.node.expr) or shapes.lower(symbols.convert(size)) <= 1:
            raise UnsupportedError("it squeezes an axis that has a size of 1 on some calls only")


def _writable(op: OpOverload, arguments: Arguments, graph: fx.Graph) -> set[fx.Node]:
    """The inputs of the graph that `mutates_args` names."""
    args, kwargs = arguments
    given = dict(zip((parameter.name for parameter in op._schema.arguments), args, strict=False)) | kwargs
    declared = {parameter.name for parameter in op._schema.arguments if parameter.is_write}
    owners = [name for name, value in given.items() for _ in tracing.variables(((value,), {}))]
    return {node for node, name in zip(graph.find_nodes(op="placeholder"), owners, strict=True) if name in declared}


def _base(node: Any) -> Any:
    """The node that made the memory which `node` is a view of."""
    while node.op == "call_function":
        is_view = isinstance(node.target, OpOverload) and any(x.alias_info for x in node.target._schema.returns)
        if not is_view and node.target is not operator.getitem:
            break
        node = node.kwargs.get("out") or node.args[0]
    return node


def _refuse_hidden_effects(node: Any, writable: set[fx.Node]) -> None:
    schema = node.target._schema
    given = dict(zip((parameter.name for parameter in schema.arguments), node.args, strict=False)) | node.kwargs
    written = leaves([given.get(parameter.name) for parameter in schema.arguments if parameter.is_write])
    for base in map(_base, filter(None, written)):
        if base.op != "call_function" and base not in writable:
            raise UnsupportedError("it changes a tensor that `mutates_args` does not name")
    if schema.name.startswith("aten::as_strided") and _base(node.args[0]).op == "placeholder":
        raise UnsupportedError("it calls as_strided on an argument, whose layout is not known")


def as_declared(b: Builder, results: Any, declared: Trace) -> Any:
    """The rest of the model was traced with the results of `register_fake`, so the body's must be like those."""
    fakes = leaves(declared.result)
    if len(fakes) != len(leaves(results)):
        raise UnsupportedError("it gives another number of results than its fake implementation")
    remaining = iter(fakes)

    def conform(result: Any) -> Any:
        fake = next(remaining)
        if not isinstance(result, Value):
            return result
        fault = UnsupportedError(f"it gives {result.type}, and its fake implementation does not")
        if not isinstance(fake, torch.Tensor) or (from_torch(fake.dtype), fake.dim()) != (result.dtype, result.rank):
            raise fault
        shape = [
            _declared_size(size, ours, declared.symbols) for size, ours in zip(fake.shape, result.shape, strict=True)
        ]
        if any(shapes.equal(*pair) is False for pair in zip(shape, result.shape, strict=True)):
            raise fault
        return b.conform(result, shape)

    return map_aggregate(results, conform)


def _declared_size(size: Any, ours: shapes.Dim, symbols: Symbols) -> Any:
    is_from_data = isinstance(size, torch.SymInt) and not symbols.knows(size.node.expr)
    return ours if is_from_data else symbols.convert(size)
