"""A saved file is the model as it was compiled, and files that belong together change together."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

from ptec import PtecError
from ptec import compile as ptec_compile
from tests.cli.support import MLP, ptec, script  # noqa: F401
from tests.support import BACKENDS


def halve(weight):
    weight.data.mul_(0.5)


def swap_rows(weight):
    array = weight.detach().numpy()
    array[[0, 1]] = array[[1, 0]]


@pytest.mark.parametrize("change", [halve, swap_rows])
@pytest.mark.parametrize("options", [*({"backend": backend} for backend in BACKENDS), {"quantize": "int8"}])
def test_a_weight_changed_behind_pytorchs_back_is_noticed(tmp_path, change, options):
    model = nn.Sequential(nn.Linear(320, 320)).eval()
    program = ptec_compile(model, (torch.randn(1, 320),), **options)
    program.to_bytes()
    change(model[0].weight)
    with pytest.raises(PtecError, match="0.weight was changed after compiling"):
        program.save(tmp_path / "m.pte", weights=tmp_path / "m.ptd")
    assert not list(tmp_path.iterdir())


def test_a_weight_that_is_replaced_leaves_the_program_as_it_was():
    model = nn.Linear(200, 200).eval()
    program = ptec_compile(model, (torch.randn(200),))
    before = program.to_bytes()
    model.weight.data = torch.zeros(200, 200)
    model.bias.data.zero_()
    assert program.to_bytes() == before


def interrupt():
    signal.raise_signal(signal.SIGINT)


def fail():
    raise PermissionError(13, "Permission denied")


def no_link(*_):
    raise OSError(95, "Operation not supported")


@pytest.mark.parametrize("nth", range(4))
@pytest.mark.parametrize(("stop", "link"), [(interrupt, os.link), (fail, os.link), (fail, no_link)])
def test_files_are_replaced_all_or_none(ptec, monkeypatch, nth, stop, link):  # noqa: F811
    names = ["m.pte", "m.ptd", "m.html", "ops.txt"]
    for name in names[:3]:
        Path(name).write_text("old")
    replace, calls = os.replace, iter(range(100))

    def replace_or_stop(source, target):
        if next(calls) == nth:
            stop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_stop)
    monkeypatch.setattr(os, "link", link)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        flags = ["-o", "m.pte", "--weights", "m.ptd", "--report", "m.html", "--write-operators", "ops.txt"]
        ended = ptec("compile", script(MLP), *flags, ok=False)
    finally:
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    is_old = {path.name: path.read_bytes() == b"old" for path in Path().iterdir() if path.name != "model.py"}
    if stop is interrupt:
        assert (ended.code, is_old) == (130, dict.fromkeys(names, False))
    else:
        assert (ended.code, is_old) == (2, dict.fromkeys(names[:3], True))
