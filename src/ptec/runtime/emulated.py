"""A file loaded on an emulated Arm core."""

from pathlib import Path
from typing import Any

from ptec import files
from ptec.runtime.runner import Runner
from ptec.runtime.session import Session


class EmulatedSession(Session):
    """With a phone's options, and from a buffer: the loader with which the most can go wrong."""

    def __init__(self, path: files.StrPath, weights: files.StrPath | None = None, *, cpu: str) -> None:
        self._runner = Runner(cpu)
        super().__init__(path, weights)

    def like(self, path: files.StrPath) -> Session:
        return EmulatedSession(path, cpu=self._runner.cpu)

    def _open(self, weights: Path | None, profile: bool) -> None:
        self._program = self._runner.load(self.path, weights)

    def _execute(self, name: str, inputs: list[Any]) -> list[Any]:
        return self._runner.call(self._program, name, inputs)
