"""Fourier transforms, the short-time transform, and their inverses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ptec import shapes
from ptec.dtypes import FLOATS, DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.complex_pairs import is_complex
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers import dft, windows
from ptec.ir import Value
from ptec.shapes import Dim

_FORWARD, _INVERSE = -1, 1
# PyTorch's numbers for dividing the result by nothing, by the root of the length, and by the length.
_UNSCALED, _BY_ROOT, _BY_LENGTH = range(3)

Lengths = dict[int, Dim]  # By axis. The last is the one along which a real signal has half a spectrum.


def _either(*names: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    return rule(*names, *(f"complex::{name}" for name in names))


def _complex(b: Importer, x: Value) -> Value:
    if is_complex(x):
        return x
    return b.pair(x if x.dtype in FLOATS else b.cast(x, DType.float32))


def _along(b: Importer, x: Value, axis: int, length: Dim, bins: Dim, sign: int) -> Value:
    b.guard(shapes.less(0, length), "a Fourier transform needs at least one point")
    rows = b.slice(b.transpose(x, axis, -1), -1, 0, shapes.minimum(x.shape[axis], length))
    return b.transpose(dft.transform(b, rows, length, bins, sign), axis, -1)


def _scaled(b: Importer, x: Value, lengths: Lengths, scaling: int) -> Value:
    if scaling == _UNSCALED:
        return x
    count = b.scalar(shapes.product(lengths.values()), b.parts(x)[0].dtype)
    return b.mul(x, b.cast(b.elementwise("rsqrt" if scaling == _BY_ROOT else "reciprocal", count), x.dtype))


def _whole(b: Importer, x: Value, lengths: Lengths, scaling: int, sign: int) -> Value:
    x = _complex(b, x)
    for axis, length in lengths.items():
        x = _along(b, x, axis, length, length, sign)
    return _scaled(b, x, lengths, scaling)


def _from_real(b: Importer, x: Value, lengths: Lengths, scaling: int, sign: int) -> Value:
    *others, (axis, length) = lengths.items()
    half = _along(b, _complex(b, x), axis, length, length // 2 + 1, sign)
    return _scaled(b, _whole(b, half, dict(others), _UNSCALED, sign), lengths, scaling)


def _to_real(b: Importer, x: Value, lengths: Lengths, scaling: int, sign: int) -> Value:
    """A bin whose mirror image is left out counts twice."""
    *others, (axis, length) = lengths.items()
    half = b.slice(x, axis, 0, shapes.minimum(x.shape[axis], length // 2 + 1))
    half = _whole(b, half, dict(others), _UNSCALED, sign)
    is_mirrored = b.elementwise("ne", b.elementwise("remainder", b.mul(b.arange(half.shape[axis]), 2), length), 0)
    weights = _scaled(b, b.add(b.cast(is_mirrored, b.parts(half)[0].dtype), 1), lengths, scaling)
    weighted = b.mul(half, b.pair(windows.along(b, weights, axis, half)))
    return b.parts(_along(b, weighted, axis, length, length, sign))[0]


def fft(way: Callable[..., Value], sign: int, b: Importer, x: Value, sizes: Any, axes: Any, norm: str | None) -> Value:
    sizes, axes = ([given] if isinstance(given, int | shapes.Expr) else given for given in (sizes, axes))
    axes = range(-len(sizes or x.shape), 0) if axes is None else axes
    pairs = list(zip(axes, sizes or [-1] * len(axes), strict=True))
    lengths = {axis % x.rank: x.shape[axis] if size == -1 else size for axis, size in pairs}
    if way is _to_real and pairs[-1][1] == -1:
        lengths[axes[-1] % x.rank] = 2 * (x.shape[axes[-1]] - 1)
    is_divided = (norm == "forward") == (sign == _FORWARD)
    scaling = _BY_LENGTH if is_divided else _UNSCALED
    return way(b, x, lengths, _BY_ROOT if norm == "ortho" else scaling, sign)


for _name, _way, _sign in (
    ("fft", _whole, _FORWARD),
    ("ifft", _whole, _INVERSE),
    ("rfft", _from_real, _FORWARD),
    ("ihfft", _from_real, _INVERSE),
    ("hfft", _to_real, _FORWARD),
    ("irfft", _to_real, _INVERSE),
):
    _either(*(f"fft_{_name}{suffix}" for suffix in ("", "2", "n")))(partial(fft, _way, _sign))


def _lengths(x: Value, axes: Sequence[int]) -> Lengths:
    return {axis % x.rank: x.shape[axis] for axis in axes}


@_either("_fft_c2c")
def complex_to_complex(b: Importer, x: Value, axes: Sequence[int], scaling: int, forward: bool) -> Value:
    return _whole(b, x, _lengths(x, axes), scaling, _FORWARD if forward else _INVERSE)


@rule("_fft_r2c")
def real_to_complex(b: Importer, x: Value, axes: Sequence[int], scaling: int, onesided: bool) -> Value:
    return (_from_real if onesided else _whole)(b, x, _lengths(x, axes), scaling, _FORWARD)


@_either("_fft_c2r")
def complex_to_real(b: Importer, x: Value, axes: Sequence[int], scaling: int, length: Dim) -> Value:
    return _to_real(b, x, _lengths(x, axes) | {axes[-1] % x.rank: length}, scaling, _INVERSE)


def _shift(direction: int, b: Importer, x: Value, axes: Sequence[int] | None) -> Value:
    for axis in range(x.rank) if axes is None else axes:
        length = x.shape[axis]
        cut = (length + 1) // 2 if direction > 0 else length // 2
        x = b.respell(b.concat([b.slice(x, axis, cut, length - cut), b.slice(x, axis, 0, cut)], axis), x.shape)
    return x


_either("fft_fftshift")(partial(_shift, 1))
_either("fft_ifftshift")(partial(_shift, -1))


@rule("fft_fftfreq", "fft_rfftfreq")
def frequencies(b: Importer, length: int, spacing: float, **_: Any) -> Value:
    [count] = b.result_types[0].shape
    bins = b.arange(count)
    if b.operator._opname == "fft_fftfreq":
        bins = b.where(b.elementwise("lt", bins, (length + 1) // 2), bins, b.sub(bins, length))
    return b.div(b.cast(bins, b.dtype), length * spacing)


def _window(b: Importer, window: Value | None, used: int | None, size: int, dtype: DType) -> Value:
    """The window, in the middle of a frame."""
    used = used or size
    return b.pad(window or b.full([used], 1, dtype), [((size - used) // 2, (size - used + 1) // 2)])


def _windowed(b: Importer, frames: Value, window: Value) -> Value:
    if is_complex(frames) or is_complex(window):
        frames, window = _complex(b, frames), _complex(b, window)
    return b.mul(frames, b.cast(window, frames.dtype))


@_either("stft.default")
def stft(b: Importer, x: Value, size: int, hop: int | None, used: int | None, window: Any, *options: Any) -> Value:
    normalized, onesided, _, align_to_window = options
    if align_to_window and used:
        x = b.pad(x, [((size - used) // 2,) * 2])
    frames = _windowed(b, b.aten("unfold", x, -1, size, hop or size // 4), _window(b, window, used, size, x.dtype))
    if onesided is None:
        onesided = not is_complex(frames)
    way = _from_real if onesided else _whole
    scaling = _BY_ROOT if normalized else _UNSCALED
    spectrum = b.transpose(way(b, frames, {frames.rank - 1: size}, scaling, _FORWARD), -1, -2)
    return spectrum if is_complex(b.dtype) else b.as_real(spectrum)


@_either("stft.center")
def centred_stft(b: Importer, x: Value, size: int, hop: Any, used: Any, window: Any, *options: Any) -> Value:
    centre, mode, *rest = options
    margin = size // 2 if centre else 0
    padded = b.aten("pad", b.with_rank(x, 3), [margin, margin], mode)
    return stft(b, b.squeeze(padded, *range(3 - x.rank)), size, hop, used, window, *rest)


@_either("istft")
def istft(b: Importer, x: Value, size: int, hop: int | None, used: int | None, window: Any, *options: Any) -> Value:
    centre, normalized, _, length, to_complex = options
    hop = hop or size // 4
    spectra = b.transpose(x, -1, -2)
    scaling = _BY_ROOT if normalized else _BY_LENGTH
    frames = (_whole if to_complex else _to_real)(b, spectra, {x.rank - 1: size}, scaling, _INVERSE)
    window = _window(b, window, used, size, b.parts(x)[0].dtype)
    total = windows.overlap_add(b, _windowed(b, frames, window), x.rank - 2, hop)
    envelope = windows.overlap_add(b, b.expand(b.mul(window, window), frames.shape[-2:]), 0, hop)
    start = size // 2 if centre else 0
    length = total.shape[-1] - 2 * start if length is None else length
    total, envelope = (b.slice(y, -1, start, shapes.minimum(length, y.shape[-1] - start)) for y in (total, envelope))
    return windows.with_length(b, b.div(total, b.cast(envelope, total.dtype)), -1, length)
