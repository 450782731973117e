"""Interpolation, sampling, padding, patches and shuffles."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import ptec
from tests.many_layers import Each
from tests.support import check, compiled, exported, instructions

PLANE = ({2: Dim.DYNAMIC(min=6, max=40), 3: Dim.DYNAMIC(min=6, max=40)},)
SMOOTH = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


def planes():
    torch.manual_seed(0)
    return [torch.randn(2, 3, *size) for size in ((9, 12), (40, 33), (6, 6), (7, 20))]


def modes(count):
    found = [{"mode": mode} for mode in ("nearest", "nearest-exact", "area")]
    found += [{"mode": mode, "align_corners": align} for mode in SMOOTH[count] for align in (False, True)]
    return found + [{"mode": mode, "antialias": True} for mode in ("bilinear", "bicubic", "lanczos") if count == 2]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_every_mode_of_interpolation(count):
    targets = [{"size": size[:count]} for size in ((1, 1, 1), (4, 23, 5))]
    targets += [{"scale_factor": scale} for scale in (2, 0.6, 1.05, 2.05)]
    layers = [partial(F.interpolate, **mode, **target) for mode, target in product(modes(count), targets)]
    check(Each(layers), torch.randn(2, 2, *(11, 7, 6)[:count]))


@pytest.mark.parametrize("target", [{"size": (7, 11)}, {"scale_factor": (2, 0.7)}], ids=str)
def test_interpolating_a_dynamic_image(target):
    check(Each(partial(F.interpolate, **mode, **target) for mode in modes(2)), *planes(), dims=PLANE)


def test_interpolating_to_a_dynamic_size():
    def model(x, like):
        return [F.interpolate(x, size=like.shape[2:], **mode) for mode in modes(2)]

    check(model, *zip(planes(), planes()[::-1], strict=True), dims=PLANE * 2)


def test_interpolation_keeps_a_nan_local():
    x = torch.randn(1, 1, 12, 12)
    x[0, 0, 5, 6] = torch.nan
    check(Each(partial(F.interpolate, size=(17, 7), mode=mode) for mode in ("nearest", "bicubic", "area")), x)


def test_nearest_doubling_stays_in_the_delegate():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Upsample(scale_factor=2), nn.Conv2d(4, 2, 3, 1, 1, padding_mode="reflect")
    )
    method = check(model, planes()[0], backends=["xnnpack"])
    assert instructions(method.program) == ["delegate"]


def test_bytes_are_resized_by_nearest_neighbours_only():
    x = torch.randint(255, (1, 3, 6, 6), dtype=torch.uint8)
    check(lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, size=(4, 9))), x)
    with pytest.raises(ptec.PtecError, match=r"call \.float\(\)"):
        compiled(exported(partial(F.interpolate, size=4, mode="bicubic", antialias=True), (x,)))


@pytest.mark.parametrize("count", [2, 3])
def test_every_mode_of_sampling(count):
    options = product(["bilinear", "nearest", "bicubic"][: 5 - count], ["zeros", "border", "reflection"], [False, True])
    layers = [
        partial(F.grid_sample, mode=mode, padding_mode=edge, align_corners=align) for mode, edge, align in options
    ]
    torch.manual_seed(0)
    check(Each(layers), (torch.randn(2, 5, *(5, 1, 4)[-count:]), 2 * torch.randn(2, *(3, 4, 5)[:count], count)))


def test_warping_a_dynamic_image():
    def model(x, theta):
        grids = [F.affine_grid(theta, (2, 3, 4, 7), align) for align in (False, True)]
        return F.grid_sample(x, grids[0], align_corners=False), F.grid_sample(
            x, grids[1], "bilinear", "reflection", True
        )

    check(model, *[(x, torch.randn(2, 2, 3)) for x in planes()], dims=(*PLANE, None))


def test_a_point_that_is_not_a_number_spoils_no_other():
    grid = torch.rand(1, 1, 4, 2)
    grid[0, 0, 0] = torch.tensor([torch.nan, torch.inf])
    check(lambda x, grid: F.grid_sample(x, grid, align_corners=False)[..., 1:], (torch.randn(1, 5, 4, 4), grid))


def test_every_mode_of_padding():
    amounts = [(1, 2, 0, 3), (4, 0, 4, 4), (-1, 2, 3, -2), (1, 1, 1, 1, 2, 0)]
    layers = [partial(F.pad, pad=pad, mode=mode) for pad in amounts for mode in ("reflect", "replicate", "circular")]
    check(Each(layers), *planes(), dims=PLANE)


def test_padding_to_a_multiple():
    def model(x):
        return F.pad(x, (0, -x.shape[3] % 4, 7, 0), "replicate"), F.pad(x, (0, -x.shape[3] % 4, 0, 0), "reflect")

    check(model, *planes(), dims=PLANE)


@pytest.mark.parametrize("dims", [None, PLANE], ids=["static", "dynamic"])
def test_patches(dims):
    def round_trip(x, **options):
        patches = F.unfold(x, **options)
        return patches, F.fold(patches, x.shape[2:], **options)

    layers = [
        partial(round_trip, kernel_size=3, padding=1),
        partial(round_trip, kernel_size=(2, 3), stride=(3, 2), dilation=(2, 1), padding=(0, 2)),
        lambda x: (x.unfold(2, 2, 2), x.unfold(3, 3, 1)),
    ]
    check(Each(layers), *planes()[: 4 if dims else 1], dims=dims)


def test_shuffles():
    layers = [nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(2)]
    calls = [torch.randn(2, 8, 6, 4), torch.randn(2, 8, 10, 4)]
    check(Each(layers), *calls, dims=({2: 2 * Dim("half", min=2, max=8)},))
