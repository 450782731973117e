"""`ptec check --cpu`, and its set-up."""

import os
import sys

import pytest

from tests import arm
from tests.cli.support import MLP, ptec, script  # noqa: F401
from tests.weight_cache import sharing_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="qemu's user mode is for Linux")

STATE = """
class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 3, 1)
        self.register_buffer("total", torch.ones(3))

    def forward(self, x, count):
        self.total.add_(self.layer(x).mean((0, 2, 3)))
        x.mul_(count)
        return self.total * 2, x > 0, x.shape[0]

def build():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    forward = export(Sum().requires_grad_(False), (x, 3), dynamic_shapes=({0: Dim("batch", max=4)}, None))
    return {"forward": forward, "name": "sum", "rate": 0.5, "on": True}
"""

EQUAL_CODES = """
class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False)
        self.second.weight.data = 2 * self.first.weight.data

    def forward(self, x):
        return self.first(x), self.second(x)

def build():
    return Both(), (torch.randn(2, 32),)
"""


@arm.needs_emulator
@pytest.mark.parametrize("flags", [[], ["--weights", "m.ptd"], ["--unplanned", "inputs", "--unplanned", "outputs"]])
def test_a_right_file_matches(ptec, flags):  # noqa: F811
    source = script(STATE)
    ptec("compile", source, "-o", "m.pte", *flags)
    assert f"matches {source} on cortex-a53" in ptec("check", "m.pte", source, "--cpu", "cortex-a53").out


@arm.needs_emulator
@pytest.mark.parametrize("flags", [[], ["--weights", "m.ptd"]])
def test_a_file_that_is_wrong_only_on_a_phone(ptec, flags):  # noqa: F811
    source = script(EQUAL_CODES)
    with sharing_bytes():
        ptec("compile", source, "-o", "m.pte", "--quantize", "int8", *flags)
    ptec("check", "m.pte", source, "--quantize", "int8")
    ended = ptec("check", "m.pte", source, "--quantize", "int8", "--cpu", "cortex-a76", ok=False)
    assert ended.code == 1
    assert "may run on the other's weights" in ended.out


@arm.needs_emulator
def test_an_unknown_core(ptec):  # noqa: F811
    ptec("compile", source := script(MLP), "-o", "m.pte")
    ptec("check", "m.pte", source, "--cpu", "pentium", ok=False).assert_fails_with("pentium", "Try cortex-a53")


def test_what_is_missing_comes_with_its_command(ptec, tmp_path, monkeypatch):  # noqa: F811
    ptec("compile", source := script(MLP), "-o", "m.pte")
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path))
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    ptec("setup-arm", ok=False).assert_fails_with("apt-get install qemu-user", "micromamba")
    ptec("check", "m.pte", source, "--cpu", "cortex-a53", ok=False).assert_fails_with("`ptec setup-arm`")


def test_a_failed_installation_is_not_taken_for_done(ptec, tmp_path, monkeypatch):  # noqa: F811
    client = tmp_path / "micromamba"
    client.write_text("#!/bin/sh\necho no network >&2\nexit 1\n")
    client.chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path))
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    for _ in range(2):
        ptec("setup-arm", ok=False).assert_fails_with("conda-forge", "no network")
