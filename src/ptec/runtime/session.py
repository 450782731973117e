"""A file loaded on the runtime."""

import importlib
import os
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ptec import files, versions
from ptec.errors import PtecError, PtecWarning
from ptec.pte import reader
from ptec.pte.model import Executable, Method, Tensor
from ptec.runtime.inputs import conform, flattened, overlapping, same_bits
from ptec.runtime.log import RunError, quietly
from ptec.runtime.weights import weights_file

_LIBRARIES = {
    "quantized_decomposed": "executorch.kernels.quantized",
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
}


@cache
def bindings() -> Any:
    versions.require_executorch()
    importlib.import_module("torch")  # The extension links against it.
    try:
        # The documented module adds only a warning, for which it imports all of ExecuTorch's compiler.
        return importlib.import_module("executorch.extension.pybindings._portable_lib")
    except ImportError:
        return importlib.import_module("executorch.extension.pybindings.portable_lib")


def _require_kernels(executable: Executable, name: str) -> None:
    methods, runtime = executable.methods, bindings()
    kernels = set(executable.operators)
    for namespace in _LIBRARIES.keys() & {kernel.partition("::")[0] for kernel in kernels}:
        importlib.import_module(_LIBRARIES[namespace])
    needed = kernels | {delegate.backend for method in methods for delegate in method.delegates}
    if missing := needed - {*runtime._get_operator_names(), *runtime._get_registered_backend_names()}:
        raise RunError(
            f"Cannot run {name} here: the installed ExecuTorch lacks {', '.join(sorted(missing))}. "
            "Run it in an app that links them."
        )


def _refuse_unplanned_state(executable: Executable, name: str) -> None:
    for method in executable.methods:
        given = {*method.inputs, *method.outputs}
        for tensor in (x for index, x in enumerate(method.values) if isinstance(x, Tensor) and index not in given):
            if tensor.name and tensor.nbytes and not (tensor.allocation or tensor.data or tensor.external):
                raise RunError(
                    f"Cannot run {name} here: only an app can provide the memory of {tensor.name}. "
                    "To try it, compile it without --unplanned buffers."
                )


class Copy(NamedTuple):
    """A temporary file, which messages call by another name."""

    path: str
    name: str

    def __fspath__(self) -> str:
        return self.path


class Session:
    """Methods keep their state between calls. Without `weights`, a file that needs them takes the `.ptd` beside it."""

    def __init__(self, path: files.StrPath, weights: files.StrPath | None = None, *, profile: bool = False) -> None:
        self.path = Path(path)
        self.name = path.name if isinstance(path, Copy) else str(path)
        self.executable = reader.read(path)
        self.methods = {method.name: method for method in self.executable.methods}
        _refuse_unplanned_state(self.executable, self.name)
        self.weights = weights_file(self.executable, self.path, weights)
        self.shares_state = True
        with quietly(f"The runtime cannot load {self.name}"):
            self._open(self.weights, profile)

    def like(self, path: files.StrPath) -> "Session":
        """Another file on the same kind of runtime."""
        return Session(path)

    def _open(self, weights: Path | None, profile: bool) -> None:
        _require_kernels(self.executable, self.name)
        runtime = bindings()
        # One of Python's two loaders shares arenas between methods. In 1.4, only the other takes a .ptd file.
        self.shares_state = weights is None or "data_path" in runtime._load_program.__doc__
        load = runtime._load_program if self.shares_state else runtime._load_for_executorch
        options = {"enable_etdump": profile, "program_verification": runtime.Verification.InternalConsistency}
        self.loaded = load(
            os.fsencode(self.path), **options, **({"data_path": os.fsencode(weights)} if weights else {})
        )
        # Loading a method resets the state that it shares, so those that have any are loaded before any call.
        self._callables = {name: self._load(name) for name, method in self.methods.items() if _has_state(method)}

    def _load(self, name: str) -> Any:
        if self.shares_state:
            return self.loaded.load_method(name)
        return lambda inputs: self.loaded.run_method(name, inputs)

    def _execute(self, name: str, inputs: list[Any]) -> list[Any]:
        if name not in self._callables:
            self._callables[name] = self._load(name)
        return list(self._callables[name](inputs))

    def method(self, name: str | None = None) -> Method:
        """By default `forward`, or else the only method that takes inputs."""
        if name is None:
            likely = [method.name for method in self.methods.values() if method.inputs] or list(self.methods)
            name = likely[0] if len(likely) == 1 else "forward"
        if name not in self.methods:
            raise PtecError(f"{self.name} has no method {name!r}. Its methods are: {', '.join(self.methods)}.")
        return self.methods[name]

    def call(self, name: str, inputs: Sequence[Any] = ()) -> list[Any]:
        """Takes and gives flat lists. An input that the method changes is changed for the caller."""
        ready = conform(self.method(name), inputs)
        with quietly(f"The method {name} failed"):
            outputs = self._execute(name, ready)
        for given, used in zip(inputs, ready, strict=True):
            if used is not given and not same_bits(given, used):
                given.detach().copy_(used)
        return outputs

    def call_as_eager(self, name: str | None, arguments: Sequence[Any]) -> list[Any]:
        """Also takes containers. In eager a write to one input shows in those that overlap it, and here it cannot."""
        method = self.method(name)
        inputs = flattened(method, arguments)
        copies = {position: inputs[position].detach().clone() for position in overlapping(inputs)}
        outputs = self.call(method.name, [copies.get(position, given) for position, given in enumerate(inputs)])
        for position, copy in copies.items():
            if not same_bits(inputs[position], copy):
                raise PtecError(f"{method.name} changes input {position}, which overlaps another. Clone one of them.")
        return outputs

    def warn_of_unshared_state(self) -> None:
        if not self.shares_state and sum(map(_has_state, self.methods.values())) > 1:
            message = f"With a .ptd file, this ExecuTorch gives each method of {self.name} a state of its own."
            warnings.warn(f"{message} To share it, save the program without `weights`.", PtecWarning, stacklevel=3)


def _has_state(method: Method) -> bool:
    return any(isinstance(value, Tensor) and value.allocation and value.data for value in method.values)
