"""What `to_executorch` returns: the compiled program, and the ways to write it."""

import os
import sys
from functools import cached_property
from typing import Any, BinaryIO, TextIO

from ptec import files, frontend, report
from ptec.api.compiler import check_names
from ptec.api.pipeline import Settings, build
from ptec.api.program import Program
from ptec.backends.portable import PORTABLE
from ptec.backends.xnnpack import XNNPACK
from ptec.errors import PtecError
from ptec.exir import _convention, _options, _weights
from ptec.exir._config import ExecutorchBackendConfig
from ptec.exir._forwarding import MissingError
from ptec.exir._staging import Manager, Staged
from ptec.ir import Function
from ptec.pte import external
from ptec.target import Target
from ptec.versions import require_executorch

_DEVTOOLS = ("get_etrecord", "debug_handle_map", "delegate_map", "instruction_id_to_num_outs_map")


class _SuffixError(PtecError, ValueError):
    """Stock raises a ValueError."""


def _functions(methods: dict[str, Staged], constants: dict[str, Any], planning: Any) -> dict[Function, Settings]:
    check_names(methods, constants)
    passes = _options.by_method(planning, [*methods, *constants], "memory_planning_pass")
    options = {name: _options.emit_options(passes.get(name)) for name in methods}
    target, functions = Target(), {}
    programs = {name: method.importable() for name, method in methods.items()}
    sources = {name: method.source for name, method in methods.items()}
    by_name = any(getattr(each, "share_mutable_buffers", False) for each in passes.values())
    for function in frontend.import_program(programs, target, {}, sources, by_name):
        name = function.name
        _convention.keep_output_layouts(function, programs[name], target)
        _convention.return_mutated_inputs(function, "inputs" not in options[name].unplanned)
        functions[function] = Settings(XNNPACK if methods[name].xnnpack else PORTABLE, target, options[name])
    return functions | {_convention.metadata_method(*item): Settings(PORTABLE, target) for item in constants.items()}


class ExecutorchProgramManager(Manager):
    """A compiled program. Printing it gives a short summary."""

    def __init__(self, methods: dict[str, Staged], constants: dict[str, Any], config: ExecutorchBackendConfig) -> None:
        super().__init__(methods, constants)
        programs = [method.latest() for method in methods.values()]
        alignment, file = _options.file_alignment(config), _weights.weights_file(programs, config.external_constants)
        executable, notes = build(_functions(methods, constants, config.memory_planning_pass))
        executable.alignment = alignment
        executable, self._tensor_data = _weights.set_apart(executable, programs, file)
        self._program = Program(executable, notes)

    def __str__(self) -> str:
        return str(self._program)

    def __getattr__(self, name: str) -> Any:
        if name in _DEVTOOLS:
            raise MissingError(f"ptec.exir has no {name}, which describes stock's own graphs. Use `ptec inspect`.")
        return super().__getattribute__(name)

    @cached_property
    def buffer(self) -> bytes:
        """The whole `.pte` file. `write_to_file` and `save` need less memory."""
        return self._program.to_bytes()

    @cached_property
    def executorch_program(self) -> Any:
        """The file as stock's schema objects, read back by stock."""
        require_executorch()
        from executorch.exir._serialize._program import deserialize_pte_binary

        return deserialize_pte_binary(self.buffer).program

    def dump_executorch_program(self, verbose: bool = False, out: TextIO | None = None) -> None:
        """Prints a summary, or all that `ptec inspect` tells."""
        text = report.text(self._program._executable, self._program._notes) if verbose else str(self)
        print(text, file=out or sys.stdout)

    def write_to_file(self, open_file: BinaryIO) -> None:
        self._program._write(open_file)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file whole or not at all."""
        if not os.fspath(path).lower().endswith(".pte"):
            raise _SuffixError(f"The path {path} does not end with .pte.")
        self._program.save(path)

    def write_tensor_data_to_file(self, outdir: str | os.PathLike[str]) -> None:
        """Writes the `.ptd` files of the external weights, if there are any, into that folder."""
        with files.together():
            for name, weights in self._tensor_data.items():
                path = os.path.join(outdir, name if files.suffix(name) == ".ptd" else f"{name}.ptd")
                with files.atomic_write(path) as file:
                    external.write(weights, file, self._program._executable.alignment)
