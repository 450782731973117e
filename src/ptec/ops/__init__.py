"""Each operation of the IR once, with its type rule and its meaning, and the builder that makes nodes of them."""

from ptec.ops.builder import Builder, inverse
from ptec.ops.calls import DELEGATE, KERNEL, OPAQUE_KERNEL
from ptec.ops.control import BIND, GUARD, IF, ITEM, LOOP, WHILE
from ptec.ops.elementwise import (
    ADD,
    AND,
    CAST,
    CLAMP,
    DIV,
    ELU,
    GELU,
    HARDSWISH,
    LEAKY_RELU,
    MUL,
    NOT,
    OR,
    SILU,
    SUB,
    WHERE,
    broadcast_shape,
)
from ptec.ops.layers import (
    AMAX,
    AMIN,
    ANY,
    ATTENTION,
    AVG_POOL,
    CONV,
    CONV_TRANSPOSE,
    IMAGE_LAYERS,
    LAYER_NORM,
    LINEAR,
    MATMUL,
    MAX_POOL,
    MEAN,
    REDUCTIONS,
    RESIZE_BILINEAR,
    SOFTMAX,
    SUM,
    SUM_POOL,
)
from ptec.ops.movement import (
    ARANGE,
    CONCAT,
    EMPTY,
    EXPAND,
    PAD,
    PERMUTE,
    PUT,
    RESHAPE,
    SCALAR,
    SLICE,
    TAKE,
    WRITE_SLICE,
    with_dim,
)
from ptec.ops.ranges import element_range
from ptec.ops.weight import Weight, from_torch, to_torch

__all__ = [
    "ADD", "AMAX", "AMIN", "AND", "ANY", "ARANGE", "ATTENTION", "AVG_POOL", "BIND", "CAST", "CLAMP", "CONCAT", "CONV",
    "CONV_TRANSPOSE", "DELEGATE", "DIV", "ELU", "EMPTY", "EXPAND", "GELU", "GUARD", "HARDSWISH", "IF", "IMAGE_LAYERS",
    "ITEM", "KERNEL", "LAYER_NORM", "LEAKY_RELU", "LINEAR", "LOOP", "MATMUL", "MAX_POOL", "MEAN", "MUL", "NOT",
    "OPAQUE_KERNEL", "OR", "PAD", "PERMUTE", "PUT", "REDUCTIONS", "RESHAPE", "RESIZE_BILINEAR", "SCALAR", "SILU",
    "SLICE", "SOFTMAX", "SUB", "SUM", "SUM_POOL", "TAKE", "WHERE", "WHILE", "WRITE_SLICE", "Builder", "Weight",
    "broadcast_shape", "element_range", "from_torch", "inverse", "to_torch", "with_dim",
]  # fmt: skip
