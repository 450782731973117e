"""ExecuTorch's own export API, compiled by ptec: change `executorch.exir` to `ptec.exir` and nothing else.

Any name or submodule that is not here, such as `pass_base.ExportPass`, is stock's own, imported on first use.
"""

from torch.export import ExportedProgram, ExportGraphSignature

from ptec.exir import _forwarding, memory_planning, passes
from ptec.exir._config import EdgeCompileConfig, ExecutorchBackendConfig
from ptec.exir._edge import EdgeProgramManager, to_edge, to_edge_transform_and_lower
from ptec.exir._executorch import ExecutorchProgramManager

__all__ = [
    "EdgeCompileConfig",
    "EdgeProgramManager",
    "ExecutorchBackendConfig",
    "ExecutorchProgramManager",
    "ExportGraphSignature",
    "ExportedProgram",
    "memory_planning",
    "passes",
    "to_edge",
    "to_edge_transform_and_lower",
]

__getattr__ = _forwarding.attributes_of(__name__)

_forwarding.install(
    {
        "capture": [EdgeCompileConfig, ExecutorchBackendConfig],
        "capture._config": [EdgeCompileConfig, ExecutorchBackendConfig],
        "program": [EdgeProgramManager, ExecutorchProgramManager, to_edge, to_edge_transform_and_lower],
        "program._program": [EdgeProgramManager, ExecutorchProgramManager, to_edge, to_edge_transform_and_lower],
        "passes.memory_planning_pass": [passes.MemoryPlanningPass],
    }
)
