"""Running the command line in this process or another, on sources written for one test."""

import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from ptec.cli.entry import execute

HEADER = "import torch\nfrom torch import nn\nfrom torch.export import Dim, export\ntorch.manual_seed(0)\n"

MLP = """
def build():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).eval()
    return model, (torch.randn(2, 4),), ({0: Dim("batch", max=9)},)
"""


class Ended(NamedTuple):
    code: int
    out: str
    err: str

    def assert_fails_with(self, *words):
        assert (self.code, len(self.err.splitlines())) == (2, 1), self
        assert self.err.startswith("error: ")
        for word in words:
            assert word in self.err, self.err


def script(body, name="model.py"):
    """Writes a source into the current folder."""
    Path(name).write_text(HEADER + textwrap.dedent(body), encoding="utf-8")
    return f"{name}:build"


@pytest.fixture
def ptec(tmp_path, monkeypatch, capfd):
    """Runs a command in an empty folder. Unless `ok` is false, the command must succeed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(*arguments, ok=True):
        capfd.readouterr()
        ended = Ended(execute(list(map(str, arguments))), *capfd.readouterr())
        assert not ok or ended.code == 0, ended
        return ended

    yield run
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def spawn(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen([sys.executable, "-m", "ptec", *map(str, arguments)], encoding="utf-8", **pipes)


def finish(process):
    out, err = process.communicate(timeout=120)
    return Ended(process.returncode, out, err)
