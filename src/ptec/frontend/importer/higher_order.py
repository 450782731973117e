"""Operators that hold graphs: branches, loops, and the wrappers of `no_grad` and `autocast`."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from ptec import shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.graphs import mutates
from ptec.frontend.importer.aliasing import Variable
from ptec.frontend.importer.bodies import inlined, trial, values_of
from ptec.frontend.importer.walker import Walker, higher_order
from ptec.ir import Value
from ptec.ops import Builder

_SCALAR_TYPES = {bool: DType.bool, int: DType.int64, float: DType.float64}


def _boxed(b: Builder, x: Any) -> Value:
    """Regions take and give tensors only, so a scalar travels as one."""
    return x if isinstance(x, Value) else b.scalar(x, _SCALAR_TYPES[shapes.kind_of(x)])


def _unboxed(b: Builder, values: Sequence[Value], like: Sequence[Any]) -> list[Any]:
    return [x if isinstance(model, Value) else b.item(x) for x, model in zip(values, like, strict=True)]


def _variables(values: Sequence[Any]) -> list[Any]:
    return [Variable(x) if isinstance(x, Value) else x for x in values]


def _changed(operands: Sequence[Any]) -> set[int]:
    return {at for at, operand in enumerate(operands) if isinstance(operand, Variable) and operand.version}


def _run(walker: Walker, graph: fx.GraphModule, values: Sequence[Any]) -> list[Any]:
    operands = _variables(values)
    results = inlined(walker, graph, operands)
    if _changed(operands):
        raise UnsupportedError("its body changes a tensor from outside; return the new value instead")
    return results


def _written_by(walker: Walker, graph: fx.GraphModule, values: Sequence[Any]) -> set[int]:
    """Which of its operands the graph changes."""
    operands = _variables(values)
    if mutates(graph):
        with trial(walker.b):
            inlined(walker, graph, operands)
    return _changed(operands)


def _carry(b: Builder, results: Sequence[Any], carried: Sequence[Value]) -> list[Value]:
    return [b.conform(_boxed(b, x), model.shape) for x, model in zip(results, carried, strict=True)]


@higher_order("cond")
def _cond(walker: Walker, predicate: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Any) -> Any:
    b, values = walker.b, values_of(operands)
    given: list[Any] = []
    condition: Any = b.item(b.cast(predicate.read(), DType.bool)) if isinstance(predicate, Variable) else predicate

    written = sorted(_written_by(walker, then, values) | _written_by(walker, otherwise, values))

    def side(graph: fx.GraphModule) -> list[Value]:
        own = _variables(values)
        given[:] = inlined(walker, graph, own)
        return [own[at].read() for at in written] + [_boxed(b, x) for x in given if x is not None]

    merged = b.branch(condition, lambda: side(then), lambda: side(otherwise))
    for at, value in zip(written, merged, strict=False):
        operands[at].write(b, value)
    results = iter(_variables(_unboxed(b, merged[len(written) :], [x for x in given if x is not None])))
    return [None if x is None else next(results) for x in given]


@higher_order("while_loop")
def _while_loop(walker: Walker, test: fx.GraphModule, body: fx.GraphModule, carried: Any, others: Any) -> Any:
    b, first, others = walker.b, values_of(carried), values_of(others)

    def run(graph: fx.GraphModule, values: Sequence[Value]) -> list[Any]:
        return _run(walker, graph, _unboxed(b, values, first) + others)

    last = b.while_loop(
        [_boxed(b, x) for x in first],
        lambda *values: b.cast(_boxed(b, run(test, values)[0]), DType.bool),
        lambda *values: _carry(b, run(body, values), values),
    )
    return _variables(_unboxed(b, last, first))


@higher_order("scan")
def _scan(walker: Walker, body: fx.GraphModule, carried: Any, sequences: Any, others: Any) -> Any:
    b = walker.b
    first, sequences, others = values_of(carried), values_of(sequences), values_of(others)
    count = sequences[0].shape[0]

    def step(rows: Sequence[Value], state: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        results = _run(walker, body, [*state, *rows, *others])
        return _carry(b, results[: len(state)], state), results[len(state) :]

    # The stacks must exist before the loop, so the body is imported once for its types alone.
    with trial(b) as tried:
        row_types = [row.type for row in step([b.empty(x.shape[1:], x.dtype) for x in sequences], first)[1]]
        bound = {symbol for node in tried.walk() for symbol in node.binds}
    if shapes.symbols_in(t.shape for t in row_types) & bound:
        raise UnsupportedError("its steps give rows whose sizes depend on data")

    def iteration(index: shapes.Dim, *values: Value) -> list[Value]:
        state, rows = step([b.select(x, 0, index) for x in sequences], values[: len(first)])
        stacks = zip(values[len(first) :], rows, strict=True)
        return state + [b.write_slice(stack, b.unsqueeze(row, 0), 0, index) for stack, row in stacks]

    return _variables(b.loop(count, first + [b.empty((count, *t.shape), t.dtype) for t in row_types], iteration))


@higher_order("wrap_with_autocast")
def _autocast(walker: Walker, _device: str, _dtype: Any, enabled: bool, _cache: Any, graph: Any, *operands: Any) -> Any:
    if enabled:
        raise UnsupportedError("autocast is on; convert the model with `.to(dtype)` instead")
    return walker.run(graph, operands)


higher_order("map_impl")(lambda walker, body, sequences, others: _scan(walker, body, (), sequences, others))
higher_order("wrap_with_set_grad_enabled")(lambda walker, _enabled, graph, *operands: walker.run(graph, operands))
higher_order("invoke_subgraph")(lambda walker, graph, _identifier, *operands: walker.run(graph, operands))
higher_order("hints_wrapper")(lambda walker, graph, operands, _kwargs, hints: walker.run(graph, operands))
