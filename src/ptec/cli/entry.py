"""Starting a command, and ending it with an exit code and at most one message, whatever happens."""

import errno
import gc
import io
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from ptec.cli.terminal import complain
from ptec.errors import PtecError, PtecWarning

ERROR, BUG, INTERRUPTED, PIPE_CLOSED = 2, 3, 130, 141

_USE_THE_RUNTIME = ("run", "check")


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Libraries also warn and log about their own internals, which a user can do nothing about."""
    shown = set()

    def show(message: Warning | str, category: type[Warning], filename: str, *_: Any, **__: Any) -> None:
        text = " ".join(str(message).split())
        is_noise = issubclass(category, DeprecationWarning | FutureWarning) or "site-packages" in filename
        if (issubclass(category, PtecWarning) or not is_noise) and text not in shown:
            shown.add(text)
            complain("warning", text)

    level = logging.root.manager.disable
    with warnings.catch_warnings():
        warnings.simplefilter("always", PtecWarning)
        warnings.showwarning = show
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(level)


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, PtecError):
        return ERROR, str(error)
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return ERROR, "Out of memory. Lower the largest sizes, or use a machine with more."
    if isinstance(error, OSError) and error.strerror:
        return ERROR, f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    first_line = str(error).strip().partition("\n")[0]
    advice = "Please report it, with the traceback that PTEC_TRACEBACK=1 shows."
    return BUG, f"This is a bug in ptec ({type(error).__name__}: {first_line}). {advice}"


def _follows_an_interrupt(error: BaseException | None) -> bool:
    """An extension that is interrupted while it loads raises an error of its own."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _follows_an_interrupt(error.__context__))


def _interrupt(*_: object) -> NoReturn:
    """Unwinds once, so that a half-written file is removed. A second Ctrl-C ends the process at once."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt


def execute(arguments: Sequence[str]) -> int:
    """Runs a command in this process, and gives its exit code."""
    try:
        from ptec.cli import commands

        with _plain_warnings():
            commands.run(arguments)
    except SystemExit as stop:
        # Typer exits with 1 when a pipe closes, which here means that a check has failed.
        is_closed = isinstance(stop.__context__, OSError) and stop.__context__.errno == errno.EPIPE
        return PIPE_CLOSED if is_closed else int(stop.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return PIPE_CLOSED
    except Exception as error:
        if _follows_an_interrupt(error):
            return INTERRUPTED
        code, message = _explained(error)
        with suppress(OSError):
            if os.environ.get("PTEC_TRACEBACK"):
                traceback.print_exc()
            complain("error", message)
        return code
    return 0


def _supervised(arguments: Sequence[str]) -> int:
    """The runtime aborts on some faults, so the command runs in a child, whose death we live to explain."""
    import subprocess
    import tempfile

    from ptec.runtime import log

    with tempfile.TemporaryDirectory(prefix="ptec-", ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "runtime.log")
        start = f"import sys; sys.path[:] = {sys.path!r}; from ptec.cli import main; main()"
        environment = os.environ | {log.LOG_VARIABLE: path}
        with subprocess.Popen([sys.executable, "-c", start, *arguments], env=environment) as child:
            try:
                code = child.wait()
            except KeyboardInterrupt:
                # It may be deep in the runtime, where Python's handlers do not run.
                child.terminate()
                with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                    child.wait(2)
                child.kill()
                return INTERRUPTED
        if 0 <= code < 256:
            return code
        last_words = ""
        with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            last_words = log.cause(file.read())
    complain("error", _obituary(code, last_words))
    return ERROR


def _obituary(code: int, last_words: str) -> str:
    if code == -9:
        return "The process was killed, most likely for want of memory."
    how = signal.strsignal(-code) if code < 0 else f"code {code:#x}"
    return f"The runtime crashed ({how}){last_words and ': '}{last_words}. `ptec verify` looks for faults in the file."


def main() -> NoReturn:
    from ptec.runtime.log import LOG_VARIABLE

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    gc.set_threshold(100_000)  # Imports make many objects and no garbage, and take longer for being searched for it.
    arguments = sys.argv[1:]
    needs_parent = arguments and arguments[0] in _USE_THE_RUNTIME and LOG_VARIABLE not in os.environ
    code = _supervised(arguments) if needs_parent else execute(arguments)
    # All is flushed. What a full disk or a closed pipe refused must not be tried again at exit.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    if code == INTERRUPTED:  # Some extensions report, as Python ends, what the interrupted work still held.
        os.dup2(nowhere, 2)
    gc.freeze()  # Or Python searches all of torch's objects for garbage as it ends, which takes seconds.
    sys.exit(code)
