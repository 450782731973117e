"""The operators that torchao leaves in a model: those of PT2E, and those of `quantize_`."""

from typing import Any

import torch

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.ir import Value
from ptec.ops import to_torch
from ptec.ops.quantized import CHOOSE_GRID, DECODE, DEQUANTIZE, ENCODE, QUANTIZE, ROUND, Grid, Scheme, split_into_blocks
from ptec.shapes import Dim, Shape

_PT2E = "quantized_decomposed::"
_FLOAT32 = torch.finfo(torch.float32)


def _code_range(dtype: DType, lo: int | None = None, hi: int | None = None) -> tuple[int, int]:
    if to_torch(dtype).is_floating_point:
        raise UnsupportedError(f"the runtime cannot quantize to {dtype}; use an integer type")
    info = torch.iinfo(to_torch(dtype))
    return info.min if lo is None else lo, info.max if hi is None else hi


def _source(x: Value) -> Value:
    while step := x.made_by(ops.RESHAPE, ops.CAST):
        x = step.inputs[0]
    return x


def _encoded(b: Importer, x: Value, counts: Shape, scales: Value, zeros: Value | None, *limits: Any) -> Value:
    """`counts` has the number of blocks along each axis. `limits` are the type, and the least and greatest code."""
    dtype, (lo, hi) = limits[0], _code_range(*limits)
    parameters = [b.reshape(b.cast(part, DType.float32), counts) for part in (scales, zeros) if part]
    x = b.cast(x, DType.float32)
    if not all(part.is_constant for part in (x, *parameters)):
        return b.build(ENCODE, x, *parameters, lo=lo, hi=hi, dtype=dtype)
    split, spread = (list(map(shapes.upper, shape)) for shape in split_into_blocks(x.shape, counts))

    def encode(tensor: torch.Tensor, scale: torch.Tensor, *zero: torch.Tensor) -> torch.Tensor:
        codes = (tensor.reshape(split) * (1.0 / scale.reshape(spread))).round_()
        codes = codes.add_(zero[0].reshape(spread)) if zero else codes
        return codes.clamp_(lo, hi).to(to_torch(dtype)).reshape(tensor.shape)

    return b.derive(x.type._replace(dtype=dtype), encode, x, *parameters)


def _rounded(b: Importer, codes: Value, counts: Shape, scales: Value, zeros: Value | None) -> Value | None:
    """Dynamic quantization as one node, if that is what made `codes`."""
    encode, choice = codes.made_by(ENCODE), _source(scales).made_by(CHOOSE_GRID)
    if not encode or not choice or not zeros:
        return None
    (x, *used), scheme = encode.inputs, choice.attrs.scheme
    if tuple(map(_source, (*used, scales, zeros))) != choice.outputs * 2 or _source(x) is not _source(choice.inputs[0]):
        return None
    if (encode.attrs.lo, encode.attrs.hi) != scheme[:2] or not counts == used[0].shape == choice.outputs[0].shape:
        return None
    by_rows = counts == (*x.shape[:-1], 1)
    return b.build(ROUND, x, scheme=scheme, whole=not by_rows) if by_rows or set(counts) == {1} else None


def _decoded(b: Importer, codes: Value, counts: Shape, scales: Value, zeros: Value | None, *limits: Any) -> Value:
    lo, hi = _code_range(*limits)
    if rounded := _rounded(b, codes, counts, scales, zeros):
        return rounded
    scales = b.reshape(b.cast(scales, DType.float32) if scales.dtype is DType.float64 else scales, counts)
    zeros = b.reshape(b.cast(zeros, DType.float32), counts) if zeros else None
    if codes.is_constant and codes.dtype is DType.uint8 and zeros and zeros.is_constant:
        # Signed codes with no zero point are what integer kernels take.
        middle = (lo + hi + 1) // 2
        signed = codes.type._replace(dtype=DType.int8)
        codes = b.derive(signed, lambda tensor: (tensor - middle).view(torch.int8), codes)
        zeros, lo, hi = b.sub(zeros, middle), lo - middle, hi - middle
    if zeros and zeros.is_constant and not zeros.weight.tensor().any():
        zeros = None
    if codes.is_constant and codes.rank == 1 and codes.dtype.itemsize > 1:  # A bias, which is no smaller as integers.
        centred = b.sub(b.cast(codes, DType.float32), zeros or 0)
        return b.mul(centred, b.cast(scales, DType.float32))
    bits = 4 if codes.dtype is DType.int8 and lo >= -8 and hi <= 7 else 8 * codes.dtype.itemsize
    return b.build(DECODE, codes, scales, *([zeros] if zeros else []), bits=bits)


