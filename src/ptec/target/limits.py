"""The calls that eager takes, but that a kernel fails, aborts on or gets wrong. Dtypes are in `kernels.txt`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ptec.dtypes import FLOATS, HALVES, INTEGERS, DType
from ptec.target.call import (
    Call,
    is_empty,
    is_static,
    kind,
    least,
    may_be,
    most,
    overflows,
    promoted,
    rank,
    rounds_in_half,
    tensors_in,
)
from ptec.target.names import patterns

MAX_RANK = 16
_MASKS = (DType.bool, DType.uint8)


class Limit(NamedTuple):
    kernels: tuple[str, ...]  # Patterns: see `names.matches`.
    reason: str
    is_broken: Callable[[Call], object]


def _limit(kernels: str, reason: str, is_broken: Callable[[Call], object]) -> Limit:
    return Limit(patterns(kernels), reason, is_broken)


def _lower_rank_is_larger(c: Call) -> bool:
    """Optimized kernels drop leading 1s, then give the out the shape of the larger operand, even at too low a rank."""
    low, high = sorted((c.self, c.other), key=rank)
    extra = rank(high) - rank(low)
    return (
        extra > 0
        and low.dtype is high.dtype is c.out.dtype
        and low.dtype not in HALVES
        and all(may_be(1, size) for size in high.shape[:extra])
        and any(size != 1 for size in high.shape[extra:])
        and any(size != 1 for size in low.shape[:-1])
        and any(a == 1 and b != 1 for a, b in zip(high.shape[extra:], low.shape, strict=True))
    )


def _swaps_operands(c: Call) -> bool:
    return c.alpha != 1 and all(may_be(1, size) for size in c.self.shape) and any(size != 1 for size in c.other.shape)


def _computes_in_another_dtype(c: Call) -> bool:
    common = promoted(c.inputs)
    return common is not c.out.dtype and (common in FLOATS or c.out.dtype is not DType.float32)


def _sums_through_float32(c: Call) -> bool:
    inexact = c.out.dtype in INTEGERS or c.out.dtype is DType.float64
    return inexact and c.self.dtype is c.out.dtype and len(c.dim or ()) == 1


def _lacks_freedom(c: Call) -> bool:
    """Whether a variance may be taken over no more elements than its correction."""
    sizes = [c.self.shape[dim] for dim in c.dim] if c.dim and c.self.shape else c.self.shape
    return math.prod(max(least(size), 0) for size in sizes) <= most(1 if c.correction is None else c.correction)


def _puts_whole_slices(c: Call) -> bool:
    used = [(dim, index) for dim, index in enumerate(c.indices) if index is not None]
    if len(used) != 1 or rank(used[0][1]) != 1 or c.accumulate:
        return False
    dim, index = used[0]
    return tuple(c.values.shape) == (*c.self.shape[:dim], *index.shape, *c.self.shape[dim + 1 :])


def _squeezes_dynamic(c: Call) -> bool:
    dims = (c.dim,) if isinstance(c.dim, int) else c.dim
    sizes = [c.self.shape[dim] for dim in dims] if c.self.shape else []
    return any(not isinstance(size, int) and may_be(1, size) for size in sizes)


def _pads_over_half(c: Call) -> bool:
    return not c.padding or any(least(c.padding[axis]) * 2 > most(c.kernel_size[axis]) for axis in (0, -1))


def _scale_is_ignored(c: Call, scales: Sequence[float | None], ratios: Sequence[int]) -> bool:
    """Eager takes a short cut when the output's size is one of `ratios` times the input's, whatever the scale."""
    axes = zip(scales, c.inputs[0].shape[2:], c.out.shape[2:], strict=False)
    return any(
        isinstance(before, int) and after == before * ratio and scale not in (None, ratio)
        for scale, before, after in axes
        for ratio in ratios
    )


def _has_dynamic_out(c: Call) -> bool:
    return not all(map(is_static, c.outs))


_COMPARISONS = "eq.Scalar_out ne.Scalar_out ge.Scalar_out gt.Scalar_out le.Scalar_out lt.Scalar_out"
_CONVOLUTIONS = "convolution convolution_backward"
_POOLS = "avg_pool2d max_pool2d_with_indices"
_ANTIALIASED = "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"
_ATTENTION = "llama::custom_sdpa llama::custom_quantized_sdpa llama::sdpa_with_kv_cache"
_QUANTIZERS = " ".join(f"quantized_decomposed::quantize_per_{unit}" for unit in ("tensor", "channel", "token"))
_DEQUANTIZERS = _QUANTIZERS.replace("::", "::de")

# In order: a limit may take those above it for granted.
# fmt: off
LIMITS = (
    # Options that are not implemented.
    _limit("clone _to_copy full_like", "it takes no memory format", lambda c: c.memory_format not in (None, 0)),
    _limit("copy copy_ _to_copy dim_order_ops::_to_dim_order_copy dim_order_ops::_clone_dim_order",
           "non_blocking must be False", lambda c: c.non_blocking),
    _limit("expand_copy", "implicit must be False", lambda c: c.implicit),
    _limit("_softmax _log_softmax", "half_to_float must be False", lambda c: c.half_to_float),
    _limit("gelu", "it knows no such approximation", lambda c: c.approximate not in ("none", "tanh")),
    _limit("_native_batch_norm_legit.out", "it cannot update running statistics", lambda c: c.training),
    _limit("_native_batch_norm_legit.out _native_batch_norm_legit_no_training", "its statistics must have shape (0,)",
           lambda c: any(tuple(out.shape) != (0,) for out in c.outs[1:])),
    _limit("native_dropout", "it does not rescale what it keeps", lambda c: c.train is not False and c.p != 0),
    _limit("max_pool2d_with_indices_backward", "it adds to its out without clearing it", lambda c: True),
    _limit("et_copy::_h2d_copy et_copy::_d2h_copy", "it needs memory on another device", lambda c: True),
    _limit("_fft_r2c", "it gives only one-sided results", lambda c: not c.onesided),
    _limit("_fft_r2c _fft_c2r", "dims must be given, and not negative", lambda c: min(c.dim, default=-1) < 0),

    # Outs that are not resized.
    _limit(f"split_copy unbind_copy {_ANTIALIASED} quantized_decomposed::add",
           "it does not resize its outs, so they cannot be dynamic", _has_dynamic_out),
    _limit("grid_sampler_2d", "on ARM64 it does not resize its out in bilinear mode with zero padding",
           lambda c: c.interpolation_mode == c.padding_mode == 0 and _has_dynamic_out(c)),
    _limit("squeeze_copy", "it changes rank when a dynamic size is 1", _squeezes_dynamic),

    # Elementwise.
    _limit("add.out sub.out mul.out div.out div.out_mode atan2 maximum minimum floor_divide fmod.Tensor_out "
           "remainder.Tensor_out pow.Tensor_Tensor_out clamp.Tensor_out bitwise_and.Tensor_out bitwise_or.Tensor_out "
           "bitwise_xor.Tensor_out", "its operands must promote to the dtype of its out", _computes_in_another_dtype),
    _limit("add.out sub.out mul.out div.out le.Tensor_out",
           "broadcasting fails when the operand of lower rank is the larger", _lower_rank_is_larger),
    _limit("le.Tensor_out", "it may swap booleans that it broadcasts",
           lambda c: c.self.dtype is DType.bool and c.self.shape != c.other.shape),
    _limit("add.out", "it applies alpha to the wrong operand when the first has one element", _swaps_operands),
    _limit("add sub rsub", "alpha cannot be a bool", lambda c: kind(c.alpha) is bool and c.out.dtype is not DType.bool),
    _limit("add sub rsub", "alpha must be an integer for integer tensors",
           lambda c: kind(c.alpha) is float and c.out.dtype not in FLOATS),
    _limit("add.out sub.out", "alpha overflows the dtype", lambda c: overflows(c.alpha, c.out.dtype)),
    _limit("clamp.out hardtanh leaky_relu fill.Scalar_out full full_like scalar_tensor constant_pad_nd masked_fill "
           "scatter.value_out", "a scalar overflows the dtype",
           lambda c: any(overflows(scalar, c.out.dtype) for scalar in c.scalars)),
    _limit(_COMPARISONS, "it does not round the scalar to 16 bits", lambda c: rounds_in_half(c.other, c.self.dtype)),
    _limit("fmod.Scalar_out remainder.Scalar_out", "it does not round the divisor to 16 bits",
           lambda c: rounds_in_half(c.other, c.out.dtype)),
    _limit("div.Scalar_mode_out fmod.Scalar_out remainder.Scalar_out", "the divisor is 0 or overflows the dtype",
           lambda c: c.out.dtype in INTEGERS and (c.other == 0 or overflows(c.other, c.out.dtype))),
    _limit("bitwise_left_shift.Tensor_Scalar_out bitwise_right_shift.Tensor_Scalar_out",
           "the shift must be less than the width, and not negative",
           lambda c: most(c.other) < 0 or least(c.other) >= 8 * c.out.dtype.itemsize),
    _limit("clamp", "it needs a bound", lambda c: c.min is None and c.max is None),
    _limit("arange", "it does not round its arguments before counting in integers",
           lambda c: c.out.dtype in INTEGERS and float in map(kind, (c.start, c.end, c.step))),

    # Reductions.
    _limit("sum mean prod cumsum", "dtype must be that of its out", lambda c: c.dtype not in (None, c.out.dtype)),
    _limit("mean", "integers need an explicit dtype", lambda c: c.dtype is None and c.self.dtype not in FLOATS),
    _limit("prod.out", "an out of this dtype needs an explicit dtype",
           lambda c: c.dtype is None and c.out.dtype is not (c.self.dtype if c.self.dtype in FLOATS else DType.int64)),
    _limit("sum", "over a single dim it adds in float32", _sums_through_float32),
    _limit("amax amin", "it aborts on an empty tensor", lambda c: any(may_be(0, size) for size in c.self.shape)),
    _limit("_log_softmax", "it kills the process if the dim or a later one is empty",
           lambda c: any(may_be(0, size) for size in c.self.shape[c.dim :])),
    _limit("sum", "it takes no dim for a 0-d tensor", lambda c: c.dim and rank(c.self) == 0),
    _limit("var_mean", "its mean is NaN unless there are more elements than the correction", _lacks_freedom),
    _limit("var.correction_out", "it gives NaN for infinity unless there are more elements than the correction",
           lambda c: c.correction is not None and most(c.correction) > 1 and _lacks_freedom(c)),

    # Layers.
    _limit("mm bmm linear", "it writes nothing when the inner size is 0", lambda c: c.inputs[0].shape[-1] == 0),
    _limit("addmm", "it keeps NaN and infinity when beta is 0", lambda c: c.beta == 0),
    _limit("linear", "it needs a matrix of inputs, a matrix of weights and a vector of biases",
           lambda c: rank(c.input) < 2 or rank(c.weight) != 2 or (c.bias is not None and rank(c.bias) != 1)),
    _limit("convolution", "it takes only batches in 1 or 2 dimensions", lambda c: rank(c.input) not in (3, 4)),
    _limit("convolution_backward", "it gives only all three gradients of a plain convolution in 2 dimensions",
           lambda c: c.transposed or rank(c.input) != 4 or not all(c.output_mask) or c.bias_sizes is None),
    _limit(_CONVOLUTIONS, "stride, padding and dilation must be given, and not negative",
           lambda c: any(not sizes or min(map(least, sizes)) < 0 for sizes in (c.stride, c.padding, c.dilation))),
    _limit("convolution", "output_padding must be given", lambda c: c.transposed and not c.output_padding),
    _limit(_CONVOLUTIONS, "only the batch may be empty", lambda c: 0 in (*c.input.shape[1:], *c.out.shape[1:])),
    _limit(f"{_POOLS} _adaptive_avg_pool2d", "it needs rank 3 or 4, and only the batch may be empty",
           lambda c: rank(c.self) not in (3, 4) or 0 in (*c.self.shape[-3:], *c.out.shape[-3:])),
    _limit(_POOLS, "padding must be given, and at most half the kernel", _pads_over_half),
    _limit(_ANTIALIASED, "it ignores one scale without the other",
           lambda c: (c.scales_h is None) != (c.scales_w is None)),
    _limit(_ANTIALIASED, "it applies a scale that eager ignores at these sizes",
           lambda c: _scale_is_ignored(c, (c.scales_h, c.scales_w), ratios=(1,))),
    _limit("upsample_nearest2d", "it applies a scale that eager ignores at these sizes",
           lambda c: _scale_is_ignored(c, c.scale_factors or (), ratios=(1, 2))),
    _limit(_ATTENTION, "it needs rank 4 and one head size",
           lambda c: any(rank(x) != 4 or x.shape[3] != c.query.shape[3] for x in (c.query, c.key, c.value))),
    _limit(_ATTENTION, "a mask must be a matrix, and excludes is_causal",
           lambda c: c.attn_mask is not None and (rank(c.attn_mask) != 2 or c.is_causal)),
    _limit("llama::update_cache llama::update_cache_with_indices", "it needs rank 4",
           lambda c: rank(c.value) != 4 or rank(c.cache) != 4),
    _limit("quantized_decomposed::mixed_mm quantized_decomposed::mixed_linear", "it takes matrices, and no zero points",
           lambda c: rank(c.input) != 2 or c.weight_zero_points is not None),
    _limit(_QUANTIZERS, "dtype must be that of its out", lambda c: c.dtype is not c.out.dtype),
    _limit(_DEQUANTIZERS, "dtype must be that of its input", lambda c: c.dtype is not c.input.dtype),
    _limit("quantized_decomposed::quantize_per_token quantized_decomposed::dequantize_per_token",
           "it takes no 0-d tensor", lambda c: rank(c.input) == 0),

    # Movement and indexing.
    _limit("cat", "it miscounts the size of an empty result", lambda c: is_empty(c.out)),
    _limit("constant_pad_nd", "pads cannot be negative", lambda c: any(least(pad) < 0 for pad in c.pad)),
    _limit("constant_pad_nd", "its result cannot be empty", lambda c: is_empty(c.out)),
    _limit("narrow_copy", "dim and start cannot be negative", lambda c: c.dim < 0 or least(c.start) < 0),
    _limit("sym_size", "dim cannot be negative", lambda c: least(c.dim) < 0),
    _limit("roll", "dims must be given", lambda c: not c.dims),
    _limit("roll unfold_copy cumsum", "it takes no 0-d tensor", lambda c: rank(c.self) == 0),
    _limit("repeat tril", f"its rank must be below {MAX_RANK}", lambda c: rank(c.out) == MAX_RANK),
    _limit("view_copy executorch_prim::et_view", "it cannot infer a size beside one that may be 0",
           lambda c: -1 in c.size and any(may_be(0, size) for size in c.size)),
    _limit("copy copy_", "the source cannot have the higher rank", lambda c: rank(c.src) > rank(c.self)),
    _limit("gather scatter scatter_add", "its tensors must have one rank", lambda c: len(set(map(rank, c.inputs))) > 1),
    _limit("index_select", "it cannot select from an empty dim", lambda c: c.self.shape and c.self.shape[c.dim] == 0),
    _limit("index index_put", "a mask cannot be 0-d",
           lambda c: any(index.dtype in _MASKS and rank(index) == 0 for index in tensors_in(c.indices))),
    _limit("index_put_", "it only replaces whole slices, by one 1-d index", lambda c: not _puts_whole_slices(c)),
)
# fmt: on
