"""Files compiled under one pair of torch and executorch, run under another: `python -m tests.across write|run DIR`."""

import sys
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import ptec
from tests.support import BACKENDS, Loaded, assert_same, exported


def cases():
    """Each with the shape of its input, in which None is a dynamic size."""
    image = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU(), nn.AdaptiveAvgPool2d(1))
    return {
        "image": (image, (1, 3, None, 8)),
        "lstm": (nn.LSTM(4, 8, bidirectional=True), (None, 2, 4)),
        "transformer": (nn.TransformerEncoderLayer(8, 2, 16), (None, 2, 8)),
        "data": (lambda x: (x[x > 0].cumsum(0), x.sort(0).values.cummin(0).values), (None, 4)),
    }


def write(folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    for name, (model, shape) in cases().items():
        inputs = [torch.randn([size or dynamic for size in shape]) for dynamic in (5, 2, 12)]
        program = exported(model, inputs[:1], ({shape.index(None): Dim("size", min=2, max=12)},))
        with torch.no_grad():
            calls = [(x, tree_leaves(model(x))) for x in inputs]
        for backend in BACKENDS:
            path = folder / f"{name}-{backend}-{version('executorch')}.pte"
            ptec.compile(program, backend=backend).save(path)
            torch.save(calls, path.with_suffix(".calls"))


def run(folder):
    paths = sorted(folder.glob("*.pte"))
    assert paths, f"{folder} has no files to run"
    for path in paths:
        method = Loaded(ptec.load(path))
        for x, expected in torch.load(path.with_suffix(".calls")):
            assert_same(method(x), expected)
    print(f"{len(paths)} files match eager on executorch {version('executorch')}")


if __name__ == "__main__":
    {"write": write, "run": run}[sys.argv[1]](Path(sys.argv[2]))
