"""`to_edge`, `to_edge_transform_and_lower`, and what they return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from types import MappingProxyType
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from ptec.errors import PtecError
from ptec.exir._config import EdgeCompileConfig, ExecutorchBackendConfig
from ptec.exir._executorch import ExecutorchProgramManager
from ptec.exir._options import by_method, check_backend_config, own_config, passes_to_run, refuse
from ptec.exir._staging import Manager, Staged, delegated
from ptec.vendors.selection import is_partitioner

Programs = ExportedProgram | Mapping[str, ExportedProgram]


def _checked(partitioner: Any) -> Any:
    if not is_partitioner(partitioner):
        raise PtecError(f"Expected an instance of a Partitioner, such as XnnpackPartitioner(), not {partitioner!r}.")
    return partitioner


def _staged(name: str, program: ExportedProgram | Staged, config: EdgeCompileConfig) -> Staged:
    if isinstance(program, Staged):
        return program
    if not isinstance(name, str) or not isinstance(program, ExportedProgram):
        raise PtecError(f"The method {name!r} is a {type(program).__name__}. Give what torch.export.export returns.")
    if any(spec.kind is OutputKind.LOSS_OUTPUT for spec in program.graph_signature.output_specs):
        refuse(f"the backward graph of {name!r}", "it does not compile programs for training")
    return Staged(program, config)


class EdgeProgramManager(Manager):
    """Methods on their way to a file. `to_edge` makes one; each step gives a new one."""

    def __init__(
        self,
        edge_programs: ExportedProgram | Mapping[str, ExportedProgram | Staged],
        constant_methods: Mapping[str, Any] | None = None,
        compile_config: EdgeCompileConfig | None = None,
    ) -> None:
        if constant_methods is not None and not isinstance(constant_methods, Mapping):
            raise PtecError(f"constant_methods must be a dictionary by name, not a {type(constant_methods).__name__}.")
        self.compile_config = own_config(compile_config, EdgeCompileConfig)
        programs = edge_programs if isinstance(edge_programs, Mapping) else {"forward": edge_programs}
        methods = {name: _staged(name, program, self.compile_config) for name, program in programs.items()}
        super().__init__(methods, dict(constant_methods or {}))

    @property
    def _edge_programs(self) -> Mapping[str, ExportedProgram]:
        """Private in stock, but its own examples read it. It is read-only, so that no assignment is lost."""
        return MappingProxyType({name: method.shown() for name, method in self._methods.items()})

    def transform(self, passes: Any, compile_config: EdgeCompileConfig | None = None) -> EdgeProgramManager:
        """Runs a list of passes, a pass manager, or a dictionary of lists by method name, on stock's edge dialect."""
        chosen = {name: passes_to_run(each) for name, each in by_method(passes, self._methods, "passes").items()}
        methods = {name: method.transformed(chosen.get(name, [])) for name, method in self._methods.items()}
        return EdgeProgramManager(methods, self._config_methods, compile_config or self.compile_config)

    def to_backend(self, partitioner: Any) -> EdgeProgramManager:
        """Delegates what a partitioner takes, of all methods or of those that a dictionary of partitioners names."""
        chosen = {name: _checked(each) for name, each in by_method(partitioner, self._methods, "partitioner").items()}
        return EdgeProgramManager(delegated(self._methods, chosen), self._config_methods, self.compile_config)

    def to_executorch(self, config: ExecutorchBackendConfig | None = None) -> ExecutorchProgramManager:
        """Compiles the methods."""
        config = own_config(config, ExecutorchBackendConfig)
        check_backend_config(config)
        final = self.transform(config.passes)
        return ExecutorchProgramManager(final._methods, final._config_methods, config)


def to_edge(
    programs: Programs,
    constant_methods: Mapping[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
) -> EdgeProgramManager:
    """Takes one exported program, which becomes `forward`, or a dictionary of them by method name."""
    if generate_etrecord:
        refuse("generate_etrecord", "an ETRecord describes stock's own graphs; `ptec inspect` shows a file's")
    return EdgeProgramManager(programs, constant_methods, compile_config)


def to_edge_transform_and_lower(
    programs: Programs,
    transform_passes: Any = None,
    partitioner: Any = None,
    constant_methods: Mapping[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
) -> EdgeProgramManager:
    """`to_edge`, `transform`, and `to_backend` with each partitioner of a list, or of a dictionary of lists."""
    edge = to_edge(programs, constant_methods, compile_config, generate_etrecord)
    queues = {
        name: tuple(map(_checked, given if isinstance(given, list | tuple) else [given]))
        for name, given in by_method(partitioner, edge._methods, "partitioner").items()
        if given is not None
    }
    edge._methods |= {name: replace(edge._methods[name], announced=queue) for name, queue in queues.items()}
    if transform_passes is not None:
        edge = edge.transform(transform_passes)
    for step in zip_longest(*queues.values()):
        edge = edge.to_backend({name: each for name, each in zip(queues, step, strict=True) if each is not None})
    return edge
