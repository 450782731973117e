"""Normalization layers."""

from collections.abc import Sequence
from typing import Any

import torch

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.ir import Value
from ptec.shapes import Dim


def _affine(b: Importer, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = b.mul(x, b.cast(weight, x.dtype)) if weight else x
    return b.add(x, b.cast(bias, x.dtype)) if bias else x


def _per_channel(b: Importer, x: Value, vector: Value | None) -> Any:
    return b.reshape(b.cast(vector, x.dtype), (vector.numel, *[1] * (x.rank - 2))) if vector else None


def moments(b: Importer, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    centred = b.centred(x, axes)
    return b.reduce(ops.MEAN, x, axes), b.reduce(ops.MEAN, b.mul(centred, centred), axes)


@rule("layer_norm")
def layer_norm(
    b: Importer, x: Value, sizes: Any, weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    width = shapes.product(x.shape[x.rank - len(sizes) :])
    rows = b.reshape(x, (*x.shape[: x.rank - len(sizes)], width))
    if weight and bias:
        affine = [b.reshape(b.cast(vector, x.dtype), [width]) for vector in (weight, bias)]
        return b.reshape(b.build(ops.LAYER_NORM, rows, *affine, eps=eps), x.shape)
    return _affine(b, b.reshape(b.build(ops.LAYER_NORM, rows, eps=eps), x.shape), weight, bias)


@rule("native_layer_norm")
def layer_norm_with_statistics(b: Importer, x: Value, sizes: Any, weight: Any, bias: Any, eps: float) -> Any:
    mean, variance = moments(b, x, range(-len(sizes), 0))
    return layer_norm(b, x, sizes, weight, bias, eps), mean, b.elementwise("rsqrt", b.add(variance, eps))


@rule("rms_norm")
def rms_norm(b: Importer, x: Value, sizes: Sequence[int], weight: Value | None, eps: float | None) -> Value:
    eps = torch.finfo(ops.to_torch(x.dtype)).eps if eps is None else eps
    power = b.reduce(ops.MEAN, b.mul(x, x), range(-len(sizes), 0))
    return _affine(b, b.mul(x, b.elementwise("rsqrt", b.add(power, eps))), weight, None)


@rule("group_norm")
def group_norm(b: Importer, x: Value, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    rows = b.reshape(x, (x.shape[0], groups, shapes.product(x.shape[1:]) // groups))
    normal = b.reshape(b.build(ops.LAYER_NORM, rows, eps=eps), x.shape)
    return _affine(b, normal, _per_channel(b, x, weight), _per_channel(b, x, bias))


@rule("native_group_norm")
def group_norm_with_statistics(b: Importer, x: Value, weight: Any, bias: Any, *options: Any) -> tuple[Value, ...]:
    batch, channels, area, groups, eps = options
    mean, variance = moments(b, b.reshape(x, (batch, groups, channels // groups * area)), [2])
    statistics = [b.squeeze(vector, 2) for vector in (mean, b.elementwise("rsqrt", b.add(variance, eps)))]
    return group_norm(b, x, groups, weight, bias, eps), *statistics


def _by_statistics(b: Importer, x: Value, weight: Any, bias: Any, mean: Value, variance: Value, eps: float) -> Value:
    """One scale and one shift for each channel, which a convolution before it can absorb."""
    weight, bias, mean, variance = (_per_channel(b, x, vector) for vector in (weight, bias, mean, variance))
    scale = _affine(b, b.elementwise("rsqrt", b.add(variance, eps)), weight, None)
    return b.add(b.mul(x, scale), b.sub(bias or 0, b.mul(mean, scale)))


def _tracked(b: Importer, running: Sequence[Any], observed: Sequence[Value], count: Dim, momentum: float) -> list[Any]:
    """The running mean and variance, moved towards the observed ones."""
    unbiased = observed[0], b.mul(observed[1], count / shapes.maximum(count - 1, 1))

    def moved(old: Value, new: Value) -> Value:
        new = b.reshape(b.reduce(ops.MEAN, new, [0]), old.shape)
        return b.add(b.mul(b.cast(old, new.dtype), 1 - momentum), b.mul(new, momentum))

    return [moved(old, new) if old else None for old, new in zip(running, unbiased, strict=True)]


def _write_back(b: Importer, running: Sequence[Value | None]) -> None:
    """The running statistics are the fourth and fifth arguments."""
    b.side_effects |= {position: new for position, new in enumerate(running, 3) if new}


@rule("_native_batch_norm_legit_functional")
def pure_batch_norm(b: Importer, x: Value, weight: Any, bias: Any, *options: Any) -> tuple[Value, ...]:
    """The result, the batch's mean and inverse deviation if it is training, and the new running statistics."""
    *running, training, momentum, eps = options[:5]
    if not training:
        nothing = b.full([0], 0, x.dtype)
        return _by_statistics(b, x, weight, bias, running[0], running[1], eps), nothing, nothing, *running
    mean, variance = observed = moments(b, x, [0, *range(2, x.rank)])
    saved = [b.reshape(vector, [vector.numel]) for vector in (mean, b.elementwise("rsqrt", b.add(variance, eps)))]
    running = _tracked(b, running, observed, shapes.product(x.shape[:1] + x.shape[2:]), momentum)
    return _by_statistics(b, x, weight, bias, mean, variance, eps), *saved, *running


@rule("native_batch_norm", "_native_batch_norm_legit.default")
def native_batch_norm(b: Importer, x: Value, weight: Any, bias: Any, *options: Any) -> tuple[Value, ...]:
    results = pure_batch_norm(b, x, weight, bias, *options)
    if options[2]:
        _write_back(b, results[3:])
    return results[:3]


@rule("batch_norm")
def batch_norm(b: Importer, *arguments: Any) -> Value:
    return native_batch_norm(b, *arguments)[0]


@rule("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(b: Importer, x: Value, weight: Any, bias: Any, *options: Any) -> tuple[Value, ...]:
    return native_batch_norm(b, x, weight, bias, None, None, *options)


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(b: Importer, x: Value, weight: Any, bias: Any, *options: Any) -> tuple[Value, ...]:
    return native_batch_norm(b, x, weight, bias, *options[:2], False, *options[2:])


@rule("_batch_norm_with_update")
def updating_batch_norm(b: Importer, x: Value, weight: Any, bias: Any, *options: Any) -> tuple[Value, ...]:
    """The last result is scratch space for a backward pass."""
    return *native_batch_norm(b, x, weight, bias, *options[:2], True, *options[2:]), b.full([0], 0, DType.uint8)


@rule("instance_norm")
def instance_norm(b: Importer, x: Value, weight: Any, bias: Any, *options: Any) -> Value:
    *running, own_statistics, momentum, eps = options[:5]
    if not own_statistics:
        return _by_statistics(b, x, weight, bias, running[0], running[1], eps)
    mean, variance = moments(b, x, range(2, x.rank))
    _write_back(b, _tracked(b, running, (mean, variance), shapes.product(x.shape[2:]), momentum))
    normal = b.mul(b.centred(x, range(2, x.rank)), b.elementwise("rsqrt", b.add(variance, eps)))
    return _affine(b, normal, _per_channel(b, x, weight), _per_channel(b, x, bias))
