"""The emulated Arm cores of the tests. `conftest.py` sets which one `Loaded` uses, if any."""

import sys
import tempfile
import weakref
from pathlib import Path

import pytest

from ptec.runtime import emulator
from ptec.runtime.runner import Runner

CORE = None
LOADER = "buffer"

needs_emulator = pytest.mark.skipif(not emulator.is_installed(), reason="needs qemu: run `ptec setup-arm`")

_runners = {}


def runner(core):
    """One for all tests, so that programs meet in the weight cache and the workspace, as they do in an app."""
    if core not in _runners or not _runners[core].is_alive:
        _runners[core] = Runner(core)
    return _runners[core]


class OnArm:
    """A file's contents, loaded on that core."""

    def __init__(self, contents, core, loader="buffer", allocators=None):
        self._runner = runner(core)
        with tempfile.NamedTemporaryFile(suffix=".pte") as file:
            Path(file.name).write_bytes(contents)
            self._program = self._runner.load(file.name, loader=loader, allocators=allocators)
        weakref.finalize(self, self._runner.drop, self._program)

    def run(self, method, inputs):
        try:
            return self._runner.call(self._program, method, inputs)
        except RuntimeError as error:
            print(error, file=sys.stderr)  # Where the wheel puts its log.
            raise
