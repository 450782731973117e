"""A sample's calls as one graph of steps, which runs only as far as it is asked to.

So all samples can be brought to one layer, and stay there while it is quantized. A tensor lasts until its last use.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor

from ptec import ops, shapes
from ptec.errors import PtecError, UnsupportedError
from ptec.ir import Function, Node, Trait, Value
from ptec.quantization import interpreter
from ptec.quantization.interpreter import Overrides, Symbols
from ptec.shapes import Expr


class Call(NamedTuple):
    method: str
    tensors: Sequence[Tensor]  # One for each input that is not a literal.
    # For the tensors, by position, that an earlier call returned: that call's position and its output's.
    links: Mapping[int, tuple[int, int]] = MappingProxyType({})


Calls = Sequence[Call]


def _is_last_row(node: Node) -> bool:
    if not (cut := node.matching(ops.SLICE)):
        return False
    return cut.attrs.length == 1 and shapes.same(cut.attrs.start + 1, cut.inputs[0].shape[cut.attrs.axis])


def _last_row_and_after(function: Function) -> set[Node]:
    """If the first result is computed from one last row alone: the slice that picks it, and the nodes that follow."""
    found: set[Node] = set()
    pending = list(function.body.results[:1])
    while pending:
        value = pending.pop()
        if value.is_constant or (node := value.node) in found:
            continue
        if not node or node.regions or node.binds or len(node.outputs) > 1 or Trait.UNIQUE in node.op.traits:
            return set()
        found.add(node)
        if not _is_last_row(node):
            if node.mentions() or not node.inputs:
                return set()
            pending += node.inputs
    is_closed = all(user in found or user is function.body.end for node in found for user in node.output.users)
    is_state = any(function.body.results[index].node in found for index in function.updates.values())
    return found if is_closed and not is_state and sum(map(_is_last_row, found)) == 1 else set()


class Methods:
    """What all tapes of some functions share."""

    def __init__(self, functions: Iterable[Function], every_row: Container[str] = ()) -> None:
        """A method in `every_row` that scores its last token scores each, along a new first axis of its result."""
        self.functions = {function.name: function for function in functions}
        nodes = [node for function in self.functions.values() for node in function.body]
        binders = {symbol: node for node in nodes for symbol in node.binds}
        self.reads = {node: node.reads() for node in nodes}
        self.binders = {node: [binders[s] for s in sorted(node.mentions(), key=str) if s in binders] for node in nodes}
        self.owners = {inner: node for node in nodes if node.regions for inner in node.nested()}
        self.stacked = {
            node for name, f in self.functions.items() if name in every_row for node in _last_row_and_after(f)
        }


class _Step:
    """A node in one call, or else a tensor that is given."""

    __slots__ = ("node", "readers", "results", "sources", "symbols", "waits")

    def __init__(self, node: Node | None, symbols: Symbols, results: list[Tensor] | None = None) -> None:
        self.node, self.symbols, self.results = node, symbols, results
        self.sources: list[_Source] = []
        self.waits: list[_Step] = []  # For its operands, and its symbols.
        self.readers = 0


_Source = tuple[_Step, int] | ops.Weight


def _symbols_of(function: Function, tensors: Sequence[Tensor]) -> Symbols:
    inputs = [entry for entry in function.inputs if isinstance(entry.value, Value)]
    symbols: Symbols = {}
    for entry, tensor in zip(inputs, tensors, strict=True):
        for dim, size in zip(entry.shape, tensor.shape, strict=True):
            if isinstance(dim, Expr) and len(dim.symbols) == 1 and not dim.symbols <= symbols.keys():
                [symbol] = dim.symbols  # Export allows only a * symbol + b.
                offset = shapes.evaluate(dim, {symbol: 0})
                symbols[symbol] = (size - offset) // max(1, shapes.evaluate(dim, {symbol: 1}) - offset)
    return symbols


class Tape:
    def __init__(self, methods: Methods, calls: Calls, overrides: Overrides) -> None:
        self._methods, self._overrides = methods, overrides
        self._steps: dict[Node, list[_Step]] = {}
        self._states: dict[str, _Source] = {}
        self._guards: list[_Step] = []
        self._outputs: list[list[_Source]] = []
        for call in calls:
            self._outputs.append(self._add(methods.functions[call.method], call))
        self._count_readers()

    def _add(self, function: Function, call: Call) -> list[_Source]:
        symbols = _symbols_of(function, call.tensors)
        known = {x: self._states.get(state.name, state.initial) for x, state in function.states.items()}
        inputs = [(entry.value, entry.dim_order) for entry in function.inputs if isinstance(entry.value, Value)]
        for (value, order), tensor in zip(inputs, call.tensors, strict=True):
            known[value] = _Step(None, symbols, [tensor.permute(order) if order else tensor]), 0
        for position, (earlier, output) in call.links.items():
            value, order = inputs[position]
            if not order:
                known[value] = self._outputs[earlier][output]
        steps: dict[Node, _Step] = {}
        for node in function.body:
            steps[node] = step = _Step(node, symbols)
            step.sources = [x.weight or known[x] for x in self._methods.reads[node]]
            step.waits = [source[0] for source in step.sources if isinstance(source, tuple)]
            step.waits += [steps[binder] for binder in self._methods.binders[node]]
            known.update((value, (step, index)) for index, value in enumerate(node.outputs))
            self._steps.setdefault(node, []).append(step)
        self._guards += [step for node, step in steps.items() if node.op is ops.GUARD]
        results = [x.weight or known[x] for x in function.body.results]
        for value, index in function.updates.items():
            if value in function.states:
                self._states[function.states[value].name] = results[index]
        return [results[output.index] for output in function.outputs if output.index is not None]

    def _count_readers(self) -> None:
        """Only steps that lead to an output count, or the others would keep their operands for ever."""
        pending = [source[0] for sources in self._outputs for source in sources if isinstance(source, tuple)]
        pending += self._guards
        while pending:
            step = pending.pop()
            step.readers += 1
            if step.readers == 1:
                pending += step.waits

    def _read(self, source: _Source) -> Tensor:
        if not isinstance(source, tuple):
            return source.tensor()
        step, index = source
        self._finish(step)
        assert step.results
        return step.results[index]

    def _computed(self, step: _Step, overrides: Overrides) -> list[Tensor]:
        node, operands = step.node, list(map(self._read, step.sources))
        assert node
        try:
            if node not in self._methods.stacked:
                return interpreter.run(node, operands, step.symbols, overrides)
            if (cut := node.matching(ops.SLICE)) and _is_last_row(node):
                return [operands[0].unsqueeze(cut.attrs.axis + 1).movedim(cut.attrs.axis, 0)]
            return [interpreter.run_on_each(node, operands, [not x.is_constant for x in node.inputs], overrides)]
        except UnsupportedError:
            raise
        except (PtecError, RuntimeError, IndexError, ZeroDivisionError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise PtecError(
                f"The model fails on a sample {node.origin}: {cause}. Give inputs that it takes."
            ) from error

    def _finish(self, goal: _Step) -> None:
        pending = [goal]
        while pending:
            step = pending[-1]
            if step.results is not None:
                pending.pop()
            elif earlier := [other for other in step.waits if other.results is None]:
                pending += reversed(earlier)
            else:
                step.results = self._computed(step, self._overrides)
                for other in step.waits:
                    other.readers -= 1
                    if not other.readers:
                        other.results = []

    def _waiting(self, node: Node) -> Iterator[_Step]:
        """The node's steps that are still to run."""
        return (step for step in self._steps.get(node, ()) if step.readers and step.results is None)

    def operands(self, node: Node, position: int) -> list[Tensor]:
        """That operand in each call, without running the node. Calls in which it has run already are left out."""
        return [self._read(step.sources[position]) for step in self._waiting(node)]

    def rehearse(self, node: Node, overrides: Overrides) -> None:
        """Runs the node for what the overrides see of it, and drops the results."""
        for step in self._waiting(node):
            for other in step.waits:
                self._finish(other)
            self._computed(step, {**self._overrides, **overrides})

    def outputs(self) -> list[list[Tensor]]:
        """Those of each call that are tensors."""
        for guard in self._guards:
            self._finish(guard)
        return [list(map(self._read, sources)) for sources in self._outputs]
