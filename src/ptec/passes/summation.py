"""Long sums in stages. Kernels add one element at a time, which in float32 is a thousandth off after a million."""

from ptec import ops
from ptec.dtypes import DType
from ptec.ir import Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Reduce
from ptec.ops.quantized import DEQUANTIZE
from ptec.passes.rewrite import Rules
from ptec.shapes import ceil_div, product, upper

RULES = Rules()

_LONGEST = 1 << 14
_RUN = 1 << 10


@RULES.on(ops.SUM, ops.MEAN)
def add_in_stages(b: Builder, node: Node[Reduce]) -> Value | None:
    [x], (*outer, axis) = node.inputs, node.attrs.axes
    count = product(x.shape[at] for at in node.attrs.axes)
    if x.dtype is not DType.float32 or upper(count) <= _LONGEST or x.op is DEQUANTIZE:  # Codes add exactly.
        return None
    if outer:
        total = b.reduce(ops.SUM, b.reduce(ops.SUM, x, [axis]), outer)
    else:
        padded = b.pad(x, [(0, -count % _RUN), *[(0, 0)] * (x.rank - 1 - axis)])
        runs = b.respell(padded, (*x.shape[:axis], ceil_div(count, _RUN), _RUN, *x.shape[axis + 1 :]))
        total = b.reduce(ops.SUM, b.reduce(ops.SUM, runs, [axis + 1], keep=False), [axis])
    return total if node.op is ops.SUM else b.div(total, count)
