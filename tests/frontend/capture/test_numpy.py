"""NumPy in a model, on dynamic sizes and on tensors."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import ptec
from tests.support import check, exported

ROWS = {0: Dim("rows", max=20)}


def _positions(x):
    angles = np.arange(x.shape[0])[:, None] / np.power(100, np.arange(4) / 4)
    table = np.zeros((x.shape[0], 4), dtype=np.float32)
    table[:, 0::2] = np.sin(angles[:, 0::2])
    table[:, 1::2] = np.cos(angles[:, 1::2])
    return x + torch.from_numpy(table)


def _there_and_back(x):
    levels = np.clip(np.abs(x.detach().cpu().numpy()), 0.1, 2.0)
    levels = np.concatenate([levels - levels.mean(axis=0, keepdims=True), np.where(levels > 1, levels, 0)], axis=1)
    norms = np.linalg.norm(np.asarray(x), axis=1).astype(x.numpy().dtype)
    return torch.from_numpy(levels.T.copy()), torch.tensor(norms), torch.as_tensor(np.argmax(levels, 1))


def _sharing_memory(x):
    y = x * 1
    array = y.numpy()
    array *= 2
    array[0] = np.array(y)[-1] + 1
    return y if isinstance(array, np.ndarray) else x


def _whole_numbers(x):
    return x[: int(np.ceil(x.shape[0] / 2))] * int(np.sqrt(x.shape[0]))


def _types(x):
    array, rows = x.numpy(), x.shape[0]
    results = array / rows, array / np.sqrt(rows), array * np.float32(2), np.arange(rows) * 0.5, np.array([rows, 2])
    return *map(torch.from_numpy, results), torch.tensor(np.sqrt(rows)), x * np.full(4, rows)


def _made(x):
    rows = x.shape[0]
    picked = x[np.arange(rows), np.arange(rows) % 4]
    arrays = (
        np.linspace(-1, 1, rows),
        np.linspace(0, rows, 5, endpoint=False),
        np.arange(rows, 2, -2),
        np.arange(0, rows, 0.75, dtype="float32"),
        np.triu(np.ones((rows, rows), dtype=bool), 1),
        np.eye(rows) + np.tri(rows, k=-1),
    )
    return *map(torch.from_numpy, arrays), picked


MODELS = {
    "scales": lambda x: x / np.sqrt(x.shape[0]) * np.log(x.shape[0] + 1) + np.log2(x.size(0)) + np.exp(-x.size(0)),
    "products": lambda x: (x.reshape(np.prod(x.shape)) * np.int64(2), x.new_ones(np.max([x.shape[0], 3]))),
    "astype": lambda x: (
        x[: np.ceil(x.shape[0] / 3).astype(int)] * 2,
        x.new_ones(np.round(x.shape[0] / 2).astype(int)),
    ),
    "root": lambda x: x[: np.sqrt(x.shape[0]).astype(int)] + torch.ones(np.sqrt(x.shape[0]).astype(int), 4),
    "sizes as values": lambda x: (
        torch.linspace(0.5, x.shape[0] - 0.5, x.shape[0]),
        torch.as_tensor([(x.shape[0], 2)]),
        x.new_tensor([x.shape[0] / 2]),
    ),
    "limits": lambda x: x * np.clip(x.shape[0], 2, 7) * np.minimum(x.shape[0], 3.5) * np.power(x.shape[0], -0.5),
    "int": _whole_numbers,
    "positions": _positions,
    "there and back": _there_and_back,
    "sharing memory": _sharing_memory,
    "types": _types,
    "made": _made,
}


@pytest.mark.parametrize("name", MODELS)
def test_matches_eager(name):
    torch.manual_seed(0)
    check(MODELS[name], *(torch.randn(rows, 4) for rows in (5, 20, 9, 1)), dims=[ROWS], backends=["xnnpack"])


def test_a_function_without_a_counterpart_is_refused_by_its_line():
    with pytest.raises(ptec.PtecError, match=r"test_numpy.py:\d+.*np\.interp"):
        exported(lambda x: torch.from_numpy(np.interp(x.numpy(), [0, 1], [1, 3])), [torch.rand(4)])


def test_numpy_is_left_as_it_was():
    before = np.arange, np.array, torch.from_numpy
    exported(_positions, [torch.randn(5, 4)], [ROWS])
    assert (np.arange, np.array, torch.from_numpy) == before
    assert not hasattr(torch.SymInt, "__array_ufunc__")
