"""The faster forms of convolutions: each at its edges, and left alone just outside what it assumes."""

import random

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from ptec import ops
from ptec.api.compiler import compile
from ptec.target.profile import Profile
from tests.support import check, exported

EAGER = Profile(least_winograd_depth=0, least_winograd_tiles=0, winograd_on_inputs=True, most_zero_taps=2)


class Around(nn.Module):
    def __init__(self, layer, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.layer, self.before, self.after = layer, before, after

    def forward(self, x):
        return self.after(self.layer(self.before(x)))


def filters(model, x, dims=None, profile=EAGER):
    """The shape of each convolution's weight, once the pass has run."""
    found = []

    def listen(name, function):
        if name == "speed up convolutions":
            found.extend(node.inputs[1].shape for node in function.body.walk() if node.op is ops.CONV)

    compile(exported(model, [x], dims), _profile=profile, _listeners=[listen])
    return found


def padded(layer, *pads):
    return Around(layer, lambda x: functional.pad(x, pads))


def on_xnnpack(model, *calls, dims=None, tolerance=1e-5):
    check(model, *calls, dims=dims, backends=["xnnpack"], tolerance=tolerance, _profile=EAGER)


@pytest.mark.parametrize("seed", range(8))
def test_winograd(seed):
    rng = random.Random(seed)
    pads, width = [rng.randint(0, 2) for _ in range(4)], 3 + seed
    if seed % 3:
        layer = nn.Conv2d(5, 3, (rng.choice((1, 3, 4)), 3), (rng.randint(1, 2), 1), bias=seed != 4)
        model, calls = padded(layer, *pads), [torch.randn(n, 5, h, width) for n, h in ((2, 8), (3, 12), (1, 6))]
        dims = ({0: Dim("n", min=1, max=3), 2: Dim("h", min=6, max=12)},)
    else:
        model, calls, dims = padded(nn.Conv1d(5, 3, 3), *pads[:2]), [torch.randn(2, 5, width)], None
    assert len(filters(model, calls[0], dims)) == 12
    on_xnnpack(model, *calls, dims=dims)


def whole_numbers():
    layer = nn.Conv2d(2, 2, 3, padding=1, bias=False)
    layer.weight.data = torch.randint(-3, 4, layer.weight.shape).float()
    return layer


def shared():
    layer = nn.Conv2d(2, 2, 3, padding=1)
    return nn.Sequential(layer, layer)


def infinite_tap():
    layer = nn.Conv2d(2, 2, 3)
    layer.weight.data[0, 0, 0, 0] = torch.inf
    return layer


LEFT_ALONE = {
    "an infinite weight": infinite_tap,
    "a fixed filter": whole_numbers,
    "a shared weight": shared,
    "an infinity that the graph makes": lambda: Around(nn.Conv2d(2, 2, 3), before=torch.reciprocal),
    "a test for NaN": lambda: Around(nn.Conv2d(2, 2, 3), after=torch.isnan),
    "a comparison": lambda: Around(nn.Conv2d(2, 2, 3, bias=False), after=lambda x: x == 0),
    "a stride": lambda: nn.Conv2d(2, 2, 3, 4),
    "a dilation": lambda: nn.Conv2d(2, 2, 3, dilation=2),
    "groups": lambda: nn.Conv2d(2, 2, 3, groups=2),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_winograd_is_not_used_with(name):
    model, x = LEFT_ALONE[name](), torch.randint(1, 9, (1, 2, 8, 8)).float()
    x[..., 4, 4] = torch.nan if "NaN" in name else 0
    x[..., :3, :3] *= name != "a comparison"
    assert set(filters(model, x)) <= {(2, 2, 3, 3), (2, 1, 3, 3)}
    on_xnnpack(model, x, tolerance=0 if "fixed" in name else 1e-5)


class Watchful(Around):
    def forward(self, x, other):
        return self.layer(x), other.isfinite()


def test_a_model_that_tests_one_input_keeps_an_infinity_of_another_in_its_window():
    x = torch.randn(1, 2, 8, 8)
    x[0, 0, 4, 3] = torch.inf
    on_xnnpack(Watchful(nn.Conv2d(2, 2, 3)), (x, torch.ones(3)))


def unbiased():
    return nn.Conv2d(2, 2, 3, padding=1, bias=False)


def after_a_layer(layer, before):
    return nn.Sequential(Around(nn.Conv2d(2, 2, 1), before), layer)


def masked(value):
    return lambda x: x.masked_fill(x > 7, value)


SPOILED_BY_NEIGHBOURS = {
    "a large fill": lambda: Around(nn.Conv2d(2, 2, 3), masked(-1e9), torch.tanh),
    "a large fill before a layer": lambda: after_a_layer(Around(nn.Conv2d(2, 2, 3), after=torch.tanh), masked(-1e9)),
    "an infinity before a layer": lambda: after_a_layer(nn.Conv2d(2, 2, 3), masked(-torch.inf)),
    "a NaN before a layer and a stride": lambda: after_a_layer(nn.Conv2d(2, 2, 7, 2, 3), masked(torch.nan)),
    "a NaN before a layer and pieces": lambda: after_a_layer(nn.Conv2d(2, 2, 7, 1, 3, groups=2), masked(torch.nan)),
    "blank pixels that are normalized": lambda: Around(unbiased(), after=functional.normalize),
    "blank pixels in a layer norm": lambda: Around(
        unbiased(), after=lambda x: functional.layer_norm(x.movedim(1, -1), (2,), eps=1e-12)
    ),
    "blank pixels that decide later": lambda: nn.Sequential(
        unbiased(), Around(nn.Conv2d(2, 2, 1, bias=False), torch.relu, lambda x: x != 0)
    ),
}


@pytest.mark.parametrize("name", SPOILED_BY_NEIGHBOURS)
def test_no_pixel_is_spoiled_by_one_outside_its_window(name):
    torch.manual_seed(0)
    x = torch.randn(1, 2, 16, 24)
    x[..., 13:], x[:, 0, 5, 5], x[:, 0, 10, 10] = 0, 8, 8
    on_xnnpack(SPOILED_BY_NEIGHBOURS[name](), x, tolerance=1e-4)


def test_a_fill_in_an_input_spoils_no_pixel_beside_it():
    x = torch.randn(1, 64, 24, 24)
    x[..., 10:] = -1e9
    check(Around(nn.Conv2d(64, 64, 3, padding=1), after=lambda y: y[..., :9]), x, backends=["xnnpack"])


WIDENING = {
    "a square": lambda x: x * x,
    "a product": lambda x: x * x.flip(1),
    "an exponential": lambda x: x.clamp(max=16).exp(),
    "a quotient": lambda x: 1 / ((x - 3000).abs() + 1e-7),
}


@pytest.mark.parametrize("name", WIDENING)
def test_no_pixel_is_spoiled_by_one_that_the_model_makes_far_larger(name):
    torch.manual_seed(0)
    x = torch.randn(1, 2, 16, 24)
    x[..., 2::8] = 3000
    on_xnnpack(Around(nn.Conv2d(2, 2, 3), WIDENING[name], torch.tanh), x, tolerance=1e-4)


@pytest.mark.parametrize(
    "before", [nn.SiLU(), nn.GELU("tanh"), nn.Hardswish(), nn.GroupNorm(1, 2), lambda x: (x * x + 1).log()]
)
def test_winograd_follows_what_keeps_pixels_alike(before):
    assert len(filters(Around(nn.Conv2d(2, 2, 3), before), torch.randn(1, 2, 16, 24))) > 1


def test_winograd_needs_no_bias_where_nothing_magnifies_a_blank_pixel():
    model = nn.Sequential(unbiased(), nn.ReLU(), Around(nn.Conv2d(2, 2, 1), after=functional.normalize))
    assert len(filters(model, torch.randn(1, 2, 8, 8))) == 13


def test_a_sum_that_decides_keeps_its_order():
    box = torch.ones(2, 1, 7, 7) / 49
    on_xnnpack(lambda x: (functional.conv2d(x, box, groups=2) * 255).to(torch.uint8), torch.ones(1, 2, 9, 9))


def test_winograd_is_used_only_where_it_pays():
    def is_used(channels, size, dims=None, profile=Profile(winograd_on_inputs=True)):  # noqa: B008
        return (
            len(filters(nn.Conv2d(channels, channels, 3, 1, 1), torch.randn(1, channels, size, size), dims, profile))
            > 1
        )

    assert is_used(64, 28)
    assert not is_used(32, 28)
    assert is_used(64, 14)
    assert not is_used(64, 7)
    assert not is_used(64, 28, ({3: Dim("width", min=2, max=28)},))
    assert not is_used(64, 14, profile=Profile(winograd_on_inputs=True, least_winograd_tiles=128))


@pytest.mark.parametrize(
    ("window", "pads", "options"),
    [
        ((31,), (15, 15), {}),
        ((31,), (30, 0), {}),
        ((26,), (0, 0), {"stride": 2}),
        ((128,), (70, 70), {"bias": False}),
        ((7, 7), (3, 3, 3, 3), {}),
        ((6, 9), (4, 0, 1, 0), {"stride": 2, "dilation": (2, 1)}),
    ],
)
def test_a_large_depthwise_filter_goes_in_pieces(window, pads, options):
    layer = (nn.Conv1d if len(window) == 1 else nn.Conv2d)(5, 5, window, groups=5, **options)
    least = max(1, window[-1] - sum(pads[:2]))
    calls = [torch.randn(1, 5, *[13] * (len(window) - 1), length) for length in (40, least, 41, least + 1)]
    model, dims = padded(layer, *pads), ({len(window) + 1: Dim("length", min=least, max=41)},)
    taps = [torch.Size(shape[2:]).numel() for shape in filters(model, calls[0], dims)]
    assert len(taps) > 1
    assert max(taps) <= 25
    on_xnnpack(model, *calls, dims=dims)


def test_an_infinity_keeps_a_depthwise_filter_whole():
    model, x = Around(nn.Conv1d(2, 2, 31, groups=2), before=torch.reciprocal), torch.ones(1, 2, 90)
    x[..., 45] = 0
    assert filters(model, x) == [(2, 1, 31)]
    on_xnnpack(model, x)


@pytest.mark.parametrize(
    ("taps", "stride", "pads", "width", "is_used"),
    [(7, 2, (3, 3), 16, True), (4, 4, (0, 0), 16, True), (5, 3, (1, 4), 12, True), (3, 2, (0, 1), 8, True),
     (7, 2, (3, 3), 15, False), (2, 3, (0, 0), 12, False)],
)  # fmt: skip
def test_few_channels_are_read_as_wide_pixels(taps, stride, pads, width, is_used):
    model, x = padded(nn.Conv2d(3, 4, taps, stride), *pads, 1, 2), torch.randn(2, 3, 9, width)
    assert [shape[1] for shape in filters(model, x)] == [3 * stride if is_used else 3]
    on_xnnpack(model, x)
