"""torchvision's operators. Where it does not load, they are defined here by plain loops, with the same schemas."""

import math
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
import torch
from torch.export import Dim

import ptec
from tests.support import check, compiled, exported, instructions

with suppress(ImportError, RuntimeError):
    import torchvision  # noqa: F401


def operator(schema, fake):
    def define(kernel):
        name = f"torchvision::{kernel.__name__}"
        if not hasattr(torch.ops.torchvision, kernel.__name__):
            torch.library.define(name, schema)
            torch.library.impl(name, "cpu", kernel)
            torch.library.register_fake(name, fake)
        return getattr(torch.ops.torchvision, kernel.__name__)

    return define


@operator(
    "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long),
)
def nms(boxes, scores, threshold):
    def overlap(a, b):
        common = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(min=0).prod()
        return float(common / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - common))

    kept = []
    for at in scores.argsort(descending=True, stable=True).tolist():
        if not any(overlap(boxes[better], boxes[at]) > threshold for better in kept):
            kept.append(at)
    return torch.tensor(kept, dtype=torch.long)


def bilinear(image, y, x):
    """With zeros around the image."""
    total = np.zeros(len(image))
    for row, column in product(range(image.shape[1]), range(image.shape[2])):
        if abs(y - row) < 1 and abs(x - column) < 1:
            total += image[:, row, column] * (1 - abs(y - row)) * (1 - abs(x - column))
    return total


@operator(
    "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, int sampling_ratio,"
    " bool aligned) -> Tensor",
    lambda x, boxes, scale, rows, columns, *_: x.new_empty(boxes.shape[0], x.shape[1], rows, columns),
)
def roi_align(x, boxes, scale, rows, columns, ratio, aligned):
    result, (height, width) = np.zeros((len(boxes), x.shape[1], rows, columns)), x.shape[2:]
    for at, (image, *edges) in enumerate(boxes.tolist()):
        left, top, right, bottom = (edge * scale - aligned / 2 for edge in edges)
        least = -math.inf if aligned else 1
        tall, wide = max(bottom - top, least) / rows, max(right - left, least) / columns
        down, across = (ratio, ratio) if ratio > 0 else (math.ceil(tall), math.ceil(wide))
        for row, column, i, j in product(range(rows), range(columns), range(down), range(across)):
            v, u = top + (row + (i + 0.5) / down) * tall, left + (column + (j + 0.5) / across) * wide
            if -1 <= v <= height and -1 <= u <= width:
                point = min(max(v, 0), height - 1), min(max(u, 0), width - 1)
                result[at, :, row, column] += bilinear(x[int(image)].numpy(), *point) / (down * across)
    return torch.from_numpy(result).to(x.dtype)


@operator(
    "(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, SymInt stride_w,"
    " SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt offset_groups,"
    " bool use_mask) -> Tensor",
    lambda x, weight, offset, *_: x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:]),
)
def deform_conv2d(x, weight, offset, mask, bias, sh, sw, ph, pw, dh, dw, groups, offset_groups, use_mask):
    (batch, channels), (kh, kw), (rows, columns) = x.shape[:2], weight.shape[2:], offset.shape[2:]
    images = x.unflatten(1, (offset_groups, -1)).numpy()
    samples = np.zeros((*images.shape[:3], rows, kh, columns, kw), np.float32)
    for n, group, row, i, column, j in product(*map(range, (batch, offset_groups, rows, kh, columns, kw))):
        tap = (group * kh + i) * kw + j
        down, across = offset[n, 2 * tap : 2 * tap + 2, row, column].tolist()
        value = bilinear(images[n, group], row * sh - ph + i * dh + down, column * sw - pw + j * dw + across)
        samples[n, group, :, row, i, column, j] = value * (float(mask[n, tap, row, column]) if use_mask else 1)
    spread = torch.from_numpy(samples).reshape(batch, channels, rows * kh, columns * kw)
    return torch.nn.functional.conv2d(spread, weight, bias, (kh, kw), groups=groups)


def detections(count, spread=4):
    """Whole corners and few scores, so that there are ties, boxes of no area and overlaps at the threshold."""
    corners = torch.randint(spread, (count, 2)).float()
    return torch.cat([corners, corners + torch.randint(4, (count, 2))], 1), torch.randint(5, (count,)) / 4


def by_boxes(most, inputs=2):
    return [{0: Dim("boxes", max=most)}] * inputs


def test_nms_keeps_what_eager_keeps():
    torch.manual_seed(0)
    two_fifths = torch.tensor([[0.0, 0, 5, 1], [0, 0, 2, 1]]), torch.tensor([1.0, 0.5])
    halves = torch.tensor([[0.0, 0, 2, 1], [0, 0, 1, 1]]), torch.tensor([0.5, math.nan])
    calls = detections(9), detections(30), detections(0), detections(1), detections(12, 50), two_fifths, halves
    check(lambda *found: (nms(*found, 0.4), nms(*found, 0.5)), *calls, dims=by_boxes(30))