def _chosen(b: Importer, x: Value, counts: Shape, scheme: Scheme) -> list[Value]:
    split, spread = split_into_blocks(x.shape, counts)
    x = b.respell(b.cast(x, DType.float32), split)
    attrs = {"axes": tuple(axis for axis, count in enumerate(spread) if count == 1), "scheme": scheme}
    assert CHOOSE_GRID.infer
    chosen = b.insert(CHOOSE_GRID, [x], CHOOSE_GRID.infer(x, **attrs), **attrs).outputs
    return [b.reshape(value, type.shape) for value, type in zip(chosen, b.result_types, strict=True)]


# PT2E, with one scale for the tensor.


def _number(x: Value | float) -> Any:
    return x.weight.scalar if isinstance(x, Value) and x.is_constant else x


@rule(f"{_PT2E}quantize_per_tensor")
def quantize_per_tensor(b: Importer, x: Value, scale: Any, zero: Any, lo: Any, hi: Any, dtype: DType) -> Value:
    scale, zero, lo, hi = map(_number, (scale, zero, lo, hi))
    if isinstance(scale, Value) or isinstance(zero, Value):
        scale, zero = b.scalar(scale, DType.float32), b.scalar(zero, DType.float32)
        return _encoded(b, x, (1,) * x.rank, scale, zero, dtype, lo, hi)
    grid = Grid(scale, int(zero), dtype)
    if (lo, hi) != _code_range(dtype):
        x = b.clamp(x, grid.number(lo), grid.number(hi))
    return b.build(QUANTIZE, x, grid=grid)


@rule(f"{_PT2E}dequantize_per_tensor", exact=True)
def dequantize_per_tensor(
    b: Importer, codes: Value, scale: Any, zero: Any, lo: Any, hi: Any, dtype: DType, **_: Any
) -> Value:
    scale, zero, lo, hi = map(_number, (scale, zero, lo, hi))
    is_weight = codes.is_constant and (codes.rank > 1 or codes.dtype.itemsize > 1)
    if is_weight or isinstance(scale, Value) or isinstance(zero, Value):
        scale, zero = b.scalar(scale, DType.float32), b.scalar(zero, DType.float32)
        return _decoded(b, codes, (1,) * codes.rank, scale, zero, dtype, lo, hi)
    grid = Grid(scale, int(zero), dtype)
    source = codes.made_by(QUANTIZE)
    if dtype is DType.uint8 and source and source.attrs.grid == grid:
        grid = Grid(scale, grid.zero - 128, DType.int8)  # The same numbers, in the type that goes with signed weights.
        codes = b.build(QUANTIZE, *source.inputs, grid=grid)
    return b.build(DEQUANTIZE, codes, grid=grid)


@rule(f"{_PT2E}choose_qparams.tensor")
def choose_for_tensor(b: Importer, x: Value, lo: int, hi: int, eps: float, _: DType) -> list[Value]:
    return _chosen(b, x, (1,) * x.rank, Scheme(lo, hi, eps, symmetric=False))


# PT2E, with one for each channel, each token or each group.


def _by_channel(x: Value, axis: int) -> Shape:
    return ops.with_dim((1,) * x.rank, axis % x.rank, x.shape[axis])


