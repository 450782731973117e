"""Shortcuts that are taken only where no result can show them, on every backend."""

from ptec import ops
from ptec.dtypes import FLOATS, DType
from ptec.ir import Function, Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Attention, Cast, Pool
from ptec.ops.calls import KernelCall
from ptec.ops.elementwise import BY_NAME
from ptec.passes.arithmetic import uniform
from ptec.passes.layout import unexpanded
from ptec.passes.needs import Need, Needs
from ptec.passes.rewrite import InformedRules, rewrite_once
from ptec.passes.selective import can_be_exact
from ptec.target import Target


def drop_zero(b: Builder, node: Node, needs: Needs) -> Value | None:
    """Adding 0.0 only clears the sign of -0.0. Assumes that nothing divides by the result, or takes its angle."""
    x, y = node.inputs
    if Need.EXACT in needs[node.output] or x.dtype not in FLOATS:
        return None
    for kept, other in (x, y), (y, x):
        if uniform(unexpanded(other)) == 0:
            return b.expand(kept, node.output.shape)
    return None


def keep_rounding(b: Builder, node: Node[Cast], needs: Needs) -> Value | None:
    """A result in half precision stays in float32 unless its rounding decides something."""
    if node.attrs.implicit and Need.EXACT in needs[node.output]:
        return b.cast(node.inputs[0], node.attrs.dtype)
    return None


def keep_nan_in_maximum(b: Builder, node: Node[Pool], needs: Needs) -> Value | None:
    """Neither backend's pooling lets NaN win."""
    [x] = node.inputs
    if not needs.contents[x].nan and Need.TESTED not in needs[node.output]:
        return None
    if not can_be_exact(b.target, node, "isnan.out", "_to_copy.out", "where.self_out"):
        return None
    nans = b.apply(ops.MAX_POOL, node.attrs, b.cast(b.elementwise("isnan", x), x.dtype))
    return b.where(b.cast(nans, DType.bool), float("nan"), b.apply(ops.MAX_POOL, node.attrs, x))


def clear_sign(b: Builder, node: Node, needs: Needs) -> Value | None:
    """The portable kernel leaves -0.0 as it is."""
    is_shown = node.output.dtype in FLOATS and Need.EXACT in needs[node.output]
    return b.add(b.copy(node, *node.inputs), 0.0) if is_shown else None


def find_dead_rows_on_mask(b: Builder, node: Node[Attention], needs: Needs) -> Value | None:
    """And not on the scores. Assumes that no score is -inf by itself."""
    operands = [needs.contents[x] for x in node.inputs[:2]]
    is_tested = Need.TESTED in needs[node.output] and not all(x.learned for x in operands)
    may_be_infinite = is_tested or any(x.infinite for x in operands)
    if may_be_infinite and can_be_exact(b.target, node, "amax.out", "eq.Tensor_out", "where.self_out"):
        return None
    return b.apply(node.op, node.attrs._replace(safe=False), *node.inputs)


def widen_running_sum(b: Builder, node: Node[KernelCall], needs: Needs) -> Value | None:
    """Eager adds in float64. A short row is added in float32, which assumes that its last bits decide nothing."""
    if node.attrs.kernel.name != "aten::cumsum.out" or node.output.dtype is not DType.float32:
        return None
    if Need.EXACT not in needs[node.output] or not can_be_exact(b.target, node, "_to_copy.out"):
        return None
    axis, wide = node.attrs.arguments[1], node.output.type._replace(dtype=DType.float64)
    return b.cast(b.call("cumsum.out", node.inputs[0], axis, wide.dtype, type=wide), DType.float32)


_RULES: InformedRules[Needs] = {
    ops.ADD: drop_zero,
    ops.CAST: keep_rounding,
    ops.KERNEL: widen_running_sum,
    ops.MAX_POOL: keep_nan_in_maximum,
    ops.ATTENTION: find_dead_rows_on_mask,
    BY_NAME["abs"]: clear_sign,
}


def settle_exactness(function: Function, target: Target) -> None:
    rewrite_once(function, target, _RULES, Needs(function))
