"""Fourier transforms, and the complex numbers that they give."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import fft, nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.utils._pytree import tree_map

import ptec
from ptec.frontend.rules.helpers import dft
from tests.many_layers import Each
from tests.support import check, compiled, exported


def reals(tree):
    return tree_map(lambda z: torch.view_as_real(z.resolve_conj()) if z.is_complex() else z, tree)


def on_complex(*functions):
    """A model that takes and gives complex tensors as pairs."""
    return Each(lambda *xs, f=f: reals(f(*map(torch.view_as_complex, xs))) for f in functions)


def all_transforms(z, **options):
    whole = [transform(z, **options) for transform in (fft.fft, fft.ifft, fft.hfft, fft.irfft)]
    return whole + [transform(z.real, **options) for transform in (fft.fft, fft.rfft, fft.ihfft)]


@pytest.mark.parametrize(
    ("length", "by_factors", "by_convolution"),
    [(6, False, False), (131, True, True), (400, True, False), (2 * 257, True, True)],
    ids=["short", "prime", "factored", "with a prime factor"],
)
def test_lengths(length, by_factors, by_convolution):
    with (
        mock.patch.object(dft, "_by_factors", wraps=dft._by_factors) as factoring,
        mock.patch.object(dft, "_by_convolution", wraps=dft._by_convolution) as convolving,
    ):
        check(on_complex(all_transforms), torch.randn(2, length, 2), tolerance=1e-5)
    assert (factoring.called, convolving.called) == (by_factors, by_convolution)


def test_options():
    layers = [partial(all_transforms, n=n, dim=0, norm=norm) for n, norm in ((3, "ortho"), (8, "forward"), (1, None))]
    layers += [partial(f, s=(4, 7)) for f in (fft.fft2, fft.ifftn, fft.irfft2, fft.hfftn)]
    layers += [lambda z: (fft.rfftn(z.real), fft.ihfft2(z.imag, dim=(1, 0)), fft.fftshift(z), fft.ifftshift(z.real, 1))]
    layers += [lambda z: (z.real * fft.fftfreq(4, 0.5), z.real * fft.rfftfreq(7))]
    check(on_complex(*layers), torch.randn(5, 3, 4, 2), tolerance=1e-5)


def test_a_dynamic_length():
    def model(x):
        spectrum = fft.rfft(x, 2 * x.shape[1])
        return fft.irfft(spectrum * spectrum, 2 * x.shape[1]), reals(fft.fft(x, norm="ortho")), reals(fft.rfft(x, 8))

    calls = [torch.randn(shape) for shape in ((2, 12), (1, 150), (3, 9), (2, 97))]
    check(model, *calls, dims=({0: Dim("batch", max=3), 1: Dim.DYNAMIC(min=9, max=150)},), tolerance=1e-5)


def test_short_time_transforms():
    def round_trip(x, size, length=None, pad_mode="reflect", **options):
        spectrum = torch.stft(x, size, pad_mode=pad_mode, return_complex=True, **options)
        return reals(spectrum), torch.istft(spectrum * 2, size, length=length, **options)

    layers = [
        partial(round_trip, size=400, hop_length=160, window=torch.hann_window(400)),
        partial(round_trip, size=14, hop_length=4, win_length=9, window=torch.rand(9) + 1, length=1001),
        partial(round_trip, size=16, window=torch.rand(16) + 1, center=False, normalized=True, onesided=False),
        lambda x: round_trip(x[0], 32, 990, "constant", hop_length=32, window=x[1, :32].abs() + 1),
    ]
    check(Each(layers), torch.randn(2, 1000))


def test_a_spectrogram_of_any_length():
    window = torch.hann_window(256)
    calls = [torch.randn(shape) for shape in ((2, 700), (1, 2000), (3, 301))]
    dims = ({0: Dim("batch", max=3), 1: Dim.DYNAMIC(min=300, max=2000)},)
    check(lambda x: torch.stft(x, 256, 100, window=window, return_complex=True).abs() ** 2, *calls, dims=dims)


def test_complex_arithmetic():
    names = "abs angle exp log sqrt rsqrt sin cos tan sinh cosh tanh sigmoid sgn reciprocal square neg conj isnan log1p"
    layers = [lambda z, w, name=name: getattr(torch, name)(z) for name in names.split()]
    layers += [
        lambda z, w: (z * w.conj(), z / w, z / w.real, 2 - z, z * 1j + w.imag, z**w, z**1.5, z == w, z.real + 2j),
        lambda z, w: (z @ w.mH, torch.einsum("ij,kj->ik", z, w), z.sum(0), z.mean(), z.cumsum(1), z.norm(), z.var(1)),
        lambda z, w: (torch.cat([z, w.real]).flip(0), z.roll(1, 1)[[0, 2]], torch.where(z.real > 0, z, 1j), z.bool()),
        lambda z, w: (z.prod(), z.prod(1), z.cumprod(0), z.exp2()),
        lambda z, w: (torch.polar(z.real, w.real), torch.complex(z.imag, w.real[0]), z.to(torch.complex128) * 0.1),
    ]
    torch.manual_seed(0)
    check(on_complex(*layers), (torch.randn(3, 4, 2), torch.randn(3, 4, 2)))


def test_magnitudes_whose_squares_are_out_of_range():
    check(on_complex(lambda z: z.abs().log()), torch.tensor([[3e30, -4e30], [3e-30, 4e-30], [0.0, 2.0]]))


def test_writes_through_complex_views():
    def update(z):
        y = torch.zeros_like(z)
        y[1:, :2] = z[:2, 2:] * 1j
        y.real.add_(1)
        y.imag[0] = z.real[1]
        y.mH[0] += 2j
        torch.view_as_real(y)[2, :, 1] *= 3
        z[0] *= y[1]  # This reaches the caller's real tensor.
        return y

    check(on_complex(update), torch.randn(3, 4, 2))


def test_complex_parameters_and_state():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(3, 3, dtype=torch.complex64)
            self.register_buffer("phase", torch.randn(3, dtype=torch.complex64))

        def forward(self, x):
            self.phase.mul_(0.5j).add_(self.mix(fft.rfft(x)))
            return fft.irfft(self.phase)

    check(Model(), *torch.randn(3, 4))


def test_complex_values_pass_through_control_flow():
    def model(x):
        z = torch.complex(x, x * 2)
        last, steps = scan(lambda state, row: (state * 0.5j + row, state * row), torch.zeros(3, dtype=z.dtype), z)
        return reals((steps, torch.cond(x.sum() > 0, lambda z: z * 1j, lambda z: z + 1, (last,))))

    check(model, torch.rand(4, 3), -torch.rand(4, 3))


@pytest.mark.parametrize(
    ("model", "dtype", "message"),
    [
        (torch.abs, torch.complex64, "input .* is complex.*view_as_real"),
        (fft.rfft, torch.float32, "Output 0 of forward is complex.*view_as_real"),
        (lambda x: fft.fft(x).acos().real, torch.float32, "acos.*complex"),
    ],
)
def test_refusals(model, dtype, message):
    with pytest.raises(ptec.PtecError, match=f"(?s){message}"):
        compiled(exported(model, (torch.ones(4, dtype=dtype),)))
