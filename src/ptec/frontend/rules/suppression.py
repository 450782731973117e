"""torchvision's non-maximum suppression, as a loop over the boxes."""

from typing import Any, cast

from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.custom import has_out_variant
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.indexing import nonzero
from ptec.frontend.rules.sorting import stable_sort
from ptec.ir import Value
from ptec.shapes import Condition, Dim, Scalar


@rule("torchvision::nms.default")
def nms(b: Importer, boxes: Value, scores: Value, threshold: Scalar) -> Any:
    """Each box that is still there removes the worse ones that it overlaps. Memory is linear in the boxes."""
    if has_out_variant(b.operator):
        return NotImplemented
    [count] = scores.shape
    boxes = b.conform(boxes, (count, 4))
    if count == 0:
        return b.full([0], 0, DType.int64)
    order = stable_sort(b, scores, 0, descending=True)[1]
    ranked = b.take(boxes, 0, order)
    left, top, right, bottom = (Term(b, b.select(ranked, 1, column)) for column in range(4))
    areas = (right - left) * (bottom - top)
    ranks = Term(b, b.arange(count))

    def without_overlaps(best: Dim, kept: Value) -> list[Value]:
        def own(column: Term) -> Term:
            return Term(b, b.slice(column.value, 0, best, 1))

        width = (right.minimum(own(right)) - left.maximum(own(left))).clamp(0, None)
        height = (bottom.minimum(own(bottom)) - top.maximum(own(top))).clamp(0, None)
        common = width * height
        overlap = common / (own(areas) + areas - common)
        # Eager does not round the threshold to the type of the boxes.
        is_removed = (overlap.to(DType.float64) > threshold) & (ranks > best)
        return [(Term(b, kept) & ~is_removed).value]

    def visit(rank: Dim, kept: Value) -> list[Value]:
        is_kept = cast(Condition, b.item(b.select(kept, 0, rank)))
        return list(b.branch(is_kept, lambda: without_overlaps(rank, kept), lambda: [kept]))

    [kept] = b.loop(count, [b.full([count], True, DType.bool)], visit)
    return b.take(order, 0, b.squeeze(nonzero(b, kept), 1))
