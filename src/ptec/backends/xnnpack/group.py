"""The nodes of one call of XNNPACK, which fails on some empty tensors."""

from collections.abc import Sequence
from dataclasses import replace

from ptec import ops
from ptec.backends.xnnpack.barriers import is_barrier
from ptec.backends.xnnpack.blob import Blob
from ptec.backends.xnnpack.nodes import encode
from ptec.backends.xnnpack.plain import plain
from ptec.ir import Function, Node, Value
from ptec.ops.calls import DelegateCall, Operand
from ptec.shapes import Dim, product
from ptec.shapes.algebra import terms_of

_MOST_NODES = 1000  # With at most four operands each, this keeps under the runtime's 4096 arguments.
_PRODUCTS = (ops.LINEAR, ops.CONV, ops.CONV_TRANSPOSE, ops.MATMUL)
_NEEDS_ELEMENTS = (ops.SOFTMAX, ops.MATMUL, ops.MEAN)


def _factors(size: Dim) -> set[Dim]:
    terms = terms_of(size)
    return set(next(iter(terms))) if len(terms) == 1 else {size}  # A sum is its own only factor.


class XnnpackGroup:
    """It is skipped when a fragile size is 0, so all that it makes must then be empty."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._count = 0
        self._fragile: set[Dim] = set()
        self._in_all: set[Dim] = set()

    def _zeros(self, sizes: Sequence[Dim]) -> set[Dim]:
        """The factors of these sizes that may be zero."""
        return {factor for size in sizes for factor in _factors(size) if self._function.may_be_zero(factor)}

    def _fragile_sizes(self, node: Node) -> set[Dim]:
        """Those at whose 0 XNNPACK fails, where it should do nothing."""
        op, shape = plain(node), node.output.shape
        if op in ops.IMAGE_LAYERS:  # With no images, it takes their height and width from uninitialized memory.
            return self._zeros(shape[:1])
        if op in _NEEDS_ELEMENTS:
            return self._zeros(shape)
        return self._zeros(shape[-1:]) if node.op is ops.LINEAR else set()

    def add(self, node: Node) -> bool:
        zeros = self._zeros(node.output.shape)
        fragile = self._fragile | self._fragile_sizes(node)
        in_all = (self._in_all & zeros) if self._count else zeros
        if self._count == _MOST_NODES or not fragile <= in_all:
            return False
        self._count += 1
        self._fragile, self._in_all = fragile, in_all
        return True

    def call(self, nodes: list[Node], needed: set[Value]) -> tuple[Node, list[Value]]:
        makers = [node for node in nodes if node.output in needed or is_barrier(node.output)]
        outputs = [node.output for node in makers]
        blob = Blob(outputs)
        encode(blob, nodes, outputs)
        fragile = {size for node in nodes for size in self._fragile_sizes(node)}
        attrs = DelegateCall(
            blob.finish(),
            arguments=tuple(map(Operand, range(len(blob.inputs)))),
            origins=tuple(node.origin for node in makers),
            unless_zero=product(sorted(fragile, key=str)) if fragile else None,
        )
        products = tuple(node.origin for node in nodes if plain(node) in _PRODUCTS)
        origin = replace(products[0], products=products) if products else nodes[0].origin
        return Node(ops.DELEGATE, blob.inputs, [value.type for value in outputs], attrs, origin), outputs
