"""ExecuTorch's C++ runtime on an emulated Arm core, in another process. `runner.cpp` is the other end."""

import itertools
import os
import signal
import struct
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

import torch

from ptec import files
from ptec.dtypes import DType
from ptec.errors import PtecError
from ptec.runtime import emulator
from ptec.runtime.log import RunError, cause

LOADERS = ("file", "mmap", "buffer")

_LOAD, _CALL, _DROP, _HEAP = range(4)
_NONE, _TENSOR, _INT, _DOUBLE, _BOOL, _STRING = range(6)
_SIGNAL_BASE = 128
_DIRTY_MEMORY = {"MALLOC_PERTURB_": "165"}  # A read of uninitialized memory then goes wrong every time.


class CrashError(RunError):
    """The runtime died, with every program that it held."""


class Allocators(NamedTuple):
    """Sizes in bytes. A negative one stands for the heap."""

    method: int = -1
    temporary: int = -1


def _ints(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _sized(data: bytes) -> bytes:
    return _ints(len(data)) + data


def _encoded_tensor(tensor: torch.Tensor) -> bytes:
    order = tuple(range(tensor.ndim)) if tensor.is_contiguous() else tensor.dim_order()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().permute(order).reshape(-1))
    data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    dtype = DType[str(tensor.dtype).removeprefix("torch.")]
    return _ints(_TENSOR, dtype.value, tensor.ndim, *tensor.shape, *order) + _sized(data)


def _encoded(value: Any) -> bytes:
    match value:
        case torch.Tensor():
            return _encoded_tensor(value)
        case bool():
            return _ints(_BOOL, value)
        case int():
            return _ints(_INT, value)
        case float():
            return _ints(_DOUBLE) + struct.pack("<d", value)
        case str():
            return _ints(_STRING) + _sized(value.encode())
        case None:
            return _ints(_NONE)
    raise TypeError(f"The runtime takes no {type(value).__name__} as an input")


def _stop(process: subprocess.Popen[bytes], log: IO[str]) -> None:
    process.kill()
    with suppress(BrokenPipeError):
        process.communicate()
    log.close()


class Runner:
    """As in the Python wheel, a failure is a RuntimeError that holds the runtime's log."""

    def __init__(self, cpu: str) -> None:
        if cpu in ("help", "?"):  # qemu would print its list where the runner's answers go.
            raise PtecError(f"{cpu} is not a core. Try cortex-a53, cortex-a76 or max.")
        self.cpu = cpu
        self._ids = itertools.count()
        self._dropped: list[int] = []
        line, pipe = emulator.command(cpu), subprocess.PIPE
        self._log = tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            line, stdin=pipe, stdout=pipe, stderr=self._log, env=os.environ | _DIRTY_MEMORY
        )
        weakref.finalize(self, _stop, self._process, self._log)
        try:
            self._ask(b"")
        except CrashError:
            reason = self._logged().strip().partition("\n")[0]
            raise PtecError(f"Cannot emulate {cpu}: {reason}. Try cortex-a53, cortex-a76 or max.") from None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def load(
        self,
        path: files.StrPath,
        weights: files.StrPath | None = None,
        loader: str = "buffer",
        allocators: Allocators | None = None,
    ) -> int:
        """Loads every method, with shared arenas. Gives the program's number."""
        program = next(self._ids)
        paths = _sized(os.fsencode(path)) + _sized(os.fsencode(weights or ""))
        self._ask(_ints(_LOAD, program, LOADERS.index(loader)) + paths + _ints(*allocators or Allocators()))
        return program

    def drop(self, program: int) -> None:
        """It is freed with the next request, so a finalizer may call this at any time."""
        self._dropped.append(program)

    def call(self, program: int, method: str, inputs: Sequence[Any]) -> list[Any]:
        """An input that the method changes is changed for the caller."""
        sent = list(map(_encoded, inputs))
        self._ask(_ints(_CALL, program) + _sized(method.encode()) + _ints(len(sent)) + b"".join(sent))
        outputs, inputs_after = self._values(), self._values()
        for given, before, after in zip(inputs, sent, inputs_after, strict=True):
            if isinstance(given, torch.Tensor) and _encoded(after) != before:
                given.detach().copy_(after)
        return outputs

    def heap_bytes(self) -> int:
        """What the runtime has allocated and not freed, up to 2 GiB."""
        self._ask(_ints(_HEAP, 0))
        return self._int()

    def _logged(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def _ask(self, request: bytes) -> None:
        assert self._process.stdin
        if request:
            self._log.seek(0)
            self._log.truncate()
        with suppress(BrokenPipeError):  # Reading the answer finds out why.
            while self._dropped:
                self._process.stdin.write(_ints(_DROP, self._dropped.pop()))
            self._process.stdin.write(request)
            self._process.stdin.flush()
        if status := self._int():
            raise RuntimeError(f"error {status:#x}\n{self._logged()}")

    def _crash(self) -> CrashError:
        code = self._process.wait()
        number = -code if code < 0 else code - _SIGNAL_BASE
        how = signal.strsignal(number) if number in signal.valid_signals() else f"exit code {code}"
        last_words = cause(self._logged())
        return CrashError(
            f"The runtime crashed on {self.cpu} ({how}){last_words and ': '}{last_words}. "
            "`ptec verify` looks for faults in the file."
        )

    def _read(self, size: int) -> bytes:
        assert self._process.stdout
        data = self._process.stdout.read(size)
        if len(data) != size:
            raise self._crash()
        return data

    def _int(self) -> int:
        return int.from_bytes(self._read(8), "little", signed=True)

    def _tensor(self) -> torch.Tensor:
        dtype, rank = getattr(torch, DType(self._int()).name), self._int()
        shape = [self._int() for _ in range(rank)]
        order = [self._int() for _ in range(rank)]
        tensor = torch.empty_permuted(shape, order, dtype=dtype)
        if data := bytearray(self._read(self._int())):
            tensor.permute(order).view(-1).copy_(torch.frombuffer(data, dtype=dtype))
        return tensor

    def _value(self) -> Any:
        kind = self._int()
        if kind == _TENSOR:
            return self._tensor()
        if kind == _DOUBLE:
            return struct.unpack("<d", self._read(8))[0]
        if kind == _STRING:
            return self._read(self._int()).decode()
        if kind == _BOOL:
            return bool(self._int())
        return self._int() if kind == _INT else None

    def _values(self) -> list[Any]:
        return [self._value() for _ in range(self._int())]
