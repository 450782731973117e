"""A feed-forward layer as a sum over blocks of its hidden width.

The second product is then shallow enough that the rows which it works on stay in the first cache, and a block of the
hidden tensor stays in the second. It assumes constant weights that nothing else uses, since each is stored in parts.
Only the order of the last sum changes. The number of rows has no say, so that methods still share their weights.
"""

from functools import cache, reduce

from ptec import ops
from ptec.backends.tiling.rows import feed_forward
from ptec.dtypes import DType
from ptec.ir import Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Slice
from ptec.passes import Rules
from ptec.shapes import ceil_div

RULES = Rules()
_MOST_BLOCKS = 8


def _can_be_parted(node: Node) -> bool:
    if isinstance(node.attrs, Slice):
        return node.attrs.step == 1 and isinstance(node.attrs.start, int)
    if node.op is ops.LINEAR:
        return node.inputs[1].only_user is node and node.inputs[1].dtype is DType.float32
    return True


@RULES.on(ops.LINEAR)
def feed_forward_by_columns(b: Builder, node: Node) -> Value | None:
    (hidden, weight, *bias), profile = node.inputs, b.target.profile
    width = hidden.shape[-1]
    if not isinstance(width, int) or width <= profile.deepest_product:
        return None
    if not (found := feed_forward(node)) or not all(map(_can_be_parted, found[1])):
        return None
    blocks = min(ceil_div(width, profile.hidden_block), _MOST_BLOCKS)
    block = profile.column_step * ceil_div(width, blocks * profile.column_step)

    @cache
    def columns(x: Value, start: int, count: int) -> Value:
        if not (maker := x.node):
            return x if x.shape[-1:] in ((), (1,)) else b.slice(x, -1, start, count)
        if isinstance(maker.attrs, Slice):
            return columns(maker.inputs[0], maker.attrs.start + start, count)
        if maker.op is ops.LINEAR:
            operands = [maker.inputs[0], *(b.slice(part, 0, start, count) for part in maker.inputs[1:])]
        else:
            operands = [columns(operand, start, count) for operand in maker.inputs]
        b.origin = maker.origin
        return b.copy(maker, *operands)

    def term(start: int) -> Value:
        count = min(block, width - start)
        x, b.origin = columns(hidden, start, count), node.origin
        return b.linear(x, b.slice(weight, 1, start, count), *(() if start else bias))

    return reduce(b.add, map(term, range(0, width, block)))