def _by_group(x: Value, scales: Value) -> Shape:
    return (*x.shape[:-1], scales.numel // shapes.product(x.shape[:-1]))


@rule(f"{_PT2E}quantize_per_channel")
def quantize_per_channel(
    b: Importer, x: Value, scales: Value, zeros: Value, axis: int, lo: int, hi: int, dtype: DType
) -> Value:
    return _encoded(b, x, _by_channel(x, axis), scales, zeros, dtype, lo, hi)


@rule(f"{_PT2E}dequantize_per_channel", exact=True)
def dequantize_per_channel(
    b: Importer, codes: Value, scales: Value, zeros: Value | None, axis: int, lo: int, hi: int, dtype: DType, **_: Any
) -> Value:
    return _decoded(b, codes, _by_channel(codes, axis), scales, zeros, dtype, lo, hi)


@rule(f"{_PT2E}quantize_per_token", f"{_PT2E}quantize_per_channel_group")
def quantize_groups(
    b: Importer, x: Value, scales: Value, zeros: Value, lo: int, hi: int, dtype: DType, *_: Any
) -> Value:
    return _encoded(b, x, _by_group(x, scales), scales, zeros, dtype, lo, hi)


@rule(f"{_PT2E}dequantize_per_token", f"{_PT2E}dequantize_per_channel_group", exact=True)
def dequantize_groups(
    b: Importer, codes: Value, scales: Value, zeros: Value | None, lo: int, hi: int, dtype: DType, *_: Any
) -> Value:
    return _decoded(b, codes, _by_group(codes, scales), scales, zeros, dtype, lo, hi)


@rule(f"{_PT2E}choose_qparams_per_token_asymmetric")
def choose_for_tokens(b: Importer, x: Value, _: DType) -> list[Value]:
    return _chosen(b, x, (*x.shape[:-1], 1), Scheme(-128, 127, _FLOAT32.eps, symmetric=False))


# `quantize_`, with one for each block.


def _by_block(x: Value, block: list[Dim]) -> Shape:
    return tuple(1 if shapes.same(dim, size) else dim // size for dim, size in zip(x.shape, block, strict=True))


@rule("torchao::quantize_affine")
def quantize_affine(b: Importer, x: Value, block: list[Dim], scales: Value, zeros: Value | None, *limits: Any) -> Value:
    return _encoded(b, x, _by_block(x, block), scales, zeros, *limits)


@rule("torchao::dequantize_affine", exact=True)
def dequantize_affine(
    b: Importer, codes: Value, block: list[Dim], scales: Value, zeros: Value | None, *limits: Any
) -> Value:
    return _decoded(b, codes, _by_block(codes, block), scales, zeros, *limits[:3])


@rule("torchao::choose_qparams_affine")
def choose_for_blocks(
    b: Importer, x: Value, mapping: str, block: list[Dim], dtype: DType, lo: Any, hi: Any, eps: float | None, *_: Any
) -> list[Value]:
    if mapping not in ("SYMMETRIC", "ASYMMETRIC"):
        raise UnsupportedError(f"activations cannot be quantized as {mapping}; use ASYMMETRIC")
    scheme = Scheme(*_code_range(dtype, lo, hi), eps or _FLOAT32.smallest_normal, mapping == "SYMMETRIC")
    return _chosen(b, x, _by_block(x, block), scheme)


@rule("_int_mm", exact=True)
def integer_product(b: Importer, left: Value, weight: Value) -> Value:
    """`Int8Tensor` multiplies codes by codes, and scales the sums afterwards.

    Since `code = number / scale + zero`, those sums follow from a dynamically quantized layer's, which is fast.
    """
    codes, offset = _source(left), 0
    shift = codes.made_by(ops.ADD)
    if shift and _number(shift.inputs[1]) == 128 and left.dtype is DType.uint8:
        codes, offset = _source(shift.inputs[0]), 128
    encode = codes.made_by(ENCODE)
    x = None
    if encode and len(encode.inputs) == 3 and codes.dtype is DType.int8 and (offset or left.dtype is DType.int8):
        _, scales, zeros = encode.inputs
        x = _rounded(b, codes, scales.shape, scales, zeros)
    if not x or x.shape[-1] != left.shape[1] or not weight.is_constant:
        return b.matmul(b.cast(left, DType.int32), b.cast(weight, DType.int32))
    ones = b.constant(torch.ones(1, 1, dtype=torch.float32))
    layer = b.linear(x, b.build(DECODE, b.transpose(weight, 0, 1), ones, bits=8))
    totals = b.constant(weight.weight.tensor().sum(0).float())
    sums = b.add(b.div(layer, scales), b.mul(b.add(zeros, offset), totals))
    return b.respell(b.elementwise("round", sums), (left.shape[0], weight.shape[1]))
