"""Writing files all at once or not at all, and saying what a file is."""

import os
import re
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import BinaryIO

from ptec.errors import BadFileError

StrPath = str | os.PathLike[str]


_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]


@dataclass
class _Replacement:
    path: StrPath  # As the user named it.
    target: str
    stem: str = field(default_factory=lambda: f".ptec-{os.urandom(8).hex()}")
    is_written: bool = False

    def beside(self, kind: str) -> str:
        return os.path.join(os.path.dirname(self.target), f"{self.stem}.{kind}")


_pending: ContextVar[list[_Replacement]] = ContextVar("pending")


@contextmanager
def together() -> Iterator[None]:
    """The files of each `atomic_write` within take their places as the block ends: all of them, or none."""
    if _pending.get(None) is not None:
        yield
        return
    replacements: list[_Replacement] = []
    token = _pending.set(replacements)
    try:
        yield
        with _uninterrupted():
            _put_in_place([replacement for replacement in replacements if replacement.is_written])
    finally:
        with _uninterrupted():
            _pending.reset(token)
            for replacement in replacements:
                _remove(replacement.beside("tmp"))


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Give a file whose contents replace `path` once the block has ended well. Until then `path` is untouched."""
    with together(), _writing(path):
        old = _stat(path)
        if old and not stat.S_ISREG(old.st_mode):
            # A device or pipe has no contents to keep, and must not be replaced by a file.
            with open(path, "wb") as file:
                yield file
        else:
            with _replacing(path, old) as replacement:
                yield replacement


@contextmanager
def _writing(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        cause = "its folder does not exist" if missing else _cause(error)
        raise BadFileError(f"Cannot write {os.fspath(path)}: {cause}.") from error


def _stat(path: StrPath) -> os.stat_result | None:
    if not os.path.basename(path):
        raise OSError("it needs a file's name")
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


@contextmanager
def _replacing(path: StrPath, old: os.stat_result | None) -> Iterator[BinaryIO]:
    replacement = _Replacement(path, os.path.realpath(path))
    if old and not os.access(replacement.target, os.W_OK):
        raise PermissionError("it is read-only")
    _pending.get().append(replacement)
    with open(replacement.beside("tmp"), "xb") as file:
        if old:
            with suppress(OSError):  # Some file systems have no permissions.
                os.chmod(file.name, stat.S_IMODE(old.st_mode))
        yield file
        file.flush()
        os.fsync(file.fileno())  # A full disk may only show here, and a crash must not leave an empty file.
    replacement.is_written = True


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A signal to stop takes effect once the block has ended. Only the main thread handles signals."""
    received: list[int] = []
    try:
        with ExitStack() as stack:
            for number in _STOPS if threading.current_thread() is threading.main_thread() else ():
                if (handler := signal.getsignal(number)) is not None:
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _: received.append(number))
            yield
    finally:
        for caught in received:
            signal.raise_signal(caught)


def _put_in_place(replacements: list[_Replacement]) -> None:
    """If one cannot take its place, as when Windows has it open, those before it are taken back."""
    with ExitStack() as undo:
        for replacement in replacements:
            with _writing(replacement.path):
                if len(replacements) > 1:
                    undo.callback(_take_back, replacement, os.path.exists(replacement.target))
                    _set_aside(replacement)
                os.replace(replacement.beside("tmp"), replacement.target)
        undo.pop_all()
    for replacement in replacements:
        _remove(replacement.beside("old"))


def _set_aside(replacement: _Replacement) -> None:
    try:
        os.link(replacement.target, replacement.beside("old"))
    except FileNotFoundError:
        pass
    except OSError:  # Some file systems have no links.
        with suppress(FileNotFoundError):
            os.rename(replacement.target, replacement.beside("old"))


def _take_back(replacement: _Replacement, existed: bool) -> None:
    if not existed:
        _remove(replacement.target)
        return
    with suppress(OSError):
        os.replace(replacement.beside("old"), replacement.target)
        _remove(replacement.beside("old"))  # Renaming does nothing if both are links to one file.


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _cause(error: OSError) -> str:
    text = error.strerror or str(error)
    return text[:1].lower() + text[1:]


def suffix(path: StrPath) -> str:
    """In lower case, since Windows and cameras write names in either."""
    return os.path.splitext(path)[1].lower()


PTE = "an ExecuTorch program (.pte)"
PTD = "ExecuTorch weights (.ptd), which go beside a .pte file"
PT2 = "a torch.export archive (.pt2)"

_HEAD = 4096
_SIGNATURES = {
    rb"\Z": "empty",
    rb"....ET\d\d": PTE,
    rb"....FT\d\d": PTD,
    rb"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the real file)",
    rb"....BP\d\d": "an ExecuTorch bundled program (.bpte)",
    rb"....ED\d\d": "an ExecuTorch profile (ETDump)",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"....PTMF": "a PyTorch Mobile model",
    rb"GGUF": "a GGUF model",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x1f\x8b": "a gzip archive",
    rb"....\0\0\0\0\{": "a safetensors file, which holds only weights",
    rb"\x80[\x02-\x05]": "a pickle, such as a state dict from torch.save",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model",
    rb"\s*<(?i:!doctype html|html)": "a web page, perhaps from a failed download",
    rb"\0+\Z": "blank at its start, perhaps from an unfinished download",
    rb"[^\0-\x08\x0e-\x1f]+\Z": "a text file",
}


def describe(path: StrPath) -> str:
    """What is at `path`, in words that follow "it is": "missing", "a folder", "an ONNX model". Runs nothing in it."""
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            return "a folder" if stat.S_ISDIR(mode) else "a device or pipe"
        with open(path, "rb") as file:
            return describe_contents(file)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return "missing"
    except OSError as error:
        return f"unreadable ({_cause(error)})"


def describe_contents(file: BinaryIO) -> str:
    head = file.read(_HEAD)
    if head.startswith(b"PK\x03\x04"):
        return _describe_archive(file)
    known = (kind for signature, kind in _SIGNATURES.items() if re.match(signature, head, re.DOTALL))
    return next(known, "in an unknown format")


def _describe_archive(file: BinaryIO) -> str:
    import zipfile  # Slow to import, and seldom needed.

    try:
        with zipfile.ZipFile(file) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return "a zip archive that is cut short or corrupted"
    if names & {"archive_format", "serialized_exported_program.json"}:
        return PT2
    if "constants.pkl" in names:
        return "a TorchScript archive"
    return "a state dict or other checkpoint from torch.save" if "data.pkl" in names else "a zip archive"
