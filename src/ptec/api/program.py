"""A compiled or loaded program."""

import dataclasses
import io
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ptec import files
from ptec.errors import PtecError, PtecWarning
from ptec.notes import MethodNotes
from ptec.pte import external, reader, writer
from ptec.pte.model import Executable
from ptec.runtime.weights import weights_file, weights_to_verify
from ptec.target import Target
from ptec.target.build import Operators

if TYPE_CHECKING:
    from ptec.analysis.verify import Finding
    from ptec.runtime.session import Session

# Entered around the saving of a program at a path. It puts files such as a tokenizer beside it, and gives their paths.
Companion = Callable[[files.StrPath], AbstractContextManager[Sequence[Path]]]


class Program:
    """The contents of a `.pte` file. Printing it gives a short summary."""

    def __init__(self, executable: Executable, notes: dict[str, MethodNotes] | None = None) -> None:
        self._executable = executable
        self._notes = notes
        self._path: Path | None = None  # Where it was read from.
        self._companion: Companion | None = None
        self._cost = ""  # What quantizing cost, where that was measured.
        self._session: Session | None = None

    def __str__(self) -> str:
        from ptec import report

        return "\n".join(filter(None, [report.summary(self._executable, self._notes), self._cost]))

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
        self._save(path, weights)

    def _save(self, path: files.StrPath, weights: files.StrPath | None) -> Sequence[Path]:
        """Gives the paths that the companion writes."""
        if weights is not None and os.path.realpath(path) == os.path.realpath(weights):
            raise PtecError(f"The program and its weights cannot both be saved as {path}. Name a .ptd file.")
        with files.together(), self._companion(path) if self._companion else nullcontext(()) as companions:
            if weights is None:
                with files.atomic_write(path) as file:
                    self._write(file)
            else:
                program, data = external.split(self._executable)
                with files.atomic_write(path) as file:
                    writer.write(program, file)
                with files.atomic_write(weights) as file:
                    external.write(data, file)
        return companions

    def _open(self, cpu: str | None = None) -> "Session":
        """With its state as at the start. It runs a copy, since the file that was read may have been replaced."""
        from ptec.runtime.emulated import EmulatedSession
        from ptec.runtime.session import Copy, Session

        weights = weights_file(self._executable, self._path, None) if self._path else None
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # The runtime keeps the file open.
            copy = Copy(os.path.join(folder, "program.pte"), self._path.name if self._path else "the program")
            with files.atomic_write(copy.path) as file:
                self._write(file)
            return Session(copy, weights) if cpu is None else EmulatedSession(copy, weights, cpu=cpu)

    def run(self, *inputs: Any, method: str | None = None) -> list[Any]:
        """Calls a method on the runtime, and gives eager's outputs as a flat list. State lasts from call to call."""
        if any(map(dataclasses.is_dataclass, inputs)):
            from ptec.frontend.capture.records import as_dicts  # The frontend is slow to import.

            inputs = as_dicts(inputs)
        if self._session is None:
            self._session = self._open()
            self._session.warn_of_unshared_state()
        return self._session.call_as_eager(method, inputs)

    def verify(self, *, runtime: str = "1.4", operators: Operators | None = None) -> list["Finding"]:
        """The faults that can be found without running it, for that release and those kernels. Each prints."""
        from ptec.analysis.verify import verify

        target = Target(runtime, operators)
        if self._path is None:  # Some faults lie in where the writer puts the weights.
            return verify(reader.from_bytes(self.to_bytes()), target)
        warn = partial(warnings.warn, category=PtecWarning, stacklevel=3)
        return verify(self._executable, target, weights_to_verify(self._executable, self._path, None, warn))


def load(path: str | os.PathLike[str]) -> Program:
    """Reads any `.pte` file, ours or stock ExecuTorch's."""
    program = Program(reader.read(path))
    program._path = Path(path).absolute()
    return program
