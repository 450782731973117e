"""What `calibration` and `--calibrate` take, and what they refuse."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from ptec.errors import PtecWarning
from tests.quantization.support import distance, frozen
from tests.support import Loaded


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(50, 64), nn.Linear(64, 64)

    def forward(self, x, index, power=2):
        return self.layer(x + self.table(index)) ** power


@pytest.fixture(scope="module")
def pair():
    model = frozen(Pair)
    samples = [(torch.randn(2, 64), torch.randint(50, (2,))) for _ in range(5)]
    rows = {0: Dim("rows", max=4)}
    return ptec.export(model, (*samples[0], 2), dynamic_shapes=(rows, rows, None)), samples


def auto(program, calibration, **options):
    return ptec.compile(program, **{"quantize": "auto", "calibration": calibration, **options})


def test_every_form_of_the_same_samples_gives_the_same_bytes(pair, tmp_path):
    program, samples = pair
    for number, (x, index) in enumerate(samples):
        np.savez(tmp_path / f"{number}.npz", index=index.int().numpy(), x=x.numpy().astype(">f8"))
    (tmp_path / ".DS_Store").write_text("not a sample")

    def refilled():
        x, index = (part.clone() for part in samples[0])
        return ((x.copy_(a), index.copy_(b)) for a, b in samples)

    forms = [
        tmp_path,
        str(tmp_path),
        [{"index": index, "x": x} for x, index in samples],
        [[x.numpy(), index.numpy(), 2] for x, index in samples],
        [{"forward": sample} for sample in samples],
        refilled(),
    ]
    assert {auto(program, form).to_bytes() for form in forms} == {auto(program, samples).to_bytes()}


@pytest.mark.parametrize(("shape", "held_out"), [((20,), 2), ((15, 3), 3)])
def test_one_file_may_hold_a_large_batch_or_a_stack(pair, tmp_path, shape, held_out):
    np.savez(tmp_path / "all.npz", np.random.default_rng(0).normal(size=(*shape, 64)), np.zeros(shape, int))
    assert f"on {held_out} held-out samples" in str(auto(pair[0], tmp_path / "all.npz"))


def test_held_out_samples_take_no_part_and_an_endless_source_ends(pair):
    program, samples = pair
    first = auto(program, samples).to_bytes()
    changed = ([(x * (2 if at == which else 1), i) for at, (x, i) in enumerate(samples)] for which in range(5))
    assert sum(auto(program, some).to_bytes() == first for some in changed) == 1
    with pytest.warns(PtecWarning, match="Only the first 160"):
        assert "on 32 held-out samples" in str(auto(program, itertools.cycle(samples), quantize="int8"))


@pytest.mark.parametrize("rows_in_each", [2, 500, 2000])
def test_sorted_data_is_read_from_all_over(rows_in_each):
    model = frozen(nn.Linear, 64, 64)
    rows = torch.randn(2000, 64) * torch.linspace(0.1, 3, 2000)[:, None] ** 2
    program = ptec.compile(model, (rows[:2],), quantize="static", calibration=rows.split(rows_in_each))
    assert distance(Loaded(program)(rows[-2:])[0], model(rows[-2:])) < 0.05


def test_samples_that_are_all_the_same_are_warned_of(pair):
    with pytest.warns(PtecWarning, match="All samples are the same"):
        auto(pair[0], pair[1][:1] * 5)


def test_sparse_samples_and_autocast_change_nothing(pair):
    program, samples = pair
    with torch.autocast("cpu"):
        sparse = auto(program, [(x.to_sparse(), index) for x, index in samples])
    assert sparse.to_bytes() == auto(program, samples).to_bytes()


X, INDEX = torch.ones(2, 64), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("calibration", "options", "message"),
    [
        (None, {}, "needs samples of real inputs"),
        (None, {"quantize": "static"}, "--calibrate"),
        ([], {}, "no sample"),
        ([(X[:1], INDEX[:1])], {}, "only one sample"),
        (5, {}, "a path or an iterable"),
        ([X, X], {}, r"has 1 tensor, but forward takes x: float32\[rows, 64\]"),
        ([(X[:, :9], INDEX)] * 2, {}, "with rows from 0 to 4"),
        ([(X, INDEX.float())] * 2, {}, "index is float32"),
        ([(X * torch.nan, INDEX)] * 2, {}, "holds a NaN"),
        ([(X.double() * 1e300, INDEX)] * 2, {}, "too large for float32"),
        ([(X, INDEX + 60)] * 2, {}, "fails on a sample in table"),
        ([{"y": X, "z": INDEX}] * 2, {}, "keys are not the inputs"),
        (["some text"] * 2, {}, "takes tensors"),
        ("no/such/folder", {}, "Cannot read no/such/folder"),
        (__file__, {}, "numpy.savez"),
        ([(X, INDEX)] * 2, {"quantize": None}, "Add --quantize"),
        ([(X, INDEX)] * 2, {"quantize": "static", "file_budget": 10}, "needs --quantize auto"),
        ([(X, INDEX)] * 2, {"file_budget": "87MB"}, "whole number of bytes"),
    ],
)
def test_refusals(pair, calibration, options, message):
    with pytest.raises(ptec.PtecError, match=message):
        auto(pair[0], calibration, **options)


def test_a_damaged_file_is_named(pair, tmp_path):
    (tmp_path / "cut.npz").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(ptec.PtecError, match=r"cut\.npz as arrays"):
        auto(pair[0], tmp_path)


def test_a_damaged_compressed_file_is_named(pair, tmp_path):
    np.savez_compressed(path := tmp_path / "packed.npz", np.arange(9999.0))
    whole = path.read_bytes()
    path.write_bytes(whole[:59] + b"\xff" * 40 + whole[99:])
    with pytest.raises(ptec.PtecError, match=r"packed\.npz as arrays"):
        auto(pair[0], path)
