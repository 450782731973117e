"""Catching what the runtime prints, and reducing it to the one line that says what went wrong."""

import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from typing import TextIO

from ptec.errors import PtecError

# Names the file for the log. A parent process sets it, to read the last words of a runtime that aborts.
LOG_VARIABLE = "_PTEC_RUNTIME_LOG"

_GUARD = re.compile(r"\[ptec\] (.*)")
_ENTRY = re.compile(r"^(?:[EF] [\d:.]+ executorch:|\[)([\w.]+):\d+\] (.*)", re.MULTILINE)
_CONDITION = re.compile(r"^Check failed \(.*?\): (?=\S)")  # In C++, when words follow.
_CHATTER = re.compile(r"cpuinfo|threadpool", re.IGNORECASE)
_LOCK = threading.RLock()  # Threads share stderr and the log, and a loaded method takes one call at a time.


class RunError(PtecError):
    """The runtime failed to load or to run a file."""


class GuardError(RunError):
    """One of the file's own checks refused a call."""


def cause(log: str) -> str:
    """The first complaint is the cause. The later ones are its callers passing it on."""
    if guard := _GUARD.search(log):
        return guard[1].strip().removesuffix(" for gelu")  # The kernel through which a guard fails adds this.
    messages = [message for file, message in _ENTRY.findall(log) if not _CHATTER.search(file)]
    kernel = re.search(r"KernelCall failed at instruction \d+:(\d+) in operator (\S+): ", log)
    place = f" ({kernel[2].rstrip('.')}, instruction {kernel[1]})" if kernel else ""
    return _CONDITION.sub("", messages[0]).strip().rstrip(".:") + place if messages else ""


@cache
def _log() -> TextIO:
    if path := os.environ.get(LOG_VARIABLE):
        return open(path, "a+", buffering=1, encoding="utf-8", errors="replace")
    return tempfile.TemporaryFile("a+", buffering=1, encoding="utf-8", errors="replace")


@contextmanager
def _diverted(log: TextIO) -> Iterator[None]:
    """The runtime writes to Python's stderr, and XNNPACK to the descriptor."""
    original = os.dup(2)
    try:
        os.dup2(log.fileno(), 2)
        with redirect_stderr(log):
            yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@contextmanager
def quietly(failure: str) -> Iterator[None]:
    """Silences the runtime, and turns its errors into one line that starts with `failure`."""
    with _LOCK:
        log = _log()
        try:
            with _diverted(log):
                yield
        except (RuntimeError, IndexError, ValueError, TypeError) as error:  # What pybind11 makes of C++ exceptions.
            log.seek(0)
            text = f"{log.read()}\n{error}"
            kind = GuardError if _GUARD.search(text) else RunError
            reason = cause(text) or str(error).partition("\n")[0].rstrip(".")
            raise kind(f"{failure}: {reason}.") from error
        finally:
            log.seek(0)
            log.truncate()
