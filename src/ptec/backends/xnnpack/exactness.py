"""Keeping from XNNPACK what it would only approximate, where the model can show the difference."""

import math

from ptec import ops
from ptec.backends import expansions
from ptec.backends.portable import layers as kernels
from ptec.backends.tiling import attention
from ptec.dtypes import DType
from ptec.ir import Function, Node, Trait, Value
from ptec.ops import Builder
from ptec.ops.attributes import Conv, Pool, Reduce, Resize
from ptec.ops.elementwise import BY_NAME
from ptec.passes.arithmetic import uniform
from ptec.passes.needs import Need, Needs
from ptec.passes.rewrite import InformedRules, rewrite_once
from ptec.passes.selective import can_be_exact
from ptec.shapes import Dim, lower, product
from ptec.target import Target

NARROW_ROW = 256  # From this width on, the optimized layer norm kernel takes its variance stably.
_DEPTHWISE_TAPS = (3, 4, 9, 25)
_EPSILONS = 1e-30, 0.5
_ROOTS = (BY_NAME["sqrt"], BY_NAME["rsqrt"])
_LOSE_INFINITY = (*_ROOTS, BY_NAME["log"])
_LOSE_NAN = tuple(BY_NAME[name] for name in ("exp", "log", "minimum", "maximum"))
_STEEP_AT_ZERO = (ops.DIV, *(BY_NAME[name] for name in ("log", "rsqrt", "floor", "ceil")))
_APPROXIMATED = (
    *_ROOTS,
    *(BY_NAME[name] for name in ("exp", "log", "sigmoid", "tanh")),
    *(ops.GELU, ops.ELU, ops.HARDSWISH, ops.SOFTMAX),
)
_KERNELS = {
    ops.SOFTMAX: ("_softmax.out",),
    ops.HARDSWISH: ("add.out", "clamp.out", "mul.out", "div.out"),
    ops.LINEAR: ("mm.out",),
    ops.MATMUL: ("bmm.out",),
    ops.CAST: ("_to_copy.out",),
}


def is_power_of_two(count: Dim) -> bool:
    return isinstance(count, int) and count.bit_count() == 1


def has_epsilon(x: Value) -> bool:
    """Whether `x` ends by adding a small number, as a variance does. Its root is then not whole, nor that of 0."""
    least, most = _EPSILONS
    add = x.made_by(ops.ADD)
    return add is not None and any(least < (uniform(term) or 0) < most for term in add.inputs)


def _shows_subnormal(node: Node, needs: Needs) -> bool:
    contents = needs.contents
    if node.op in _STEEP_AT_ZERO and contents[node.inputs[-1]].subnormal:
        return True
    computes = Trait.ELEMENTWISE in node.op.traits or node.op in (ops.LINEAR, ops.MATMUL, ops.MEAN)
    if not computes or Need.EXACT not in needs[node.output] or contents.is_learned_layer(node):
        return False
    return any(contents[x].subnormal for x in (*node.inputs, node.output))


def _difference(node: Node, needs: Needs) -> str | None:
    op, need = node.op, needs[node.output]
    operands = [needs.contents[x] for x in node.inputs]
    if op in _LOSE_INFINITY and (Need.TESTED in need or operands[0].hi == math.inf):
        return "XNNPACK would lose an infinity that the model makes or tests for"
    if op in _LOSE_NAN and (Need.TESTED in need or any(x.nan for x in operands)):
        return "XNNPACK would lose a NaN that the model makes or tests for"
    if op in _APPROXIMATED and Need.EXACT in need:
        return "XNNPACK approximates it, and a cast, a comparison or the edge of a domain follows"
    if op in _LOSE_NAN and Need.EXACT in need:
        return "XNNPACK would lose a NaN, and a cast, a comparison or the edge of a domain follows"
    if op is BY_NAME["rsqrt"] and not operands[0].avoids(0):
        return "XNNPACK's inverse root of 0 is NaN"
    if op is BY_NAME["neg"] and Need.EXACT in need:
        return "XNNPACK's negation of 0.0 is not -0.0"
    if op is BY_NAME["sqrt"] and need and not has_epsilon(node.inputs[0]):
        return "XNNPACK's square root of a square is not whole"
    if _shows_subnormal(node, needs):
        return "XNNPACK would take a subnormal number for 0"
    return None


