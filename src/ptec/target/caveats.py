"""Where kernels differ from eager for particular data, which compiling cannot see."""

from ptec.target.names import patterns

_TEXTS = {
    "embedding gather index_select index_put_ scatter scatter_add": "A negative index is an error.",
    "index index_put": "A boolean mask takes time quadratic in its size.",
    "max_pool2d_with_indices": "NaN is dropped unless it comes first in its window.",
    "sign": "NaN gives NaN, where eager gives 0.",
    "gelu": "An infinite input may give 0, infinity or NaN, depending on the build.",
    "topk": "Equal elements come in no set order.",
    "pow fmod div.out_mode div.Scalar_mode_out arange": "Integers go through float64, so are exact only up to 2**53.",
    "fmod.Tensor_out": "An integer divisor of 0 gives an arbitrary result, not an error.",
    "floor_divide div.out_mode div.Scalar_mode_out": "Floored, 0.0 / 0.0 is infinite, and results may be an ulp off.",
    "div.out div.Scalar_out": "Optimized builds multiply by the reciprocal of a lone divisor, which may be an ulp off.",
    "bitwise_left_shift bitwise_right_shift": "A negative shift, or one of the width or more, is undefined.",
    "sum mean cumsum var var_mean": "Elements are added in turn, so rounding errors grow faster than in eager.",
    "native_layer_norm native_group_norm _native_batch_norm_legit.no_stats_out": (
        "The variance is taken in one pass, and loses precision when the mean is far larger than the spread."
    ),
    "rand randn": "The numbers cannot be seeded.",
    "mm bmm linear": "If a dynamic inner size is 0, optimized builds leave the result unwritten.",
    "cat": "If a dynamic size makes the result empty, its size along the joined dim is 0.",
    "constant_pad_nd": "It may be an error if a dynamic size makes the result empty.",
    "executorch_prim::mod executorch_prim::floordiv.int": "Negative operands follow C, not Python.",
    "executorch_prim::mod executorch_prim::floordiv": "An integer divisor of 0 kills the process.",
    "llama::custom_sdpa llama::custom_quantized_sdpa": (
        "Without a mask it sees only as many keys as start_pos plus the queries, and aborts if there are fewer."
    ),
    "quantized_decomposed::embedding_byte": "An index out of range aborts.",
    "quantized_decomposed::embedding_2bit quantized_decomposed::embedding_4bit": "Indices are not checked.",
}

CAVEATS = tuple((patterns(kernels), text) for kernels, text in _TEXTS.items())
