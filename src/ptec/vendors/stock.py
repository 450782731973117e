"""The steps that only stock ExecuTorch can take: making its edge dialect, and running passes and partitioners on it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from ptec.errors import PtecError, ShapeError, UnsupportedError
from ptec.frontend.exclusive import exclusive
from ptec.frontend.rules.helpers.own import spelled_out
from ptec.frontend.symbolic import range_of
from ptec.target import RELEASES
from ptec.vendors import tags, vulkan_partitions, vulkan_runtime
from ptec.vendors.edge import lowered_modules
from ptec.vendors.vulkan import fusing_for, reuse_patterns, writing_infinities
from ptec.versions import require_executorch

Programs = dict[str, ExportedProgram]

_LONGEST_CAUSE = 600


@contextmanager
def _step(doing: str, advice: str) -> Iterator[None]:
    require_executorch()
    try:
        with exclusive():
            yield
    except PtecError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:_LONGEST_CAUSE].strip()
        raise UnsupportedError(f"Stock ExecuTorch failed while {doing}. {advice}\n{cause}") from error


def _config(**options: Any) -> Any:
    """Stock's verifier is off: it rejects much that we can compile, and we refuse what we cannot."""
    from executorch.exir import EdgeCompileConfig

    return EdgeCompileConfig(_check_ir_validity=False, **options)


def to_edge(
    program: ExportedProgram,
    partitioners: Sequence[Any],
    preserve_ops: Sequence[Any] = (),
    skip_dim_order: bool = False,
) -> ExportedProgram:
    """The operators that the partitioners ask for stay whole."""
    with _step("making its edge dialect", "Only passes and other vendors' partitioners need that."), spelled_out():
        # The public function would go on to partition, and then reject whatever whole operators are left.
        from executorch.exir.program._program import _gen_edge_manager_for_partitioners as make

        config = _config(preserve_ops=list(preserve_ops), _skip_dim_order=skip_dim_order)
        edge: ExportedProgram = make({"forward": partitioners}, {"forward": program}, config, None).exported_program()
    return edge


def transform(program: ExportedProgram, passes: Any) -> ExportedProgram:
    """`passes` is a sequence of them, or a pass manager."""
    with _step("running the passes", "They are given the edge dialect."):
        from executorch.exir import EdgeProgramManager

        manager = EdgeProgramManager(program, compile_config=_config())
        result: ExportedProgram = manager.transform(passes).exported_program()
    return result


def to_backend(programs: Programs, partitioners: Mapping[str, Any], release: str = RELEASES[0]) -> Programs:
    """All methods go together, since a backend may share weights among them."""
    names = ", ".join(sorted({type(partitioner).__name__ for partitioner in partitioners.values()}))
    for name in partitioners:
        _require_bounds(programs[name], names)
    with _step(f"lowering with {names}", "Keep the operator at fault from that partitioner, or use another backend."):
        from executorch.exir.backend import backend_api

        careful = {name: _Careful(partitioner, release) for name, partitioner in partitioners.items()}
        reuse_patterns()
        with writing_infinities(), fusing_for(release):
            lowered = dict(backend_api.to_backend(backend_api.MethodProgramsPartitionerSpec(programs, careful)))
    for module in (module for program in lowered.values() for module in lowered_modules(program)):
        if module.backend_id == vulkan_runtime.BACKEND:
            vulkan_runtime.require_runnable(module, release)
    return lowered


def _require_bounds(program: ExportedProgram, partitioner: str) -> None:
    """A backend sizes its own memory, and takes the example's size for a bound that the export lacks."""
    for node in program.graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and math.isinf(
                range_of(size.node.shape_env.bound_sympy(size.node.expr))[1]
            ):
                raise ShapeError(
                    f"No upper bound for axis {axis} of input {node.name!r}, and {partitioner} sees only the bounds "
                    f'of the export itself. Export with {{{axis}: Dim("name", max=...)}} for {node.name}.'
                )


class _Careful:
    """A partitioner, less what it takes but its backend would fail on or get wrong."""

    def __init__(self, partitioner: Any, release: str) -> None:
        self._partitioner, self._release = partitioner, release

    def __repr__(self) -> str:
        return repr(self._partitioner)

    def __call__(self, program: ExportedProgram) -> Any:
        result = self._partitioner(program)
        vulkan_partitions.keep_runnable(result, self._release)
        tags.keep_state_on_host(result)
        tags.drop_partitions_of_sizes(result)
        return result
