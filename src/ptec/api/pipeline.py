"""The stages from imported functions to an executable."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ptec import passes
from ptec.api.interfaces import warn_about_interfaces
from ptec.backends import portable, xnnpack
from ptec.emit import EmitOptions, emit
from ptec.emit.limits import refuse_absurd_sizes
from ptec.ir import Function
from ptec.passes.quantize import quantize, settle_weights
from ptec.pte.model import Executable
from ptec.pte.notes import Fallback, MethodNotes
from ptec.target import Target

# Told of each stage as it ends: for showing progress, and for verifying the IR.
Observer = Callable[[str, Function], None]


@dataclass(frozen=True)
class Settings:
    use_xnnpack: bool = True
    target: Target = field(default_factory=Target)
    emit: EmitOptions = field(default_factory=EmitOptions)
    observer: Observer = lambda _stage, _function: None
    quantize: str | None = None


def _lower(function: Function, settings: Settings) -> list[Fallback]:
    target, observe = settings.target, settings.observer
    observe("import", function)
    settle_weights(function, target)
    if settings.quantize:
        quantize(function, target, settings.quantize)
    passes.optimize(function, target)
    observe("optimize", function)
    (xnnpack if settings.use_xnnpack else portable).prepare(function, target)
    if settings.use_xnnpack:
        xnnpack.use_integer_kernels(function, target)
    passes.schedule(function)
    observe("prepare", function)
    refuse_absurd_sizes(function)  # Again, since merging axes makes larger sizes.
    fallbacks = xnnpack.delegate(function, target) if settings.use_xnnpack else []
    observe("delegate", function)
    portable.lower(function, target)
    observe("lower", function)
    refuse_absurd_sizes(function)
    return fallbacks


def build(functions: dict[Function, Settings]) -> tuple[Executable, dict[str, MethodNotes]]:
    for function in functions:
        refuse_absurd_sizes(function)
    fallbacks = [_lower(function, settings) for function, settings in functions.items()]
    executable, notes = emit([(function, settings.target, settings.emit) for function, settings in functions.items()])
    for function, own in zip(functions, fallbacks, strict=True):
        notes[function.name].fallbacks = own
    warn_about_interfaces(list(functions))
    return executable, notes