def refusal(node: Node, needs: Needs, target: Target) -> str | None:
    """Why a node that XNNPACK could take must run on a kernel instead."""
    reason = _difference(node, needs)
    return reason if reason and can_be_exact(target, node, *_KERNELS.get(node.op, (f"{node.op}.out",))) else None


def _is_finite(layer: Node, needs: Needs) -> bool:
    return Need.TESTED not in needs[layer.output] and needs.contents[layer.inputs[0]].is_finite


def keep_infinity_in_its_windows(b: Builder, node: Node[Conv], needs: Needs) -> Value | None:
    """XNNPACK's depthwise kernels multiply some neighbours of a window by 0, unless they have just as many taps."""
    weight, taps = node.inputs[1], product(node.inputs[1].shape[2:])
    if not weight.is_constant or weight.shape[:2] != (node.attrs.groups, 1) or weight.dtype is not DType.float32:
        return None
    if taps in _DEPTHWISE_TAPS or taps > max(_DEPTHWISE_TAPS) or _is_finite(node, needs):
        return None
    return kernels.conv(b, node) if can_be_exact(b.target, node, "convolution.out") else None


def resize_by_kernel(b: Builder, node: Node[Resize], needs: Needs) -> Value | None:
    """XNNPACK interpolates by differences. That rounds a mask's halves otherwise, and makes NaN of infinities."""
    decides = Need.EXACT in needs[node.output] and not needs.contents[node.inputs[0]].learned
    if (_is_finite(node, needs) and not decides) or not can_be_exact(b.target, node, "upsample_bilinear2d.vec_out"):
        return None
    return kernels.resize_bilinear(b, node)


def divide_sum(b: Builder, node: Node[Reduce], needs: Needs) -> Value | None:
    """XNNPACK multiplies by 1 / n, and then the mean of 41 ones is less than 1."""
    [x], axes = node.inputs, node.attrs.axes
    count = product(x.shape[axis] for axis in axes)
    if not needs[node.output] or x.dtype is not DType.float32 or is_power_of_two(count):
        return None
    return expansions.exact_mean(b, x, axes)


def divide_window(b: Builder, node: Node[Pool], needs: Needs) -> Value | None:
    """Likewise, and its pooling also turns NaN into -inf."""
    [x], need = node.inputs, needs[node.output]
    if x.dtype is not DType.float32:
        return None
    if not _is_finite(node, needs):
        return kernels.avg_pool(b, node) if can_be_exact(b.target, node, "avg_pool2d.out") else None
    if node.op is ops.SUM_POOL:
        return None
    is_padded, area = any(map(sum, node.attrs.pads)), math.prod(node.attrs.window)
    if not need or (is_power_of_two(area) and not is_padded):
        return None
    total = b.apply(ops.SUM_POOL, node.attrs, x)
    if not is_padded:
        return b.div(total, area)
    return b.div(total, b.apply(ops.SUM_POOL, node.attrs, b.full((1, 1, *x.shape[2:]), 1, x.dtype)))


def centre_rows(b: Builder, node: Node, needs: Needs) -> Value | None:
    """A row may be constant, or have a large mean, unless learned layers made it."""
    (x, *affine), width = node.inputs, node.output.shape[-1]
    takes_one_pass = not isinstance(width, int) and lower(width) < NARROW_ROW
    if x.dtype is not DType.float32 or (needs.contents[x].learned and not takes_one_pass):
        return None
    for _ in range(2):  # As `Builder.centred` does.
        x = b.sub(x, expansions.exact_mean(b, x, [-1]))
    return b.copy(node, x, *affine)


def keep_exact(function: Function, target: Target) -> None:
    """Gives the operations that cannot simply be refused a form that comes out as in eager."""
    rules: InformedRules[Needs] = {
        ops.MEAN: divide_sum,
        ops.AVG_POOL: divide_window,
        ops.RESIZE_BILINEAR: resize_by_kernel,
        ops.SUM_POOL: divide_window,
        ops.CONV: keep_infinity_in_its_windows,
        ops.LAYER_NORM: centre_rows,
        ops.ATTENTION: lambda b, node, _: attention.fill_by_product(b, node),
    }
    rewrite_once(function, target, rules, Needs(function))
