"""Convolution and pooling, over seeded geometries."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.many_layers import Each
from tests.support import check, instructions


def images(count, dynamic, channels=4):
    """Calls and dims for an input with `count` spatial axes."""
    torch.manual_seed(0)
    if not dynamic:
        return [torch.randn(2, channels, *(9, 8, 10)[:count])], None
    sizes = [(2, 9, 10, 11), (1, 12, 8, 9), (3, 8, 11, 12), (2, 11, 9, 8)]
    dims = {0: Dim("batch", max=3)} | {2 + axis: Dim.DYNAMIC(min=8, max=12) for axis in range(count)}
    return [torch.randn(batch, channels, *rest[:count]) for batch, *rest in sizes], (dims,)


def convolution(pick, count, transposed):
    def each(*choices):
        return tuple(pick.choice(choices) for _ in range(count))

    groups = pick.choice([1, 2, 4])
    options = {"stride": each(1, 2, 3), "dilation": each(1, 1, 2), "groups": groups, "bias": pick.random() < 0.5}
    arguments = 4, groups * pick.choice([1, 2, 3]), each(1, 2, 3)
    if transposed:
        extra = tuple(pick.randrange(max(pair)) for pair in zip(options["stride"], options["dilation"], strict=True))
        return getattr(nn, f"ConvTranspose{count}d")(*arguments, padding=each(0, 1, 2), output_padding=extra, **options)
    options |= {"padding": "same", "stride": 1} if pick.random() < 0.2 else {"padding": each(0, 1, 2, 5)}
    mode = pick.choice(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"])
    return getattr(nn, f"Conv{count}d")(*arguments, padding_mode=mode, **options)


def pool(pick, count):
    size = tuple(pick.choice([1, 2, 3]) for _ in range(count))
    options = {
        "kernel_size": size,
        "stride": tuple(pick.choice([1, 2, 3, 4]) for _ in size),
        "padding": tuple(pick.randint(0, n // 2) for n in size),
        "ceil_mode": pick.random() < 0.5,
    }
    if pick.random() < 0.5:
        options |= {"dilation": tuple(pick.choice([1, 1, 2]) for _ in size), "return_indices": pick.random() < 0.5}
        return partial(getattr(F, f"max_pool{count}d"), **options)
    options |= {"divisor_override": 5} if count > 1 and pick.random() < 0.2 else {}
    return partial(getattr(F, f"avg_pool{count}d"), count_include_pad=pick.random() < 0.5, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_convolutions(count, dynamic):
    calls, dims = images(count, dynamic)
    pick = random.Random(count + 10 * dynamic)
    check(Each(convolution(pick, count, at % 2) for at in range(4 if dynamic else 16)), *calls, dims=dims)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_pools(count):
    pick = random.Random(count)
    check(Each(pool(pick, count) for _ in range(24)), *images(count, dynamic=False)[0])


@pytest.mark.parametrize("count", [2, 3])
def test_pools_round_a_dynamic_size_up(count):
    calls, dims = images(count, dynamic=True)
    largest, mean = getattr(F, f"max_pool{count}d"), getattr(F, f"avg_pool{count}d")
    layers = [
        partial(largest, kernel_size=3, stride=2, padding=1, ceil_mode=True, return_indices=True),
        partial(mean, kernel_size=3, stride=2, ceil_mode=True),
    ]
    check(Each(layers), *calls, dims=dims)


@pytest.mark.parametrize(("count", "dynamic"), [(1, False), (2, False), (3, False), (2, True)])
def test_adaptive_pools(count, dynamic):
    calls, dims = images(count, dynamic)
    sizes = [size[:count] for size in ((1, 1, 1), (3, 4, 5), (5, 1, 3), (13, 7, 10))]
    layers = [getattr(nn, f"AdaptiveAvgPool{count}d")(size) for size in sizes]
    layers += [getattr(nn, f"AdaptiveMaxPool{count}d")(size, return_indices=True) for size in sizes]
    check(Each(layers), *calls, dims=dims)


def test_indices_name_the_first_of_equal_elements():
    layers = [nn.MaxPool3d(3, 2, 1, return_indices=True), nn.AdaptiveMaxPool3d(2, return_indices=True)]
    check(Each(layers), torch.randn(2, 5, 6, 5).round(), torch.full((2, 5, 6, 5), -torch.inf))


def test_unpooling_and_power_pooling():
    def model(x):
        flat, cube = F.max_pool2d(x, 2, return_indices=True), F.max_pool3d(x, 2, return_indices=True)
        return F.max_unpool2d(*flat, 2), F.max_unpool3d(*cube, 2), F.lp_pool2d(x, 2, 3), F.lp_pool3d(x.abs(), 3, 2)

    check(model, torch.randn(2, 4, 6, 8))


def test_integers_are_pooled_exactly():
    check(nn.MaxPool2d(3, 2, 1, return_indices=True), torch.randint(-50, 0, (1, 2, 7, 6)) - 2**40)


def test_weights_that_are_inputs():
    def model(x, weight, bias):
        return F.conv2d(x, weight, bias, (2, 1), (1, 2), (1, 2), 2), F.conv_transpose1d(x[:, :, 0], weight[:4, :, 0])

    calls = [
        (torch.randn(2, 4, 7, width), torch.randn(6, 2, 3, size), torch.randn(6)) for width, size in ((9, 2), (12, 4))
    ]
    check(model, *calls, dims=({3: Dim.DYNAMIC(min=9, max=12)}, {3: Dim.DYNAMIC(min=2, max=4)}, None))


def test_the_data_may_leave_no_images():
    layers = Each([nn.MaxPool2d(2), nn.AvgPool2d(3, 1, 1), nn.Conv2d(2, 2, 3), nn.Upsample(scale_factor=2)])
    layers.requires_grad_(False)
    calls = [torch.randn(5, 2, 6, 4), -torch.rand(5, 2, 8, 4), torch.rand(5, 2, 7, 4)]
    check(lambda x: layers(x[x[:, 0, 0, 0] > 0]), *calls, dims=({2: Dim.DYNAMIC(min=6, max=8)},))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)),
        nn.Conv2d(2, 2, 3, groups=2),
        nn.ConvTranspose2d(2, 3, 2, 2),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(2, 3, 2)),
        nn.Sequential(nn.Unflatten(1, (1, 2)), nn.Conv3d(1, 2, 2)),
        nn.MaxPool2d(2),
        nn.AvgPool2d(3, 1, 1),
        nn.Upsample((5, 5), mode="bilinear"),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_an_empty_batch_has_the_sizes_of_its_own_call(layer):
    calls = [torch.randn(batch, 2, height, 4) for batch, height in ((2, 6), (0, 8), (3, 7), (0, 6))]
    check(layer, *calls, dims=({0: Dim("batch", min=0, max=3), 2: Dim("height", min=6, max=8)},))


def test_a_volume_is_convolved_in_one_delegate():
    model = nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(4, 2, 3, padding=1))
    method = check(model, torch.randn(2, 2, 6, 6, 6), backends=["xnnpack"])
    assert instructions(method.program) == ["delegate"]


def test_channels_last_weights_and_intermediates():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.flat = nn.Conv2d(4, 4, 3, groups=2).to(memory_format=torch.channels_last)
            self.cube = nn.Conv3d(1, 2, 2).to(memory_format=torch.channels_last_3d)

        def forward(self, x):
            y = self.flat(x).contiguous(memory_format=torch.channels_last)
            y.permute(0, 2, 3, 1).view(2, -1)[:, ::3] *= 2
            return self.cube(y[:, None]), F.interpolate(y, scale_factor=1.5)

    check(Model(), torch.randn(2, 4, 6, 5).to(memory_format=torch.channels_last))
