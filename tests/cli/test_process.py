"""What only a process of its own shows: imports, signals, pipes, terminals and a runtime that aborts."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ptec.pte import reader, writer
from ptec.pte.model import KernelCall
from tests.cli.support import MLP, finish, ptec, script, spawn  # noqa: F401

# ruff: noqa: F811 (a fixture is named again by each test that uses it)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals, terminals and /dev/full")


@pytest.fixture
def file(ptec):
    ptec("compile", script(MLP), "-o", "m.pte", "--backend", "portable")
    return "m.pte"


def without(package, *arguments, **options):
    """Runs the command where importing `package` fails."""
    code = f"import sys; sys.modules[{package!r}] = None; from ptec.cli import main; main()"
    return subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("command", [["inspect", "--json", "--html", "r.html"], ["verify"]])
def test_reading_needs_no_torch(file, command):
    assert finish(without("torch", *command, file)).code == 0


def test_compiling_shows_progress_on_a_terminal_and_needs_no_executorch(ptec, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = os.openpty()
    process = without("executorch", "compile", script(MLP, "[b]m.py"), "-o", "m.pte", stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while piece := terminal.read(4096):
            shown += piece
    ended = finish(process)
    assert ended.code == 0
    assert b"Loading [b]m.py:build" in shown
    assert ended.out.startswith("Program:")


def test_a_closed_pipe_and_a_full_disk(file):
    read_end, write_end = os.pipe()
    os.close(read_end)
    assert finish(spawn("inspect", file, stdout=write_end)) == (141, None, "")
    os.close(write_end)
    with open("/dev/full", "w") as full:
        finish(spawn("inspect", file, stdout=full)).assert_fails_with("No space left")


def test_an_abort_of_the_runtime_is_one_line(file):
    executable = reader.from_bytes(Path(file).read_bytes())
    (method,) = executable.methods
    method.values.append(0.5)
    call = next(c for c in method.instructions if isinstance(c, KernelCall) and c.operator == "aten::sym_size.int")
    call.args = (len(method.values) - 1, *call.args[1:])
    with open(file, "wb") as output:
        writer.write(executable, output)
    finish(spawn("run", file)).assert_fails_with("runtime crashed", "EValue is not a Tensor", "ptec verify")


def test_an_interrupt_is_silent_and_ends_the_child(file):
    source = script("import os, time\nopen('p', 'w').write(str(os.getpid())); os.rename('p', 'pid'); time.sleep(99)")
    process = spawn("check", file, source, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while not os.path.exists("pid") and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert finish(process) == (130, "", "")
    assert not os.path.exists(f"/proc/{Path('pid').read_text()}")
