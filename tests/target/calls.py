"""Sample calls of the kernels, awkward ones included. Each is tried with every dtype that eager takes."""

import math
from functools import partial

import torch

from ptec.target.names import matches, patterns
from tests.target.probe import Random as T

Small = partial(T, small=True)
Positive = partial(T, small=True, positive=True)
Mask = partial(T, dtype=torch.bool)
ix = torch.tensor
NONE = torch.zeros(0, dtype=torch.int64)
SPECIAL = ix([math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 1.0, -1.0] * 2)

SHAPES = [(3, 7), (), (0, 2)]
UNARY = [(T(*shape),) for shape in SHAPES]
PAIRS = [((3, 7), (3, 7)), ((), (5,)), ((5,), ()), ((2, 1, 3), (2, 4, 3)), ((2, 3), (2, 1)), ((3,), (2, 3))]
PAIRS += [((3, 4), (1, 1, 4)), ((1, 3, 1), (3, 4)), ((1, 3, 1), (4,)), ((3, 4), (1, 1, 1)), ((0, 3), (1, 3))]
MIXED = [(Small(5), Small(5, dtype=other)) for other in (torch.int32, torch.float32, torch.bool)]
MIXED += [(Small(5), Small(dtype=torch.float64))]
BINARY = [*((T(*a), T(*b)) for a, b in PAIRS), *MIXED]
SCALAR = [(T(3, 7), scalar) for scalar in (3, -2, 0.3, True, 300)] + [(T(), 2), (T(0, 2), 2)]
DIMS = [(T(3, 4, 5), dim) for dim in (0, 1, -1)] + [
    (T(), 0),
    (T(), -1),
    (T(0, 3), 0),
    (T(0, 3), 1),
    (T(2, 0, 3), 0),
    (T(2, 300), 1),
]
DIM_LISTS = [(x, (dim,)) for x, dim in DIMS] + [(T(3, 4, 5), (0, -1)), (T(3, 4), ()), (T(), ()), (T(1, 3), (0,))]
KEPT = [(*call, keep) for call in DIM_LISTS for keep in (False, True)]
FILLS = (2, -1, 1.5, True, 1e6, -math.inf)
IMAGE = T(2, 3, 7, 6)
POOLS = [(IMAGE, (2,), (), (0,)), (IMAGE, (3, 2), (2, 1), (1, 1)), (T(3, 5, 5), (3, 3), (3, 3), (1, 0))]
POOLS += [(T(0, 1, 4, 4), (2, 2), (2, 2), (0, 0))]
RESIZES = [((5, 11), None), ((7, 6), None), (None, (2.0, 2.0)), (None, (1.7, 0.6)), (None, (1.1, 2.1))]
INDICES = [
    (ix([2, -1]),),
    (None, ix([0, 3], dtype=torch.int32)),
    (ix([[0], [1]]), ix([1, 2])),
    (ix([0, 1]), None, ix([4, -2])),
    (ix(1),),
    (NONE,),
    (ix([True, False, True]),),
    (Mask(3, 4),),
    (ix(True),),
]
AT = ix([[0, 2], [1, 0]])
GATHERS = [(T(3, 4), 0, AT), (T(3, 4), -1, AT), (T(), 0, ix(0)), (T(3), 0, ix(1)), (T(), 0, ix([0])), (T(3), 0, NONE)]
STATISTICS = (T(3), T(3), T(3), Positive(3))
QUANTIZED = (torch.uint8, torch.int8, torch.int16, torch.int32)
INT8 = (-128, 127, torch.int8)
SCALES, ZEROS = ix([0.125, 0.5, 0.0625], dtype=torch.float64), ix([0, 3, -2])
GROUPS = ((3,), (3, 2))


def _convolution(x, weight, bias, stride=1, padding=0, dilation=1, transposed=False, extra=0, groups=1):
    return (
        Small(*x),
        Small(*weight),
        bias and Small(bias),
        (stride,),
        (padding,),
        (dilation,),
        transposed,
        (extra,),
        groups,
    )


def _pads(count):
    sizes = (4, 5, 6)[:count]
    pads = [(1, 2), (0, 3), (-1, 2), (2, -1), (-1, -1)]
    return [(T(*batch, 2, *sizes), pad * count) for pad in pads for batch in ((), (2,), (0,))]


