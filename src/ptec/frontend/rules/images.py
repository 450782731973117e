"""Convolution, pooling and bilinear resizing in one or two dimensions."""

from collections.abc import Callable, Sequence
from typing import Any

from ptec import ops, shapes
from ptec.dtypes import FLOATS
from ptec.frontend.importer import Importer
from ptec.frontend.registry import rule
from ptec.ir import Op, Value
from ptec.ops.layers import window_count


def per_axis(values: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(values) * count if len(values) == 1 else tuple(values)


def batched(b: Importer, x: Value, rank: int, layer: Callable[[Value], Value]) -> Value:
    """Applies a layer to an input that may lack its batch axis."""
    result = layer(b.with_rank(x, rank))
    for size in result.shape[2:]:
        b.guard(shapes.less(0, size), "the input is smaller than the layer's window")
    return result if x.rank == rank else b.squeeze(result, 0)


@rule("convolution", "_convolution")
def convolution(b: Importer, x: Value, weight: Value, bias: Value | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = options[:6]
    count = weight.rank - 2
    if count > 2 or not weight.type.is_static or shapes.symbols_in(map(tuple, (stride, padding, dilation, extra))):
        return NotImplemented
    attrs = {"stride": per_axis(stride, count), "dilation": per_axis(dilation, count), "groups": groups}
    if isinstance(padding, str):
        spans = [(w - 1) * d * (padding == "same") for w, d in zip(weight.shape[2:], attrs["dilation"], strict=True)]
        attrs["pads"] = tuple((span // 2, span - span // 2) for span in spans)
    else:
        attrs["pads"] = tuple((amount, amount) for amount in per_axis(padding, count))
    op, attrs = (ops.CONV_TRANSPOSE, attrs | {"extra": per_axis(extra, count)}) if transposed else (ops.CONV, attrs)
    parameters = [weight, bias] if bias else [weight]
    return batched(b, x, weight.rank, lambda x: b.build(op, x, *parameters, channels_last=False, **attrs))


@rule("conv1d", "conv2d")
def conv(b: Importer, x: Value, weight: Value, bias: Any, stride: Any, pads: Any, dilation: Any, groups: int) -> Any:
    return convolution(b, x, weight, bias, stride, pads, dilation, False, [0], groups)


@rule("conv_transpose1d", "conv_transpose2d")
def conv_transpose(b: Importer, x: Value, weight: Value, bias: Value | None, *options: Any) -> Any:
    stride, padding, extra, groups, dilation = options
    return convolution(b, x, weight, bias, stride, padding, dilation, True, extra, groups)


def _pool(b: Importer, op: Op, x: Value, *options: Any, ceil: bool, count_padding: bool = False) -> Any:
    window, stride, padding, dilation = options
    if x.dtype not in FLOATS or shapes.symbols_in(map(tuple, options)):
        return NotImplemented
    window, stride, padding, dilation = (per_axis(v, 2) for v in (window, stride or window, padding, dilation))
    pads = [(amount, amount) for amount in padding]
    for axis, size in enumerate(x.shape[-2:] if ceil else ()):
        # Rounding up adds a last window that hangs over the end, unless it would start in the padding.
        geometry = window[axis], stride[axis], pads[axis], dilation[axis]
        count = window_count(size + stride[axis] - 1, *geometry)
        count = shapes.minimum(count, shapes.ceil_div(size + padding[axis], stride[axis]))
        for overhang in range(stride[axis]):
            pads[axis] = (padding[axis], padding[axis] + overhang)
            if shapes.same(count, window_count(size, window[axis], stride[axis], pads[axis], dilation[axis])):
                break
        else:
            return NotImplemented
    if op is ops.AVG_POOL and any(before != after for before, after in pads):
        return NotImplemented
    if count_padding:
        x, pads = b.pad(x, pads), [(0, 0)] * 2
    attrs = {"window": window, "stride": stride, "pads": tuple(pads), "dilation": dilation, "channels_last": False}
    return batched(b, x, 4, lambda x: b.build(op, x, **attrs))


@rule("max_pool2d")
def max_pool2d(b: Importer, x: Value, window: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Any:
    return _pool(b, ops.MAX_POOL, x, window, stride, padding, dilation, ceil=ceil)


@rule("max_pool2d_with_indices")
def max_pool2d_with_indices(b: Importer, x: Value, *options: Any) -> Any:
    """The kernel finds the indices, and is dropped if nothing uses them."""
    *sizes, ceil = options
    window, stride, padding, dilation = (per_axis(v, 2) for v in sizes)
    arguments = [x, window, stride or window, padding, dilation, ceil]
    types = b.result_types
    values, indices = b.kernel(
        "aten::max_pool2d_with_indices.out", arguments, [types[0]._replace(dtype=x.dtype), types[1]]
    )
    pooled = max_pool2d(b, x, *options)
    return values if pooled is NotImplemented else pooled, indices


@rule("avg_pool2d")
def avg_pool2d(b: Importer, x: Value, window: Any, stride: Any, padding: Any, *options: Any) -> Any:
    ceil, count_padding, divisor = options
    if divisor is not None:
        return NotImplemented
    return _pool(b, ops.AVG_POOL, x, window, stride, padding, [1], ceil=ceil, count_padding=count_padding)


@rule("max_pool1d")
def max_pool1d(b: Importer, x: Value, window: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Value:
    sizes = [1, *window], [1, *(stride or window)], [0, *padding], [1, *dilation]
    return b.squeeze(b.aten("max_pool2d", b.unsqueeze(x, -2), *sizes, ceil), -2)


@rule("adaptive_avg_pool2d", "_adaptive_avg_pool2d", "adaptive_avg_pool1d")
def adaptive_avg_pool(b: Importer, x: Value, sizes: Sequence[int]) -> Any:
    given = x.shape[-len(sizes) :]
    if all(size in (1, dim) for size, dim in zip(sizes, given, strict=True)):
        return b.reduce(ops.MEAN, x, [axis for axis in range(-len(sizes), 0) if sizes[axis] == 1])
    if len(sizes) == 2 and all(size != 0 and dim % size == 0 for size, dim in zip(sizes, given, strict=True)):
        window = [dim // size for size, dim in zip(sizes, given, strict=True)]
        return _pool(b, ops.AVG_POOL, x, window, window, [0], [1], ceil=False)
    return NotImplemented


@rule("upsample_bilinear2d.vec")
def resize_bilinear(b: Importer, x: Value, size: Any, align_corners: bool, scales: Any) -> Any:
    if size is None:
        size = [dim * scale for dim, scale in zip(x.shape[2:], scales, strict=True)]
        # Eager maps coordinates by the scale that it was given, which is the ratio of sizes only if that is whole.
        size = [int(s) if isinstance(s, float) and s.is_integer() else None for s in size]
    if x.dtype not in FLOATS or not all(isinstance(s, int) for s in size):
        return NotImplemented
    return b.build(ops.RESIZE_BILINEAR, x, size=tuple(size), align_corners=align_corners, channels_last=False)
