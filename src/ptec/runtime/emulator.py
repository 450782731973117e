"""Installing and finding what runs ExecuTorch's Arm build on this machine: qemu, the runtime and `runner.cpp`."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ptec import files
from ptec.errors import PtecError

RELEASE = "1.6.0"  # Wheels have the C++ libraries from 1.5 on.

_SOURCE = Path(__file__).with_name("runner.cpp")
_CONDA_CLIENTS = ("micromamba", "mamba", "conda")
_CONDA_PACKAGES = ("qemu-execve-aarch64>=10.2", "gxx_impl_linux-aarch64", "sysroot_linux-aarch64=2.28")
_LIBRARIES = ("", "_threadpool", "_kernels_optimized", "_kernels_quantized", "_backend_xnnpack")
_DEFINITIONS = ("C10_USING_CUSTOM_GENERATED_MACROS", "ET_EVENT_TRACER_ENABLED", "ET_USE_THREADPOOL")
_QUOTED_LINES = 5


class _Tools(NamedTuple):
    qemu: str
    compiler: str
    has_sound_sme: bool = True


class _Installed(NamedTuple):
    tools: _Tools
    options: list[str]  # With which qemu finds the runner's libraries.


def folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache).absolute() / "ptec" / "arm"


def _runner() -> Path:
    """Named after what it is built from, so that versions of ptec do not take each other's."""
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]
    return folder() / f"runner-{RELEASE}-{digest}"


def _record() -> Path:
    """Written last, it says how to start the runner."""
    return Path(f"{_runner()}.json")


def _installed() -> _Installed | None:
    try:
        record = json.loads(_record().read_bytes())
        tools, options = _Tools(*record["tools"]), record["options"]
    except (OSError, ValueError):
        return None
    is_whole = all(path.exists() for path in (Path(tools.qemu), _runner(), _runtime_folder()))
    return _Installed(tools, options) if is_whole else None


def is_installed() -> bool:
    return _installed() is not None


def require() -> _Installed:
    if not (installed := _installed()):
        raise PtecError("The Arm emulator is not set up. Run `ptec setup-arm` once.")
    return installed


def command(cpu: str) -> list[str]:
    """What starts the runner on that core."""
    tools, options = require()
    model = "max,sme=off" if cpu == "max" and not tools.has_sound_sme else cpu
    return [tools.qemu, *options, "-cpu", model, os.fspath(_runner())]


def _run(what: str, line: Sequence[files.StrPath]) -> str:
    ended = subprocess.run(
        line, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )
    if ended.returncode:
        last_words = " ".join((ended.stderr or ended.stdout).strip().splitlines()[-_QUOTED_LINES:])
        raise PtecError(f"Cannot {what}: {last_words}")
    return ended.stdout.strip()


def _conda_tools(client: str) -> _Tools:
    prefix = folder() / "tools"
    finished = prefix / "finished"
    if not finished.exists():
        shutil.rmtree(prefix, ignore_errors=True)
        channel = "--override-channels", "--channel", "conda-forge"
        line = [client, "create", "--quiet", "--yes", "--prefix", os.fspath(prefix), *channel, *_CONDA_PACKAGES]
        _run("install qemu and the compiler from conda-forge", line)
        finished.touch()
    return _Tools(os.fspath(prefix / "bin/qemu-execve-aarch64"), os.fspath(prefix / "bin/aarch64-conda-linux-gnu-g++"))


def _tools() -> _Tools:
    if client := next(filter(None, map(shutil.which, _CONDA_CLIENTS)), None):
        return _conda_tools(client)
    qemu, compiler = shutil.which("qemu-aarch64"), shutil.which("aarch64-linux-gnu-g++")
    if qemu and compiler:
        return _Tools(qemu, compiler, has_sound_sme=False)  # Debian's qemu 7.2 gets SME's integer kernels wrong.
    raise PtecError(
        "Emulating Arm needs qemu and a compiler for aarch64. Install them with "
        "`sudo apt-get install qemu-user g++-aarch64-linux-gnu`, and run `ptec setup-arm` again. "
        "Without root, put micromamba or conda on the PATH instead, and it takes both from conda-forge."
    )


def _runtime_folder() -> Path:
    return folder() / f"executorch-{RELEASE}"


def _download_runtime(scratch: Path) -> None:
    wheel = "--only-binary", ":all:", "--python-version", "3.11", "--platform", "manylinux_2_28_aarch64"
    line = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", *wheel]
    _run("download ExecuTorch's wheel for Arm", [*line, "--target", scratch / "wheel", f"executorch=={RELEASE}"])
    (scratch / "wheel" / "executorch").rename(_runtime_folder())


def _build_runner(compiler: str, scratch: Path) -> None:
    include, libraries = _runtime_folder() / "include", _runtime_folder() / "lib"
    line = [compiler, "-std=c++17", "-O1", "-w", os.fspath(_SOURCE), "-o", os.fspath(scratch / "runner")]
    line += [f"-I{include}", f"-I{include}/executorch/runtime/core/portable_type/c10"]
    line += [f"-D{name}" for name in _DEFINITIONS]
    line += [f"-L{libraries}", f"-Wl,-rpath,$ORIGIN/{libraries.relative_to(folder())}"]
    line += ["-Wl,--no-as-needed", *(f"-lexecutorch{name}" for name in _LIBRARIES)]  # Kernels register as they load.
    _run("build the runner", line)
    (scratch / "runner").replace(_runner())


def _library_options(compiler: str) -> list[str]:
    def folder_of(library: str) -> Path:
        return Path(_run(f"find {library}", [compiler, f"-print-file-name={library}"])).parent.resolve()

    c_folder, cpp_folder = folder_of("libc.so.6"), folder_of("libstdc++.so")
    return ["-L", os.fspath(c_folder.parent), "-E", f"LD_LIBRARY_PATH={cpp_folder}:{c_folder}"]


def install(show: Callable[[str], None]) -> None:
    """Does the steps that are not done yet, and tells `show` of each."""
    if sys.platform != "linux":
        raise PtecError("Emulating Arm needs Linux. Run ptec in a Linux container, or in WSL.")
    import fcntl

    folder().mkdir(parents=True, exist_ok=True)
    with (folder() / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=folder()) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_installed():
            return
        show("Installing qemu and a compiler")
        tools = _tools()
        if not _runtime_folder().exists():
            show(f"Downloading ExecuTorch {RELEASE} for Arm")
            _download_runtime(Path(scratch))
        show("Building the runner")
        _build_runner(tools.compiler, Path(scratch))
        record = {"tools": tools, "options": _library_options(tools.compiler)}
        with files.atomic_write(_record()) as file:
            file.write(json.dumps(record).encode())
