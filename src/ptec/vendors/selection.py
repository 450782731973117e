"""Which partitioners stand for our own XNNPACK backend, and which must run through stock."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram

from ptec.backends.backend import Backend
from ptec.backends.table import BACKENDS
from ptec.errors import PtecError
from ptec.target import RELEASES
from ptec.vendors import stock
from ptec.vendors.edge import importable

_XNNPACK_HOME = "executorch.backends.xnnpack.partition.xnnpack_partitioner"


def is_partitioner(candidate: Any) -> bool:
    """Imports nothing: whoever has a partitioner has imported its base class."""
    home = sys.modules.get("executorch.exir.backend.partitioner")
    return home is not None and isinstance(candidate, home.Partitioner)


def overrides(instance: Any, *homes: str) -> bool:
    """Whether a subclass from outside these modules does more than choose the arguments of its base."""
    subclasses = (
        cls for cls in type(instance).__mro__ if not cls.__module__.startswith((*homes, "builtins", "torch."))
    )
    members = (item for cls in subclasses for item in vars(cls).items())
    return any(inspect.isroutine(member) and not name.startswith("__") for name, member in members)


def selects_ours(partitioner: Any) -> bool:
    """Whether this is stock's XNNPACK partitioner or a variant, with no operator kept from it and no code changed."""
    home = sys.modules.get(_XNNPACK_HOME)
    if home is None or not isinstance(partitioner, home.XnnpackPartitioner):
        return False
    if overrides(partitioner, _XNNPACK_HOME, "executorch.exir."):
        return False
    configs = partitioner.target_partitioner_configs.values()
    if any(config.force_non_static_weights_for_f32_linear for config in configs):
        return False
    return set(map(type, configs)) == set(home.ALL_PARTITIONER_CONFIGS)


def split(partitioners: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Those that stock must run, and those that our backend stands in for, which can only come last."""
    end = len(partitioners)
    while end and selects_ours(partitioners[end - 1]):
        end -= 1
    return list(partitioners[:end]), list(partitioners[end:])


def split_backend(backend: Any) -> tuple[list[Any], Backend]:
    """From the `backend` of `ptec.compile`: the partitioners for stock, and our backend for what they leave."""
    partitioners = list(backend) if isinstance(backend, list | tuple) else [backend]
    name = partitioners.pop() if partitioners and partitioners[-1] in tuple(BACKENDS) else "portable"
    for wrong in (candidate for candidate in partitioners if not is_partitioner(candidate)):
        raise PtecError(
            f'The backend must be "xnnpack" or "portable", not {wrong!r}; or an instance of an ExecuTorch '
            "Partitioner, or a list of them that may end with one of those two names."
        )
    theirs, ours = split(partitioners)
    return theirs, BACKENDS["xnnpack" if ours else name]


def partitioned(
    methods: dict[str, ExportedProgram], partitioners: list[Any], release: str = RELEASES[0]
) -> dict[str, ExportedProgram]:
    """The methods with each partitioner's share delegated in turn, ready to be imported."""
    if not partitioners:
        return {name: importable(program) for name, program in methods.items()}
    edge = {name: stock.to_edge(program, partitioners) for name, program in methods.items()}
    for partitioner in partitioners:
        edge = stock.to_backend(edge, dict.fromkeys(methods, partitioner), release)
    return {name: importable(edge[name], source) for name, source in methods.items()}
