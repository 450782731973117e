"""The discrete Fourier transform along the last axis, as matrix products.

A short one is a single product. A long one is split by a factor of its length (Cooley and Tukey). One whose length
is a large prime, or dynamic, becomes a convolution of a convenient fixed length (Bluestein).
"""

import math

import torch

from ptec import shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.complex_pairs import ComplexBuilder, part_type
from ptec.frontend.rules.helpers import windows
from ptec.ir import TensorType, Value
from ptec.shapes import Dim


def _roots(b: ComplexBuilder, rows: int, columns: int, length: int, sign: int, dtype: DType) -> Value:
    """exp(sign * 2 pi i * row * column / length), exact at the quarter turns."""

    def compute() -> torch.Tensor:
        steps = torch.outer(torch.arange(rows), torch.arange(columns)) % length
        roots = torch.polar(torch.ones((), dtype=torch.float64), steps.double() * (sign * 2 * math.pi / length))
        # Adding 0 turns -0 into 0, so that a bin that is real has eager's angle.
        exact = torch.complex(roots.real.round() + 0, roots.imag.round() + 0)
        return torch.where(4 * steps % length == 0, exact, roots).to(getattr(torch, dtype.name))

    return b.derive(TensorType(dtype, (rows, columns)), compute)


def _by_factors(b: ComplexBuilder, x: Value, first: int, second: int, bins: int, sign: int) -> Value:
    """Sample `second * p + q` and bin `r + first * s` meet in transforms over p, a twist, and transforms over q."""
    count, length = shapes.product(x.shape[:-1]), first * second
    used = shapes.ceil_div(bins, first)
    given = shapes.ceil_div(x.shape[-1], second)
    grid = b.reshape(windows.with_length(b, x, -1, given * second), (count, given, second))
    inner = transform(b, b.transpose(grid, 1, 2), first, first, sign)
    twisted = b.mul(inner, _roots(b, second, first, length, sign, x.dtype))
    outer = transform(b, b.transpose(twisted, 1, 2), second, used, sign)
    return b.slice(b.reshape(b.transpose(outer, 1, 2), (*x.shape[:-1], used * first)), -1, 0, bins)


def _by_convolution(b: ComplexBuilder, x: Value, length: Dim, bins: Dim, sign: int) -> Value:
    """j * k is (j^2 + k^2 - (k - j)^2) / 2, so the transform is a convolution with a chirp, between two products."""
    reach = shapes.upper(x.shape[-1]) + shapes.upper(bins) - 1
    if not math.isfinite(reach):
        raise UnsupportedError("its length depends on data and has no bound; give one with torch._check")
    size = 1 << (reach - 1).bit_length()

    def chirp(places: Value, sign: int) -> Value:
        steps = b.elementwise("remainder", b.mul(places, places), 2 * length)
        angles = b.mul(b.cast(steps, DType.float64), sign * math.pi / length)
        return b.pair(*(b.cast(b.elementwise(name, angles), part_type(x.dtype)) for name in ("cos", "sin")))

    places = b.arange(size)
    gaps = b.where(b.elementwise("lt", places, shapes.upper(bins)), places, b.sub(size, places))
    signal = windows.with_length(b, b.mul(x, chirp(b.arange(x.shape[-1]), sign)), -1, shapes.upper(x.shape[-1]))
    spectrum = b.mul(*(transform(b, z, size, size, -1) for z in (signal, b.mul(chirp(gaps, -sign), 1 / size))))
    return b.mul(b.slice(transform(b, spectrum, size, shapes.upper(bins), 1), -1, 0, bins), chirp(b.arange(bins), sign))


def transform(b: ComplexBuilder, x: Value, length: Dim, bins: Dim, sign: int) -> Value:
    """The first `bins` sums of a complex `x`, taken to go on with zeros up to `length`. `sign` is the exponent's."""
    if not isinstance(length, int) or not isinstance(bins, int):
        return _by_convolution(b, x, length, bins, sign)
    given = shapes.upper(x.shape[-1])
    x = windows.with_length(b, x, -1, given)
    if given * bins <= b.target.profile.longest_direct_transform**2:
        return b.linear(x, _roots(b, bins, given, length, sign, x.dtype))
    factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if factor == 1:
        return _by_convolution(b, x, length, bins, sign)
    return _by_factors(b, x, factor, length // factor, bins, sign)
