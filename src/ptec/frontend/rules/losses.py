"""The losses whose decompositions would fix sizes, or pass through a mask as large as the logits."""

from typing import Any

from ptec import ops
from ptec.dtypes import FLOATS, DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.formulas import soft_maximum_of_zero
from ptec.frontend.rules.helpers.axes import along
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.indexing import gather
from ptec.frontend.rules.reductions import log_softmax
from ptec.ir import Value

_NONE, _MEAN = 0, 1


def _total(b: Importer, x: Value) -> Value:
    return b.reduce(ops.SUM, x, range(x.rank), keep=False)


def _reduced(b: Importer, losses: Value, reduction: int, weight: Value | None = None) -> Value:
    if reduction == _NONE:
        return losses
    return b.div(_total(b, losses), weight or losses.numel) if reduction == _MEAN else _total(b, losses)


def _class_axis(scores: Value) -> int:
    return min(scores.rank - 1, 1)


def _picked(
    b: Importer, scores: Value, target: Value, weight: Value | None, ignored: int
) -> tuple[Value, Value, Value]:
    """Each target's loss, the sum of the targets' weights, and which targets count."""
    axis = _class_axis(scores)
    target = b.reshape(b.cast(target, DType.int64), scores.shape[:axis] + scores.shape[axis + 1 :])
    counts = b.elementwise("ne", target, ignored)
    classes = b.where(counts, target, 0)
    shares = b.where(counts, b.take(weight, 0, classes) if weight else b.scalar(1, scores.dtype), 0)
    chosen = b.squeeze(gather(b, scores, axis, b.unsqueeze(classes, axis)), axis)
    return b.mul(b.where(counts, b.elementwise("neg", chosen), 0), shares), _total(b, shares), counts


@rule("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(b: Importer, scores: Value, target: Value, weight: Value | None, reduction: int, ignored: int) -> Value:
    losses, total_weight, _ = _picked(b, scores, target, weight, ignored)
    return _reduced(b, losses, reduction, total_weight)


@rule("cross_entropy_loss")
def cross_entropy(b: Importer, logits: Value, target: Value, weight: Value | None, *options: Any) -> Value:
    reduction, ignored, smoothing = options
    axis = _class_axis(logits)
    scores, classes = log_softmax(b, logits, axis), logits.shape[axis]
    weighted = b.mul(scores, along(b, weight, axis, logits.rank)) if weight else scores
    if target.dtype in FLOATS:
        shares = b.add(b.mul(b.cast(target, scores.dtype), 1 - smoothing), smoothing / classes if smoothing else 0)
        losses = b.elementwise("neg", b.reduce(ops.SUM, b.mul(weighted, shares), [axis], keep=False))
        return _reduced(b, losses, reduction)
    losses, total_weight, counts = _picked(b, scores, target, weight, ignored)
    if smoothing:
        spread = b.where(counts, b.reduce(ops.MEAN, weighted, [axis], keep=False), 0)
        losses = b.sub(b.mul(losses, 1 - smoothing), b.mul(spread, smoothing))
    return _reduced(b, losses, reduction, total_weight)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy(b: Importer, logits: Value, target: Value, *options: Any) -> Value:
    x, y = (Term(b, b.cast(value, b.dtype)) for value in (logits, target))
    weight, positive_weight = (Term(b, b.cast(value, b.dtype)) if value else None for value in options[:2])
    surprise = soft_maximum_of_zero(-x)
    losses = (1 - y) * x + (surprise * ((positive_weight - 1) * y + 1) if positive_weight else surprise)
    return _reduced(b, (losses * weight if weight else losses).value, options[2])