def test_nms_by_class_of_the_boxes_that_pass_a_threshold():
    def model(boxes, scores, classes):
        apart = boxes + (classes * (boxes.max() + 1))[:, None]
        likely = scores > 0.3
        return boxes[likely][nms(apart[likely], scores[likely], 0.3)[:5]]

    torch.manual_seed(0)
    (boxes, scores), classes = detections(16), torch.randint(3, (16,))
    check(model, (boxes, scores, classes), (boxes, scores * 0, classes), (boxes, torch.eye(16)[3], classes))


@pytest.mark.parametrize("count", [0, 1])
def test_a_fixed_few_boxes(count):
    def model(x, boxes, scores):
        return nms(boxes, scores, 0.5), roi_align(x, torch.nn.functional.pad(boxes, (1, 0)), 1.0, 1, 1, 1, False)

    check(model, (torch.randn(1, 2, 4, 4), *detections(count)))


BOXES = torch.tensor([
    [0, 1.3, 0.7, 8.1, 6.2], [1, -7.1, -5.3, 21.2, 17.9], [1, 3, 3, 3, 3], [0, 9.1, 8.3, 2.2, 1.4],
    [1, 40, 40, 50, 50], [0, 0, 0, 12, 8], [1, 2.1, 7.3, 9.4, 1.2],
])  # fmt: skip


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (3, True), (0, False), (-1, True)])
def test_roi_align_inside_and_outside_the_image(ratio, aligned):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 5, 6)
    calls = (x, BOXES[:3]), (x, BOXES), (x, BOXES[:0]), (torch.randn(2, 3, 1, 7), BOXES[1:2])
    dims = [{2: Dim("height", max=8), 3: Dim("width", max=8)}, *by_boxes(8, 1)]
    check(lambda x, boxes: roi_align(x, boxes, 0.5, 2, 3, ratio, aligned), *calls, dims=dims)


def detect_and_pool(x, boxes, scores):
    likely = scores > 0.3
    best = boxes[likely][nms(boxes[likely], scores[likely], 0.3)]
    return roi_align(x, torch.nn.functional.pad(best, (1, 0)), 1.0, 2, 2, -1, True)


def test_a_detector_pools_as_many_boxes_as_it_finds():
    torch.manual_seed(0)
    x, (boxes, scores) = torch.randn(1, 2, 6, 6), detections(8)
    check(detect_and_pool, (x, boxes, scores), (x, boxes, scores * 0))


def test_the_file_does_not_grow_with_the_boxes():
    sources = [exported(detect_and_pool, (torch.ones(1, 2, 6, 6), *detections(count))) for count in (8, 2000)]
    few, many = (instructions(compiled(source, backend="portable")) for source in sources)
    assert len(many) == len(few)


@pytest.mark.parametrize(("groups", "offset_groups", "use_mask"), [(1, 1, False), (2, 3, True)])
def test_deform_conv2d(groups, offset_groups, use_mask):
    torch.manual_seed(0)
    weight, bias = torch.randn(4, 6 // groups, 2, 3), torch.randn(4)

    def model(x, offset, mask):
        mask = mask if use_mask else x.new_zeros(x.shape[0], 1)
        return deform_conv2d(x, weight, offset, mask, bias, 1, 2, 1, 0, 2, 1, groups, offset_groups, use_mask)

    def call(batch, height, step):
        taps = (batch, 6 * offset_groups, height, 2)
        offset = (torch.randn(taps).repeat(1, 2, 1, 1) * 2 + torch.randn(taps[1] * 2, 1, 1)) // step * step
        return torch.randn(batch, 6, height, 5), offset, torch.rand(taps)

    dims = [{0: Dim("batch", max=3), 2: Dim("height", max=5)}] * 3
    check(model, call(2, 3, 0.01), call(1, 5, 1), call(3, 1, 0.5), dims=dims)


def test_constant_boxes_and_other_types():
    def model(x, boxes, scores):
        one = roi_align(x, BOXES[:1], 0.5, 2, 2, 0, True)
        return one, roi_align(x.double(), BOXES.double(), 0.5, 1, 2, 0, True), nms(boxes.double(), scores.double(), 0.2)

    torch.manual_seed(0)
    check(model, (torch.randn(2, 2, 4, 4), *detections(6)), backends=["xnnpack"])


def test_an_out_variant_comes_before_the_rule():
    source = exported(lambda x: roi_align(x, BOXES, 1.0, 2, 2, 2, False), (torch.ones(2, 1, 4, 4),))
    assert "torchvision::roi_align.out" not in compiled(source, backend="portable").operators
    arguments = str(roi_align.default._schema).partition("(")[2].partition(") ->")[0]
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        library.define(f"roi_align.out({arguments}, *, Tensor(a!) out) -> Tensor(a!)")
        assert ptec.compile(source, backend="portable").operators == ["torchvision::roi_align.out"]
