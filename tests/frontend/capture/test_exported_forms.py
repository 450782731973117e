"""Normalization, and programs that were decomposed to core ATen, or saved and loaded, before they were compiled."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.export.experimental import _export_forward_backward
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import ptec
from tests.many_layers import Each
from tests.support import BACKENDS, Loaded, assert_same, check, cloned, compiled, exported


class Tracking(nn.Module):
    """Normalizes as in training, and so changes its buffers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(4))
        self.register_buffer("variance", torch.rand(4) + 1)

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.variance, training=True), self.mean + self.variance


def norms():
    torch.manual_seed(0)
    layers = [nn.BatchNorm2d(4), nn.BatchNorm2d(4, track_running_stats=False), nn.GroupNorm(2, 4), Tracking()]
    layers += [nn.InstanceNorm2d(4, affine=True), nn.InstanceNorm2d(4, track_running_stats=True)]
    layers += [nn.LayerNorm(6), nn.RMSNorm(6), nn.LocalResponseNorm(3), F.normalize]
    layers += [nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 3))]
    for tensor in Each(layers).state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return layers


def others():
    def spectral(x):
        spectrum = torch.stft(x.flatten(1), 16, 4, window=torch.hann_window(16), return_complex=True)
        return spectrum.abs(), torch.fft.irfft(torch.fft.rfft(x) * 1j)

    def mutate(x):
        x[:, 1].mul_(2)
        return x.sum(1)

    layers = [nn.Conv3d(1, 2, 2), nn.MaxPool3d(2), nn.AvgPool3d(2)]
    layers = [nn.Sequential(nn.Unflatten(1, (1, 4)), layer) for layer in layers]
    layers += [nn.ConvTranspose2d(4, 2, 3, 2), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(2), nn.PixelShuffle(2)]
    layers += [nn.Upsample(scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
    return [*layers, nn.ReflectionPad2d(2), nn.CircularPad2d(1), nn.Unfold(2), spectral, mutate]


def calls():
    return [(torch.randn(batch, 4, 5, 6) + 3,) for batch in (2, 3, 2)]


DIMS = ({0: Dim("batch", min=2, max=3)},)


def test_every_normalization():
    images = [torch.randn(batch, 4, height, 6) + 3 for batch, height in ((2, 5), (1, 9), (3, 4))]
    check(Each(norms()), *images, dims=({0: Dim("batch", max=3), 2: Dim("height", min=4, max=9)},))


def decomposed(program, _):
    return program.run_decompositions()


def reloaded(program, path):
    torch.export.save(program, path)
    return torch.export.load(path)


@pytest.mark.parametrize("change", [decomposed, reloaded])
def test_layers_and_mutation(change, tmp_path):
    model, given = Each(norms() + others()).eval(), calls()
    program = change(exported(model, given[0], DIMS), tmp_path / "model.pt2")
    for backend in BACKENDS:
        method, eager = Loaded(compiled(program, backend=backend)), copy.deepcopy(model)
        for ours, theirs in zip(cloned(given), cloned(given), strict=True):
            with torch.no_grad():
                assert_same([*method(*ours), *ours], [*tree_leaves(eager(*theirs)), *theirs])


def test_a_program_with_gradients_is_refused():
    model = nn.Sequential(nn.Linear(2, 1, bias=False), nn.Flatten(0), Each([torch.sum]))
    with pytest.raises(ptec.PtecError, match="forward pass alone"):
        compiled(_export_forward_backward(exported(model, (torch.ones(1, 2),))))