_CALLS = {
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor isinf isnan log log10 log1p log2 neg "
    "logical_not logit reciprocal relu round rsqrt sigmoid sqrt tanh trunc sin sinh tan elu leaky_relu hardtanh "
    "max.unary_out min.unary_out any.all_out": [*UNARY, (SPECIAL,)],
    "sign gelu bitwise_not _conj_physical alias_copy clone detach_copy lift_fresh_copy t_copy nonzero _to_copy "
    "view_as_real_copy mean.dtype_out": UNARY,
    "logit": [(SPECIAL, 0.1)],
    "gelu": [(T(3, 7), "tanh")],
    "elu": [(T(3, 7), 2, 0.5, 3)],
    "hardtanh clamp.out": [(T(3, 7), 0, 3), (T(3, 7), -0.5, 0.5), (T(5), -300, 300), (SPECIAL, -1, 1)],
    "clamp.out": [(T(5), None, 2), (T(5), 2, None), (T(5), 3, 1), (T(), False, True)],
    "clamp.Tensor_out": [(T(3, 4), T(4), T(3, 1)), (T(4), None, T(2, 4)), (T(4), T(), None)],
    "add.out sub.out mul.out div.out atan2 maximum minimum floor_divide fmod.Tensor_out remainder.Tensor_out "
    "logical_and logical_or logical_xor bitwise_and.Tensor_out bitwise_or.Tensor_out bitwise_xor.Tensor_out "
    "eq.Tensor_out ne.Tensor_out ge.Tensor_out gt.Tensor_out le.Tensor_out lt.Tensor_out": BINARY,
    "maximum minimum le.Tensor_out": [(SPECIAL, SPECIAL.roll(1))],
    "add.out sub.out": [(*call, alpha) for call in BINARY[:6] for alpha in (2, 0.5, True)],
    "div.out_mode": [(*call, mode) for call in BINARY[:4] for mode in (None, "floor", "trunc")],
    "add.Scalar_out sub.Scalar_out rsub mul.Scalar_out div.Scalar_out fmod.Scalar_out remainder.Scalar_out "
    "bitwise_and.Scalar_out bitwise_or.Scalar_out bitwise_xor.Scalar_out eq.Scalar_out ne.Scalar_out ge.Scalar_out "
    "gt.Scalar_out le.Scalar_out lt.Scalar_out fill.Scalar_out": SCALAR,
    "add.Scalar_out sub.Scalar_out rsub": [(T(5), 3, 2), (T(5), 3, 0.5)],
    "eq.Scalar_out": [(ix([0.3, 0.5], dtype=torch.float16), scalar) for scalar in (0.3, 0.5)],
    "div.Scalar_mode_out": [(*call, mode) for call in SCALAR for mode in (None, "floor", "trunc")],
    "pow.Tensor_Tensor_out": [(Small(3, 4), Positive(4)), (Small(), Small(9)), (Small(0), Small())],
    "pow.Tensor_Scalar_out": [(Small(9), exponent) for exponent in (2, 0, 3, 0.5, -1.0, True)],
    "pow.Scalar_out": [(base, Small(9)) for base in (2, -1, 0.5)],
    "bitwise_left_shift.Tensor_out bitwise_right_shift.Tensor_out": [(T(3, 4), Positive(4))],
    "bitwise_left_shift.Tensor_Scalar_out bitwise_right_shift.Tensor_Scalar_out": [(T(9), n) for n in (3, 70, -1)],
    "where": [(Mask(*a), T(*b), T(*a)) for a, b in PAIRS] + [(Mask(5), *call) for call in MIXED],
    "masked_fill": [(T(3, 4), Mask(4), fill) for fill in FILLS],
    "masked_select": [(T(*a), Mask(*b)) for a, b in PAIRS],
    "masked_scatter": [(T(3, 4), Mask(4), T(12)), (T(), Mask(), T(1))],
    "fill.Tensor_out": [(T(3, 4), T()), (T(2), ix(2.5)), (T(2), ix(-math.inf))],
    "copy copy_": [(T(*a), T(*b)) for a, b in PAIRS[:5]] + [(T(5), Positive(5, dtype=torch.int32))],
    "full": [((2, 3), fill) for fill in FILLS] + [((), 1), ((0,), 1)],
    "full_like": [(T(2, 3), fill) for fill in FILLS],
    "scalar_tensor": [(fill,) for fill in FILLS],
    "ones zeros": [(shape,) for shape in SHAPES],
    "arange.out": [(5,), (0,), (3.5,)],
    "arange.start_out": [(1, 9, 2), (9, 1, -3), (0.5, 4.0, 1.5), (2, 2, 1)],
    "amax amin any.dims_out sum mean.out": KEPT,
    "any.dims_out sum mean.out": [(T(3, 4), None)],
    "sum mean.out": [(Small(3, 4), (1,), False, dtype) for dtype in (torch.float32, torch.float64)],
    "var.out": [(*call, unbiased) for call in DIM_LISTS for unbiased in (False, True)],
    "var.correction_out var_mean": [(*call, correction) for call in DIM_LISTS for correction in (None, 0, 3)],
    "any.out argmax argmin max.dim_max min.dim_min": [*DIMS, (T(3, 4), 1, True), (SPECIAL.flip(0), 0)],
    "argmax argmin": UNARY,
    "cumsum cummin": DIMS,
    "prod.out": [(Small(*shape),) for shape in SHAPES],
    "prod.int_out": [(Small(*x.shape), dim) for x, dim in DIMS[:-1]],
    "_softmax _log_softmax": [(*call, False) for call in DIMS],
    "glu": [(T(4, 6), 0), (T(4, 6), -1), (T(0, 4), 1), (T(1, 2), 1), (T(3, 2, 1), 1)],
    "topk": [(ix([[3, 1, 2], [4, 6, 5]]), 2, 1), (ix([0.5, math.nan, -1.0]), 3, 0, False), (T(), 1), (T(3), 0)],
    "bucketize.Tensor_out": [(Small(9), ix([-2, 1, 3]), narrow, narrow) for narrow in (False, True)],
    "bucketize.Scalar_out": [(2, ix([-2, 2, 3])), (2.5, ix([1.0, 3.0]))],
    "mm": [(T(3, 5), T(5, 4)), (T(2, 0), T(0, 3)), (T(0, 2), T(2, 3))],
    "bmm": [(T(2, 3, 5), T(2, 5, 4)), (T(2, 3, 0), T(2, 0, 4)), (T(0, 3, 5), T(0, 5, 4))],
    "addmm": [(T(*bias), T(3, 5), T(5, 4), 2, 3) for bias in ((3, 4), (4,), ())]
    + [(T(3), T(2, 0), T(0, 3)), (ix(math.nan), T(2, 2), T(2, 2), 0)],
    "linear": [(T(2, 3, 5), T(4, 5), T(4)), (T(3, 5), T(4, 5)), (T(5), T(4, 5)), (T(3, 0), T(4, 0))],
    "convolution": [
        _convolution((2, 4, 7, 6), (6, 2, 3, 2), 6, 2, 1, 2, groups=2),
        _convolution((2, 4, 7), (3, 4, 3), None, 2, 2),
        _convolution((2, 4, 5, 4), (4, 3, 3, 2), 6, 2, 1, 1, True, 1, 2),
        _convolution((2, 4, 5), (4, 3, 3), 3, 3, 1, 2, True, 2),
        _convolution((0, 2, 4, 4), (2, 2, 1, 1), 2),
        _convolution((1, 2, 3, 3, 3), (2, 2, 1, 1, 1), 2),
    ],
    "convolution_backward": [
        (T(2, 4, 5, 5), IMAGE, T(4, 3, 3, 2), (4,), (1, 1), (0, 0), (1, 1), False, (0, 0), 1, (True, True, True))
    ],
    "avg_pool2d": [(*call, ceil, pad, by) for call in POOLS for ceil in (False, True) for pad, by in
                   ((True, None), (False, None), (True, 3))],
    "max_pool2d_with_indices": [(*call, (by,), ceil) for call in POOLS for ceil in (False, True) for by in (1, 2)],
    "max_pool2d_with_indices_backward": [(T(1, 1, 1), T(1, 2, 2), (2, 2), (2, 2), (0, 0), (1, 1), False, ix([[[3]]]))],
    "_adaptive_avg_pool2d": [(IMAGE, (3, 4)), (T(2, 3, 3), (5, 1)), (IMAGE, (0, 2))],
    "upsample_nearest2d": [(IMAGE, *resize) for resize in RESIZES],
    "upsample_bilinear2d": [(IMAGE, size, align, by) for size, by in RESIZES for align in (False, True)],
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa": [
        (IMAGE, size, align, *by)
        for size, by in (((3, 11), ()), ((1, 6), ()), ((11, 3), (1.7, 0.6)), ((7, 12), (1.1, 2.1)), ((11, 3), (1.7,)))
        for align in (False, True)
    ],
    "grid_sampler_2d": [
        (IMAGE, T(2, 4, 5, 2), mode, pad, align) for mode in range(3) for pad in range(3) for align in (False, True)
    ],
    "native_layer_norm": [(T(3, 9), (9,), T(9), T(9), 1e-5), (T(2, 3, 99), (3, 99), None, None, 1e-5),
                          (T(0, 4), (4,), None, None, 1e-5)],
    "native_group_norm": [(T(2, 6, 5), weight, weight, 2, 6, 5, 3, 1e-5) for weight in (T(6), None)],
    "_native_batch_norm_legit_no_training": [(IMAGE, *STATISTICS, 0.1, 1e-5), (T(2, 3), *STATISTICS, 0.1, 1e-5)],
    "_native_batch_norm_legit.out": [(IMAGE, *STATISTICS, training, 0.1, 1e-5) for training in (False, True)],
    "_native_batch_norm_legit.no_stats_out": [(IMAGE, T(3), None, True, 0.1, 1e-5)],
    "native_dropout": [(T(3, 4), 0.5, False), (T(3, 4), 0.0, True), (T(30, 4), 0.5, True)],
    "_cdist_forward": [(T(2, 3, 4), T(5, 4), p, 2) for p in (0.0, 1.0, 2.0, 2.5, math.inf)],
    "_pdist_forward": [(T(4, 3), p) for p in (0.0, 1.0, 2.0, 2.5, math.inf)] + [(T(1, 3),)],
    "_fft_r2c": [(T(3, 8), dims, by, half) for dims in ((1,), (0, 1)) for by in range(3) for half in (True, False)],
    "_fft_c2r": [(T(3, 5), (1,), scale, size) for scale in range(3) for size in (8, 9)],
    "cat stack": [((T(2, 3), T(2, 3)), dim) for dim in (0, -1)]
    + [((T(0, 3), T(0, 3)), 1), ((T(), T()), 0), (MIXED[0], 0), ((T(0), T(2, 3), T(2, 0)), 1)],
    "split_copy": [(T(5, 4), 2, 0), (T(5, 4), 9, -1), (T(0, 4), 2, 1)],
    "split_with_sizes_copy": [(T(5, 4), (2, 0, 3), 0), (T(5, 4), (1, 3), -1), (T(0, 4), (1, 3), 1)],
    "unbind_copy": [(T(2, 3), 0), (T(2, 3), -1), (T(2), 0), (T(2, 0), 0)],
    "unsqueeze_copy squeeze_copy.dim_out": [*DIMS, (T(2, 1), -1)],
    "flip squeeze_copy.dims_out": DIM_LISTS,
    "roll": [(T(3, 4), (1, -6), (0, -1)), (T(3, 4), (2,)), (T(), (1,)), (T(0, 2), (1,), (0,))],
    "permute_copy": [(T(2, 3, 4), (2, 0, -2)), (T(), ()), (T(0, 2), (1, 0))],
    "transpose_copy": [(T(2, 3, 4), 0, -1), (T(), 0, -1), (T(0, 2), 0, 1)],
    "view_copy": [(T(2, 6), (3, -1)), (T(), (1,)), (T(1), ()), (T(0, 2), (2, 0))],
    "expand_copy": [(T(3, 1), (2, -1, 4)), (T(), (2, 3)), (T(1, 2), (0, 2)), (T(), ())],
    "repeat": [(T(2, 3), (2, 1, 3)), (T(), (3,)), (T(2), (0,)), (T(), ())],
    "repeat_interleave": [(Positive(4),), (ix([0, 2, 0]), 2), (NONE,)],
    "as_strided_copy": [(T(12), (2, 3), (1, 2), 3), (T(12), (), (), 2), (T(4), (0, 2), (1, 1)), (T(4), (3,), (0,))],
    "diagonal_copy": [(T(3, 4, 5), offset, -1, 0) for offset in (0, 1, -2, 9)],
    "tril": [(T(2, 3, 4), diagonal) for diagonal in (0, 1, -2, -9, 9)] + [(T(0, 3),)],
    "unfold_copy": [(T(3, 7, 2), 1, 3, 2), (T(5), -1, 0, 1), (T(), 0, 1, 1)],
    "pixel_shuffle pixel_unshuffle": [(T(2, 4, 2, 6), 2), (T(4, 2, 2), 2)],
    "select_copy": [(T(3, 4), 1, -1), (T(3), -1, 2), (T(3, 0), 0, 1)],
    "narrow_copy": [(T(3, 4), -1, 1, 2), (T(3, 4), 1, 1, 2), (T(3, 4), 1, -3, 2), (T(3, 4), 0, 3, 0)],
    "slice_copy": [(T(3, 7), -1, 1, 2**62, 2), (T(3, 7), 0, -2, None), (T(3, 7), 1, 5, 2), (T(0, 3), 1, 1)],
    "select_scatter": [(T(3, 4), T(3), -1, -2), (T(3), T(), 0, 1)],
    "slice_scatter": [(T(3, 7), T(3, 3), -1, 1, None, 2), (T(3), T(0), 0, 2, 1), (T(3), T(3))],
    "constant_pad_nd": [(T(2, 3), (1, 2, 0, 1), fill) for fill in FILLS]
    + [(T(2, 3), (-1, 2)), (T(), ()), (T(0, 3), (0, 0, 1, 1)), (T(2, 0), (0, 0, 1, 1))],
    **{f"reflection_pad{count}d replication_pad{count}d": _pads(count) for count in (1, 2, 3)},
    "embedding": [(T(4, 3), indices) for indices in (AT, AT.int(), ix(1), NONE)],
    "index_select": [(T(3, 4), -1, ix([3, 0])), (T(3, 4), 0, ix(1)), (T(), 0, ix([0])), (T(0, 2), 0, NONE)],
    "gather": GATHERS,
    "scatter.value_out": [(*call, 2) for call in GATHERS],
    "scatter.src_out scatter_add": [(x, dim, index, T(*index.shape)) for x, dim, index in GATHERS],
    "index": [(T(3, 4, 5), indices) for indices in INDICES],
    "index_put": [(T(3, 4, 5), indices, T(), add) for indices in INDICES for add in (False, True)]
    + [(T(3, 4), (ix([2, 0]),), T(*shape)) for shape in ((2, 4), (4,))],
    "index_put_": [(T(3, 4), (None, ix([2, 0])), T(*shape), add) for shape in ((3, 2), (2,)) for add in (False, True)],
    "quantized_decomposed::quantize_per_tensor.out": [(T(3, 9), 0.05, 3, 0, 100, dtype) for dtype in QUANTIZED],
    "quantized_decomposed::quantize_per_tensor.Tensor_out": [(T(9), SCALES[:1], ZEROS[:1], -128, 127, torch.int8)],
    "quantized_decomposed::quantize_per_channel": [(T(3, 3), SCALES, ZEROS, axis, *INT8) for axis in (0, 1)],
    "quantized_decomposed::quantize_per_token": [(T(3, 9), SCALES[:, None], ZEROS[:, None], *INT8)],
    "quantized_decomposed::dequantize_per_tensor.out": [(Small(3, 9), 0.05, 3, 0, 100, dtype) for dtype in QUANTIZED],
    "quantized_decomposed::dequantize_per_tensor.Tensor_out": [(T(9), SCALES[:1], ZEROS[:1], *INT8)],
    "quantized_decomposed::dequantize_per_channel": [
        (T(*shape), SCALES, zeros, axis, *INT8)
        for shape, axis in (((3, 9), 0), ((2, 3, 4), 1), ((3,), 0))
        for zeros in (ZEROS, None)
    ],
    "quantized_decomposed::dequantize_per_token": [(T(3, 9), SCALES[:, None], ZEROS[:, None], *INT8, torch.float32)],
    "quantized_decomposed::embedding_byte.out": [(T(3, 4, dtype=torch.int8), T(*s), None, -9, 9, AT) for s in GROUPS],
    "quantized_decomposed::embedding_4bit.out": [(T(3, 4, dtype=torch.uint8), T(*s), None, -8, 7, AT) for s in GROUPS],
}  # fmt: skip


def calls_of(name):
    return [call for kernels, calls in _CALLS.items() if matches(name, patterns(kernels)) for call in calls]
