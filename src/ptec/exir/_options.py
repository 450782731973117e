"""Reading stock's options, from our classes or from stock's: each is honoured, harmless, or refused by name."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, TypeVar

from ptec.emit import EmitOptions
from ptec.errors import PtecError, UnsupportedError
from ptec.exir._config import EdgeCompileConfig, ExecutorchBackendConfig
from ptec.vendors.selection import overrides

_Config = TypeVar("_Config", EdgeCompileConfig, ExecutorchBackendConfig)

_ALIGNMENTS = ("segment_alignment", "constant_tensor_alignment", "delegate_alignment")
# What these do, the compiler always does.
_BUILT_IN_PASSES = ("InitializedMutableBufferPass", "ConstraintBasedSymShapeEvalPass", "QuantFusionPass")


def refuse(option: str, reason: str) -> NoReturn:
    raise UnsupportedError(f"ptec.exir cannot honour {option}: {reason}. Leave it out, or export with executorch.exir.")


def _is_standard(thing: Any, *names: str) -> bool:
    """Whether `thing` is the function, or an instance of the class, that stock or we have under one of these names."""
    kind = thing if hasattr(thing, "__qualname__") else type(thing)
    return kind.__name__ in names and kind.__module__.startswith(("executorch.exir.", "ptec.exir."))


def by_method(given: Any, methods: Collection[str], option: str) -> dict[str, Any]:
    """An option that is given either once for all methods, or in a dictionary for some."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(methods, given)
    for name in (name for name in given if name not in methods):
        raise PtecError(f"{option} names the method {name!r}, but the methods are {', '.join(methods) or 'none'}.")
    return dict(given)


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def own_config(config: Any, kind: type[_Config]) -> _Config:
    """Stock's helpers return its own classes, whose later releases may have more fields."""
    if config is None:
        return kind()
    if kind.__name__ not in (cls.__name__ for cls in type(config).__mro__):
        raise PtecError(f"Expected an {kind.__name__}, not a {type(config).__name__}.")
    known = {field.name for field in dataclasses.fields(kind)}
    for field in dataclasses.fields(config):
        if field.name not in known and getattr(config, field.name) != _default(field):
            refuse(f"{kind.__name__}.{field.name}", "it does not know that option")
    return kind(**{name: getattr(config, name) for name in known})


def passes_to_run(passes: Any) -> Any:
    """A pass manager as it is, or a list without the passes that would only cost a trip through stock."""
    if isinstance(passes, list | tuple):
        return [each for each in passes if not _is_standard(each, *_BUILT_IN_PASSES)]
    if not any(cls.__name__.endswith("PassManager") for cls in type(passes).__mro__):
        raise PtecError(f"Passes are given as a list or a pass manager, not as a {type(passes).__name__}.")
    return passes


def _check_algorithm(algorithm: Any) -> None:
    if isinstance(algorithm, functools.partial):
        _check_algorithm(algorithm.func)
    elif _is_standard(algorithm, "MemoryPlanningAlgorithmSuite") and not isinstance(algorithm, type):
        for member in algorithm.algo_list:
            _check_algorithm(member)
    elif not _is_standard(algorithm, "greedy", "naive"):
        name = getattr(algorithm, "__name__", type(algorithm).__name__)
        refuse(f"memory_planning_algo={name}", "it plans stock's tensor specs, which ptec does not make")


def emit_options(planning: Any) -> EmitOptions:
    """From a MemoryPlanningPass."""
    if planning is None:
        return EmitOptions()
    if not hasattr(planning, "alloc_graph_input") or overrides(planning, "executorch.exir.", "ptec.exir."):
        refuse(f"memory_planning_pass={type(planning).__name__}", "only MemoryPlanningPass itself can be followed")
    _check_algorithm(planning.memory_planning_algo)
    planned = {
        "inputs": planning.alloc_graph_input,
        "outputs": planning.alloc_graph_output,
        "buffers": planning.alloc_mutable_buffers,
    }
    unplanned = frozenset(kind for kind, is_planned in planned.items() if not is_planned)
    return EmitOptions(alignment=planning.alignment, unplanned=unplanned)


def file_alignment(config: ExecutorchBackendConfig) -> int:
    given = {name: getattr(config, name) for name in _ALIGNMENTS if getattr(config, name) is not None}
    for name, alignment in given.items():
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise PtecError(f"{name} must be a power of two, not {alignment!r}.")
    return max(given.values(), default=1)


# The options that hold one of stock's objects: whether it asks only for what ptec does, and why nothing else will do.
_OBJECTS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "sym_shape_eval_pass": (
        lambda given: _is_standard(given, "ConstraintBasedSymShapeEvalPass"),
        "memory is always sized by the declared bounds",
    ),
    "to_out_var_pass": (lambda given: _is_standard(given, "ToOutVarPass"), "ptec chooses the kernels itself"),
    "dynamic_memory_planning_mode": (
        lambda given: getattr(given, "name", "") == "UPPER_BOUND",
        "memory is always planned for the upper bounds",
    ),
    "propagate_device_config": (
        lambda given: _is_standard(given, "PropagateDeviceConfig") and not any(vars(given).values()),
        "only CPU memory is planned",
    ),
}


def check_backend_config(config: ExecutorchBackendConfig) -> None:
    for option, (is_harmless, reason) in _OBJECTS.items():
        given = getattr(config, option)
        for each in given.values() if isinstance(given, Mapping) else [given]:
            if each is not None and not is_harmless(each):
                refuse(f"{option}={getattr(each, 'name', type(each).__name__)}", reason)
    if config.external_mutable_weights:
        refuse("external_mutable_weights", "it does not compile programs for training")
