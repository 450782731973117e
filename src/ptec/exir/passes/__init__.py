"""`MemoryPlanningPass`. Every other pass here is stock's own."""

from dataclasses import dataclass
from typing import Any

from ptec.errors import PtecError
from ptec.exir import _forwarding
from ptec.exir.memory_planning import MemoryPlanningAlgorithmSuite

__all__ = ["MemoryPlanningPass"]

__getattr__ = _forwarding.attributes_of(__name__)


class _ConflictError(PtecError, ValueError):
    """Stock raises a ValueError."""


@dataclass(eq=False)
class MemoryPlanningPass:
    """Says which tensors get planned memory, and how it is aligned."""

    memory_planning_algo: Any = None
    allow_lifetime_and_storage_overlap: bool = False
    alloc_graph_input: bool = True
    alloc_graph_output: bool = True
    alloc_mutable_buffers: bool = True
    share_mutable_buffers: bool = False
    alignment: int = 16

    def __post_init__(self) -> None:
        if self.share_mutable_buffers and not self.alloc_mutable_buffers:
            raise _ConflictError("share_mutable_buffers needs alloc_mutable_buffers: only planned memory is shared.")
        if self.memory_planning_algo is None:
            self.memory_planning_algo = MemoryPlanningAlgorithmSuite()
