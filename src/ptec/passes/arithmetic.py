"""Arithmetic that need not be done."""

import math

from ptec import ops
from ptec.dtypes import FLOATS, DType
from ptec.ir import Node, Value
from ptec.ops import Builder, element_range
from ptec.ops.attributes import Cast, Clamp
from ptec.ops.elementwise import BY_NAME
from ptec.passes.rewrite import Rules

RULES = Rules()
_NEUTRAL = {ops.ADD: 0, ops.SUB: 0, ops.MUL: 1, ops.DIV: 1, ops.OR: 0, ops.AND: True}
_SCANNED_BYTES = 1 << 16


def uniform(x: Value) -> bool | int | float | None:
    """The value of every element, if `x` is a small constant that has only one."""
    if not x.is_constant or not 0 < x.type.max_bytes <= _SCANNED_BYTES:
        return None
    if x.numel == 1:
        return x.weight.scalar  # type: ignore[no-any-return]
    flat = x.weight.tensor().flatten()
    return flat[0].item() if flat[0] == flat[-1] and bool((flat == flat[0]).all()) else None


def _changes_a_zero(node: Node, zeros: Value) -> bool:
    """-0.0 + 0.0 is 0.0, and so is -0.0 - -0.0."""
    if node.op not in (ops.ADD, ops.SUB) or zeros.dtype not in FLOATS:
        return False
    return bool((zeros.weight.tensor().signbit() == (node.op is ops.SUB)).any())


@RULES.on(*_NEUTRAL)
def drop_neutral(b: Builder, node: Node) -> Value | None:
    if node.op is ops.AND and node.output.dtype is not DType.bool:
        return None
    x, y = node.inputs
    for kept, other in [(x, y)] if node.op in (ops.SUB, ops.DIV) else [(x, y), (y, x)]:
        if uniform(other) == _NEUTRAL[node.op] and not _changes_a_zero(node, other):
            return b.expand(kept, node.output.shape)
    return None


@RULES.on(ops.CLAMP)
def merge_clamps(b: Builder, node: Node[Clamp]) -> Value | None:
    """The second clamp moves the bounds of the first as it moves any number, so the two need not overlap."""
    [x], (lo, hi) = node.inputs, node.attrs.bounds
    if (lo, hi) == (-math.inf, math.inf):
        return x
    inner = x.made_by(ops.CLAMP)
    if not inner or x.only_user is not node:
        return None
    lo, hi = (min(max(bound, lo), hi) for bound in inner.attrs.bounds)
    return b.clamp(inner.inputs[0], None if lo == -math.inf else lo, None if hi == math.inf else hi)


@RULES.on(ops.CAST)
def merge_casts(b: Builder, node: Node[Cast]) -> Value | None:
    inner = node.inputs[0].made_by(ops.CAST)
    if not inner:
        return None
    [source], middle = inner.inputs, inner.output.dtype
    widens = source.dtype in FLOATS and middle in FLOATS and middle.itemsize > source.dtype.itemsize
    if widens or source.dtype is DType.bool or (inner.attrs.implicit and node.attrs.dtype is source.dtype):
        return b.cast(source, node.attrs.dtype, node.attrs.implicit)
    return None


@RULES.on(*(BY_NAME[name] for name in ("lt", "le", "gt", "ge")))
def decide_comparison(b: Builder, node: Node) -> Value | None:
    """Masks are often built from tests that cannot fail, such as `arange(n) >= 0`."""
    if node.inputs[0].dtype in FLOATS:
        return None
    small, large = map(element_range, node.inputs if node.op.name[0] == "l" else node.inputs[::-1])
    strict = node.op.name[1] == "t"
    always, never = small[1] + strict <= large[0], small[0] + strict > large[1]
    return b.full(node.output.shape, always, DType.bool) if always or never else None


@RULES.on(ops.WHERE)
def decide_where(b: Builder, node: Node) -> Value | None:
    condition, x, y = node.inputs
    chosen = uniform(condition)
    return None if chosen is None else b.expand(x if chosen else y, node.output.shape)


@RULES.on(BY_NAME["bitwise_not"])
def negate_as_logic(b: Builder, node: Node) -> Value | None:
    return b.elementwise(ops.NOT, node.inputs[0]) if node.output.dtype is DType.bool else None


@RULES.on(ops.NOT)
def drop_double_negation(b: Builder, node: Node) -> Value | None:
    inner = node.inputs[0].made_by(ops.NOT)
    return inner.inputs[0] if inner else None
