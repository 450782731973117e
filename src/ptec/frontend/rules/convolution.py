"""Convolution, plain and transposed. In three dimensions, it is made of convolutions in two."""

from functools import partial, reduce
from typing import Any

from ptec import ops, shapes
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers import windows
from ptec.frontend.rules.helpers.windows import per_axis
from ptec.ir import Value
from ptec.ops.layers import window_count


def _flat(b: Importer, x: Value, weight: Value, bias: Value | None, groups: int, **geometry: Any) -> Value:
    op = ops.CONV_TRANSPOSE if "extra" in geometry else ops.CONV
    result = b.build(op, x, weight, *([bias] if bias else []), channels_last=False, groups=groups, **geometry)
    windows.guard_fits(b, result.shape[2:])
    return result


def _volume(b: Importer, x: Value, weight: Value, bias: Value | None, groups: int, **geometry: Any) -> Value:
    """One 2-D convolution for each plane of the weight, with the input's depth folded into its batch."""
    stride, (before, after), dilation = (geometry[name][0] for name in ("stride", "pads", "dilation"))
    in_plane = {name: values[1:] for name, values in geometry.items()}
    x, taps = windows.channels_last(b, x), range(shapes.upper(weight.shape[2]))

    def convolve(volume: Value, tap: int, bias: Value | None = None) -> Value:
        layer = partial(_flat, b, weight=b.select(weight, 2, tap), bias=bias, groups=groups, **in_plane)
        return windows.on_planes(b, volume, layer)

    if "extra" in geometry:
        full = windows.overlap_add(b, b.stack([convolve(x, tap) for tap in taps], 2), 1, stride, dilation)
        full = windows.pad_axis(b, full, 1, 0, geometry["extra"][0])
        windows.guard_fits(b, [depth := full.shape[1] - before - after])
        result = b.slice(full, 1, before, depth)
        return windows.channels_first(b, b.add(result, bias) if bias else result)
    windows.guard_fits(b, [depth := window_count(x.shape[1], len(taps), stride, (before, after), dilation)])
    x = windows.pad_axis(b, x, 1, before, after)
    terms = [convolve(b.slice(x, 1, tap * dilation, depth, stride), tap, None if tap else bias) for tap in taps]
    return windows.channels_first(b, reduce(b.add, terms))


@rule("convolution", "_convolution")
def convolution(b: Importer, x: Value, weight: Value, bias: Value | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = options[:6]
    count = weight.rank - 2
    if 0 in weight.shape and 0 in (shape := b.result_types[0].shape):
        return b.full(shape, 0, x.dtype)
    fixed = weight.shape[2:] if padding == "same" else weight.shape[2:-2]
    if shapes.symbols_in((*map(tuple, (fixed, stride, padding, dilation, extra)), groups)):
        return NotImplemented
    geometry: dict[str, Any] = {"stride": per_axis(stride, count), "dilation": per_axis(dilation, count)}
    if isinstance(padding, str):
        spans = [(w - 1) * d * (padding == "same") for w, d in zip(weight.shape[2:], geometry["dilation"], strict=True)]
        geometry["pads"] = tuple((span // 2, span - span // 2) for span in spans)
    else:
        geometry["pads"] = tuple((amount, amount) for amount in per_axis(padding, count))
    if transposed:
        geometry["extra"] = per_axis(extra, count)
    layer = _volume if count == 3 else _flat
    return windows.batched(b, x, weight.rank, lambda x: layer(b, x, weight, bias, groups, **geometry))


@rule("conv1d", "conv2d", "conv3d", "_convolution_mode")
def conv(b: Importer, x: Value, weight: Value, bias: Any, stride: Any, pads: Any, dilation: Any, groups: int) -> Any:
    return convolution(b, x, weight, bias, stride, pads, dilation, False, [0], groups)


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(b: Importer, x: Value, weight: Value, bias: Value | None, *options: Any) -> Any:
    stride, padding, extra, groups, dilation = options
    return convolution(b, x, weight, bias, stride, padding, dilation, True, extra, groups)


@rule("conv_tbc")
def conv_time_first(b: Importer, x: Value, weight: Value, bias: Value, padding: int) -> Value:
    return b.permute(b.aten("conv1d", b.permute(x, (1, 2, 0)), b.transpose(weight, 0, 2), bias, 1, padding), (2, 0, 1))
