"""Lowering to the kernels that every build of the runtime can have."""

from functools import wraps

from ptec import ops
from ptec.backends.backend import Backend
from ptec.backends.portable import corrections, elementwise, layers, quantized
from ptec.backends.tiling import attention
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.ir import Function, Node, Op, Trait, Value
from ptec.ops import Builder
from ptec.ops.attributes import Unavailable
from ptec.ops.refusals import Refusals
from ptec.passes import SCHEDULE, SIMPLIFY, Pass, Rules, layout, merge_duplicates, remove_dead, rewrite, simplifying
from ptec.passes.rewrite import Rule, rewrite_once
from ptec.passes.selective import can_be_exact
from ptec.target import Target


def _skip_empty(b: Builder, node: Node) -> Value | None:
    """Several kernels fail where there is nothing to compute."""
    return b.empty(node.output.shape, node.output.dtype) if 0 in node.output.shape else None


_MOVEMENTS: tuple[Op, ...] = (ops.PAD, ops.TAKE, ops.EXPAND, ops.PERMUTE)
_LAYERS: tuple[Op, ...] = (ops.SOFTMAX, ops.LAYER_NORM, ops.LINEAR, ops.MATMUL, ops.SUM_POOL, *ops.REDUCTIONS)
_EMPTIES = Rules()
_EMPTIES.on(Trait.ELEMENTWISE, *_MOVEMENTS, *_LAYERS, *ops.IMAGE_LAYERS)(_skip_empty)
_RULES = _EMPTIES + corrections.RULES + elementwise.RULES + layers.RULES


def _centre_rows(b: Builder, node: Node, _: None) -> Value | None:
    """The kernel takes the variance in one pass, which cancels badly unless the mean is near 0."""
    x = node.inputs[0]
    if x.dtype is not DType.float32 or not can_be_exact(b.target, node, "mean.out", "sub.out"):
        return None
    return b.copy(node, b.centred(x, [-1]), *node.inputs[1:])


def _lower(function: Function, target: Target) -> None:
    """Leaves only calls, control flow, and the movements that the emitter tries to do without copying."""
    refusals = Refusals()

    def noting_refusals(rule: Rule) -> Rule:
        @wraps(rule)
        def attempt(b: Builder, node: Node) -> Value | list[Value] | None:
            try:
                return rule(b, node)  # type: ignore[return-value]
            except UnsupportedError as error:
                refusals.add(node.op.name, str(error), node.origin)
                return None

        return attempt

    for node in function.body.walk():
        if isinstance(node.attrs, Unavailable):
            refusals.add(node.attrs.operator, node.attrs.reason, node.origin)
    rules = Rules([(ops.RESHAPE, layout.merge_reshapes)]) + _RULES.wrapped(noting_refusals)
    rewrite(function, target, rules)
    refusals.raise_any()
    merge_duplicates(function)
    remove_dead(function)


# For whatever any backend leaves.
LOWER = (Pass("lower quantization", quantized.lower), Pass("lower to kernels", _lower))
PORTABLE = Backend(
    "portable",
    None,
    (
        Pass(
            "keep exact", lambda function, target: rewrite_once(function, target, {ops.LAYER_NORM: _centre_rows}, None)
        ),
        # No kernel runs attention as a whole, and its pieces can still be simplified.
        simplifying("tile", SIMPLIFY + attention.RULES),
        SCHEDULE,
    ),
)
