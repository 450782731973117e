"""How closely each float tensor must follow eager, judged by what the graph goes on to do with it.

A rounding error is harmless until a cast, a comparison or the edge of a function's domain makes a step of it.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from enum import Flag, auto
from functools import reduce

from ptec import ops
from ptec.dtypes import FLOATS
from ptec.ir import Block, Function, Node, Op, Value
from ptec.ops.elementwise import BY_NAME, COMPARISONS
from ptec.passes.contents import PATIENCE, AllContents


class Need(Flag):
    NONE = 0
    SEEN = auto()  # It is returned, or a division magnifies it: what is a whole number in eager must be one here.
    EXACT = auto()  # Its last bit may decide something.
    TESTED = auto()  # The graph looks for infinities or NaN in it.


_DECIDES = Need.SEEN | Need.EXACT
_STEPS = frozenset(
    BY_NAME[name] for name in ("floor", "ceil", "round", "trunc", "sign", "fmod", "remainder", "floor_divide", "atan2")
)
_TESTS = (BY_NAME["isnan"], BY_NAME["isinf"])
_COMPARISONS = frozenset(BY_NAME[name] for name in COMPARISONS)
# The operand that a function's domain limits, and the numbers at which it ends or has a pole.
_EDGES: dict[Op, tuple[int, tuple[int, ...]]] = {
    ops.DIV: (1, (0,)),
    BY_NAME["log1p"]: (0, (-1,)),
    BY_NAME["acosh"]: (0, (1,)),
    **{BY_NAME[name]: (0, (0,)) for name in ("reciprocal", "sqrt", "rsqrt", "log", "log2", "log10", "pow")},
    **{BY_NAME[name]: (0, (-1, 1)) for name in ("acos", "asin", "atanh")},
}


def _is_special(x: Value) -> bool:
    return x.is_constant and not x.weight.tensor().isfinite().all()


class Needs:
    """Of every tensor in a function, as it is now."""

    def __init__(self, function: Function) -> None:
        self._found: dict[Value, Need] = {}
        self._find(function, AllContents(function))
        # A model that looks for infinities or NaN anywhere may expect them in any input.
        if any(Need.TESTED in need for need in self._found.values()):
            self._find(function, AllContents(function, suspects=function.body.parameters))

    def _find(self, function: Function, contents: AllContents) -> None:
        self.contents = contents
        self._add(function.body.results, Need.SEEN)
        updates = [function.body.results[index] for index in function.updates.values()]
        self._repeat(function.body, list(function.updates), updates)

    def __getitem__(self, value: Value) -> Need:
        return self._found.get(value, Need.NONE)

    def _add(self, values: Iterable[Value], need: Need) -> None:
        for value in values:
            if value.dtype in FLOATS and not value.is_constant:
                self._found[value] = self[value] | need

    def _pass_back(self, targets: Sequence[Value], sources: Sequence[Value]) -> bool:
        """Gives each source the needs of its target. Gives whether any of them is new."""
        before = [self[source] for source in sources]
        for target, source in zip(targets, sources, strict=True):
            self._add([source], self[target])
        return before != [self[source] for source in sources]

    def _repeat(self, block: Block, carried: Sequence[Value] = (), results: Sequence[Value] = ()) -> None:
        for turn in itertools.count():
            for node in reversed(list(block)):
                self._visit(node)
            if not self._pass_back(carried, results):
                return
            if turn == PATIENCE:
                self._add(results, reduce(operator.or_, map(self.__getitem__, results)))

    def _visit(self, node: Node) -> None:
        if node.op is ops.IF:
            for region in node.regions:
                self._pass_back(node.outputs, region.results)
                self._repeat(region)
        elif node.regions:
            body = node.regions[-1]
            for test in node.regions[:-1]:
                self._repeat(test)
                self._pass_back(test.parameters, body.parameters)
            self._pass_back(node.outputs, body.parameters)
            self._repeat(body, body.parameters, body.results)
            self._pass_back(body.parameters, node.inputs)
        else:
            if self._meets_infinity(node):
                self._add(node.outputs, _DECIDES)
            if need := self._of_operands(node):
                self._add(node.inputs, need)
            if node.op in _EDGES:
                self._note_edge(node)

    def _of_operands(self, node: Node) -> Need:
        need = Need.NONE
        for value in node.outputs:
            need |= self[value]
        if self.contents.is_learned_layer(node):  # It is rounded otherwise than in eager anyway.
            return need & Need.TESTED
        if self._tests(node):
            return _DECIDES | Need.TESTED
        is_discrete = any(value.dtype not in FLOATS and value.users for value in node.outputs)
        return need | _DECIDES if is_discrete or node.op in _STEPS or node.op is ops.ITEM else need

    def _meets_infinity(self, node: Node) -> bool:
        """Times a subnormal number an infinity stays one, but times 0 it is NaN."""
        if node.op not in (ops.MUL, ops.MATMUL, ops.LINEAR):
            return False
        factors = [self.contents[x] for x in node.inputs[:2]]
        return any(x.infinite for x in factors) and any(x.subnormal for x in factors)

    def _tests(self, node: Node) -> bool:
        if node.op not in _COMPARISONS:
            return node.op in _TESTS
        x, y = node.inputs
        return x is y or any(map(_is_special, node.inputs))

    def _note_edge(self, node: Node) -> None:
        position, edges = _EDGES[node.op]
        operand = node.inputs[position]
        contents = self.contents[operand]
        is_inside = all(map(contents.avoids, edges)) or (node.op.name == "sqrt" and contents.lo >= 0)
        self._add([operand], Need.SEEN if is_inside and not contents.subnormal else _DECIDES)
