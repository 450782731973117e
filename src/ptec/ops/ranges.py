"""What is known at compile time about the elements of integer and boolean tensors."""

import math

from ptec.dtypes import FLOATS, DType
from ptec.ir import Trait, Value
from ptec.ops import elementwise, layers, movement
from ptec.ops.attributes import Arange, Clamp, Number
from ptec.shapes import lower, product, upper
from ptec.shapes.bounds import ANYTHING, Interval, multiply

_DEEPEST = 12


def _derived(value: Value, depth: int) -> Interval:
    node = value.node
    assert node
    attrs = node.attrs
    if isinstance(attrs, Arange):
        return lower(attrs.start), upper(attrs.start + attrs.length - 1)
    if isinstance(attrs, Number):
        return lower(attrs.value), upper(attrs.value)
    if Trait.MOVES in node.op.traits or node.op in (elementwise.CAST, movement.TAKE, layers.AMAX, layers.AMIN):
        return element_range(node.inputs[0], depth)
    if total := node.matching(layers.SUM):
        count = product(node.inputs[0].shape[axis] for axis in total.attrs.axes)
        return multiply(element_range(node.inputs[0], depth), (lower(count), upper(count)))
    if isinstance(attrs, Clamp):
        (lo, hi), a = attrs.bounds, element_range(node.inputs[0], depth)
        return min(max(a[0], lo), hi), min(max(a[1], lo), hi)
    if node.op in (elementwise.ADD, elementwise.SUB, elementwise.MUL):
        a, b = (element_range(operand, depth) for operand in node.inputs)
        if node.op is elementwise.MUL:
            return multiply(a, b)
        return (a[0] + b[0], a[1] + b[1]) if node.op is elementwise.ADD else (a[0] - b[1], a[1] - b[0])
    return ANYTHING


def element_range(value: Value, depth: int = _DEEPEST) -> Interval:
    """Bounds on every element. Nothing is claimed of floats, which may be NaN."""
    if value.dtype in FLOATS or not value.type.max_bytes:
        return ANYTHING
    if value.is_constant:
        tensor = value.weight.tensor().long()
        return int(tensor.min()), int(tensor.max())
    if value.dtype is DType.bool:
        return 0, 1
    lo, hi = _derived(value, depth - 1) if value.node and depth else ANYTHING
    half = 1 << (8 * value.dtype.itemsize - 1)
    least, most = (0, 2 * half - 1) if value.dtype.name.startswith("u") else (-half, half - 1)
    if value.dtype is DType.int64:  # A bound that is infinite says nothing, and is not an overflow.
        return (lo, hi) if all(math.isinf(end) or least <= end <= most for end in (lo, hi)) else ANYTHING
    return (lo, hi) if least <= lo and hi <= most else ANYTHING
