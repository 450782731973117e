"""Running a list of passes over a function, and telling listeners of each."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ptec import files, ir
from ptec.errors import PtecError
from ptec.ir import Function
from ptec.target import Target

# Told the name of each pass as it ends, and first "import".
Listener = Callable[[str, Function], None]


class Pass(NamedTuple):
    name: str
    run: Callable[[Function, Target], None]


class PassError(RuntimeError):
    """A fault of the compiler, never of the user."""


def verifying(name: str, function: Function) -> None:
    ir.verify(function, name)


def _dumping(folder: Path) -> Listener:
    numbers = itertools.count()

    def dump(name: str, function: Function) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stem = re.sub(r"[^\w.]+", "-", f"{function.name}.{next(numbers):02}.{name}")
        with files.atomic_write(folder / f"{stem}.txt") as file:
            file.write(f"{ir.show(function)}\n".encode())

    return dump


def _run_one(step: Pass, function: Function, target: Target) -> None:
    try:
        step.run(function, target)
    except (PtecError, Warning, MemoryError):
        raise
    except Exception as error:
        raise PassError(f'The pass "{step.name}" failed on {function.name}: {type(error).__name__}: {error}') from error


def run(passes: Iterable[Pass], function: Function, target: Target, listeners: Sequence[Listener] = ()) -> None:
    if folder := os.environ.get("PTEC_DUMP_IR"):
        listeners = [_dumping(Path(folder)), *listeners]
    for listener in listeners:
        listener("import", function)
    resume(passes, function, target, listeners)


def resume(passes: Iterable[Pass], function: Function, target: Target, listeners: Sequence[Listener] = ()) -> None:
    """On a function that has had earlier passes."""
    for step in passes:
        _run_one(step, function, target)
        for listener in listeners:
            listener(step.name, function)
