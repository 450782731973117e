"""Which tensors `static` holds as 8-bit codes: those on the way from one layer to the next."""

from ptec import ops
from ptec.dtypes import DType
from ptec.ir import Function, Node, Op, Value
from ptec.ops.attributes import Pad
from ptec.ops.elementwise import BY_NAME

_LAYERS: tuple[Op, ...] = (ops.CONV, ops.CONV_TRANSPOSE, ops.LINEAR)
# Their result is on the grid of their operands.
_SELECTIONS: tuple[Op, ...] = (ops.RESHAPE, ops.PERMUTE, ops.SLICE, ops.MAX_POOL, ops.PAD, ops.CONCAT)
_ARITHMETIC: tuple[Op, ...] = (ops.ADD, ops.SUB, ops.MUL)
_FUNCTIONS: tuple[Op, ...] = (
    *(ops.CLAMP, ops.SILU, ops.HARDSWISH, ops.GELU, ops.LEAKY_RELU, ops.ELU, BY_NAME["sigmoid"], BY_NAME["tanh"]),
    *(ops.MEAN, ops.AVG_POOL, ops.RESIZE_BILINEAR),
)


def is_layer(node: Node) -> bool:
    if node.op not in _LAYERS or node.output.dtype is not DType.float32 or node.inputs[0].is_constant:
        return False
    weight = node.inputs[1]
    if not all(x.is_constant for x in node.inputs[1:]) or not weight.weight.is_learned or 0 in weight.shape:
        return False
    return all(bool(x.weight.tensor().isfinite().all()) for x in node.inputs[1:])


def _passes_codes(node: Node) -> bool:
    if node.op not in (*_SELECTIONS, *_ARITHMETIC, *_FUNCTIONS, ops.DIV) or node.output.dtype is not DType.float32:
        return False
    return not isinstance(node.attrs, Pad) or node.attrs.value == 0


def takes_varying_grid(layer: Node) -> bool:
    """Whether XNNPACK can round its input anew at each call, and give floats."""
    conv = layer.matching(ops.CONV)
    return layer.op is ops.LINEAR or (conv is not None and conv.attrs.groups == 1)


class Coverage:
    """Of the nodes outside any loop or branch."""

    def __init__(self, function: Function) -> None:
        self.layers = list(filter(is_layer, function.body))
        self._leading = {layer.inputs[0] for layer in self.layers}
        for node in reversed(list(function.body)):
            if _passes_codes(node) and node.output in self._leading:
                self._leading.update(node.inputs)
        self.static = [x for x in self.layers if x.output in self._leading or not takes_varying_grid(x)]
        # Each value that has a grid, with all that share it.
        self.sharing: dict[Value, tuple[Value, ...]] = {}
        self.makers: set[Node] = set()  # The nodes from codes to codes.
        static = set(self.static)
        for node in function.body:
            if node in static:
                self._cover(node, node.inputs[:1])
            elif _passes_codes(node) and any(x in self.sharing for x in node.inputs):
                self._follow(node)

    def _cover(self, node: Node, operands: tuple[Value, ...]) -> None:
        self.makers.add(node)
        for value in (*operands, node.output):
            self.sharing.setdefault(value, (value,))

    def _follow(self, node: Node) -> None:
        x = node.inputs[0]
        if node.op is ops.CLAMP and x.only_user and x.node in self.makers and x.op in (*_LAYERS, *_ARITHMETIC):
            del self.sharing[x]  # The two are one kernel.
            self._cover(node, ())
        elif node.output in self._leading and node.op is not ops.DIV and not any(x.is_constant for x in node.inputs):
            self._cover(node, node.inputs)
            if node.op in _SELECTIONS:
                joined = tuple(dict.fromkeys(y for x in (*node.inputs, node.output) for y in self.sharing[x]))
                self.sharing |= dict.fromkeys(joined, joined)
