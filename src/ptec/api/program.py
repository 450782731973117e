"""A compiled or loaded program."""

import io
import os
from typing import BinaryIO

from ptec import files
from ptec.errors import PtecError
from ptec.notes import MethodNotes
from ptec.pte import external, reader, writer
from ptec.pte.model import Executable


class Program:
    """The contents of a `.pte` file. Printing it gives a short summary."""

    def __init__(self, executable: Executable, notes: dict[str, MethodNotes] | None = None) -> None:
        self._executable = executable
        self._notes = notes

    def __str__(self) -> str:
        from ptec import report

        return report.summary(self._executable, self._notes)

    @property
    def operators(self) -> list[str]:
        """The kernels that a selective build of the runtime needs for this program."""
        return self._executable.operators

    def _write(self, file: BinaryIO) -> None:
        if stored := self._executable.stored:
            file.write(stored.read())
        else:
            writer.write(self._executable, file)

    def to_bytes(self) -> bytes:
        self._write(file := io.BytesIO())
        return file.getvalue()

    def save(self, path: str | os.PathLike[str], *, weights: str | os.PathLike[str] | None = None) -> None:
        """Writes the file whole or not at all. With `weights`, the constants go to that `.ptd` file instead."""
        if weights is None:
            with files.atomic_write(path) as file:
                self._write(file)
            return
        if os.path.realpath(path) == os.path.realpath(weights):
            raise PtecError(f"The program and its weights cannot both be saved as {path}. Name a .ptd file.")
        program, data = external.split(self._executable)
        with files.together():
            with files.atomic_write(path) as file:
                writer.write(program, file)
            with files.atomic_write(weights) as file:
                external.write(data, file)


def load(path: str | os.PathLike[str]) -> Program:
    """Reads any `.pte` file, ours or stock ExecuTorch's."""
    return Program(reader.read(path))
