"""Random networks through `auto` and `static`, on both backends, at sizes that no sample has.

    python -m tests.fuzz.calibrated FIRST_SEED COUNT

Rounding leaves no exact oracle, so a file must stay within a distance of eager that a wrong rewrite would not.
"""

import random
import sys
import warnings

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from ptec.errors import PtecWarning
from tests.quantization.support import distance
from tests.support import BACKENDS, Loaded, compiled, exported

_FUNCTIONS = (nn.ReLU, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.LeakyReLU, nn.Tanh, nn.GELU, nn.Identity)
_DISTANCES = {"static": 0.12, "auto": 0.3}


class Joined(nn.Module):
    def __init__(self, join, *branches):
        super().__init__()
        self.join, self.branches = join, nn.ModuleList(branches)

    def forward(self, x):
        return self.join(*(branch(x) for branch in self.branches))


def _image_block(pick, width):
    """A module, and the width of its result."""
    wide, function = pick((16, 24, 32)), pick(_FUNCTIONS)

    def conv(outputs, size=3, **options):
        return nn.Conv2d(width, outputs, size, padding=size // 2, bias=pick((True, False)), **options)

    same = nn.Identity()
    return pick((
        lambda: (nn.Sequential(conv(wide, stride=pick((1, 2))), nn.BatchNorm2d(wide), function()), wide),
        lambda: (nn.Sequential(conv(width, groups=pick((2, width))), function()), width),
        lambda: (nn.Sequential(Joined(pick((torch.add, torch.sub)), same, conv(width)), function()), width),
        lambda: (Joined(lambda a, b: torch.cat([a, b.relu()], 1), same, conv(wide, 1)), width + wide),
        lambda: (Joined(lambda a, b: a * b.mean((2, 3), True).sigmoid(), same, conv(width, 1)), width),
        lambda: (Joined(lambda a, b: a + functional.hardsigmoid(b), same, conv(width, 1)), width),
        lambda: (pick((nn.MaxPool2d, nn.AvgPool2d))(3, 1, 1), width),
        lambda: (nn.ZeroPad2d((1, 0, 0, 2)), width),
        lambda: (nn.Sequential(nn.ConvTranspose2d(width, wide, 2, 2), function()), wide),
    ))()  # fmt: skip


def _row_block(pick, width):
    wide, function, same = pick((48, 64, 70, 96, 128)), pick(_FUNCTIONS), nn.Identity()
    layer = nn.Linear(width, width, bias=pick((True, False)))
    norm = pick((nn.LayerNorm, nn.RMSNorm))(width)
    nn.init.uniform_(norm.weight, 0.3, 3)
    return pick((
        lambda: (nn.Sequential(nn.Linear(width, wide), function()), wide),
        lambda: (Joined(torch.add, same, nn.Sequential(norm, layer, function())), width),
        lambda: (nn.Sequential(norm, Joined(torch.add, same, layer)), width),
        lambda: (nn.Sequential(norm, Joined(lambda a, b: a.sigmoid() * b, layer, nn.Linear(width, width))), width),
        lambda: (Joined(torch.add, same, nn.Sequential(layer, function(), layer)), width),
        lambda: (Joined(lambda a, b: a + (a @ b.mT / a.shape[-1]).softmax(-1) @ b, same, layer), width),
    ))()  # fmt: skip


def network(seed):
    """The model, the shape of one input, and which of its axes are dynamic."""
    torch.manual_seed(seed)
    pick, is_image = random.Random(seed).choice, seed % 2
    width = 16 if is_image else pick((64, 96))
    shape, blocks = (2, width, 8, 8) if is_image else (2, 24, width), []
    blocks.append(nn.Conv2d(width, width, 3, padding=1) if is_image else nn.Linear(width, width))
    for _ in range(pick((2, 3, 4))):
        block, width = (_image_block if is_image else _row_block)(pick, width)
        blocks.append(block)
    if is_image and pick((True, False)):
        blocks += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]
    dims = {0: Dim("batch", min=1, max=4)} | ({} if is_image else {1: Dim("rows", min=1, max=40)})
    return nn.Sequential(*blocks).eval().requires_grad_(False), shape, dims


def faults(seed):
    model, shape, dims = network(seed)
    # Attention over few rows gives larger numbers, which a static grid holds only if it has seen them.
    samples = [torch.randn(shape if len(dims) == 1 or not at % 2 else (4, 2 - at // 4, shape[2])) for at in range(8)]
    program = exported(model, samples[:1], (dims,))
    calls = [torch.randn([dims[axis].max if axis in dims else n for axis, n in enumerate(shape)])]
    calls += [torch.randn([1 if axis in dims else n for axis, n in enumerate(shape)]), calls[0]]
    for recipe, backend in ((recipe, backend) for recipe in _DISTANCES for backend in BACKENDS):
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always", PtecWarning)
            method = Loaded(compiled(program, quantize=recipe, calibration=samples, backend=backend))
        yield from (f"{recipe} on {backend}: {x.message}" for x in told if "no integer kernel" in str(x.message))
        worst = max(distance(method(x)[0], model(x)) for x in calls)
        if not worst < _DISTANCES[recipe]:
            yield f"{recipe} on {backend} is {worst:.2f} from eager"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    found = [f"seed {seed}: {fault}" for seed in range(first, first + count) for fault in faults(seed)]
    print(*found, f"{len(found)} faults in {count} networks", sep="\n")
    sys.exit(bool(found))
