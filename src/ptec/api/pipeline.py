"""The passes from imported functions to an executable."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from ptec.api.budget import Fitter, Lowered
from ptec.api.interfaces import warn_about_interfaces
from ptec.backends.backend import Backend
from ptec.backends.portable import LOWER
from ptec.emit import EmitOptions, emit
from ptec.emit.arenas import OverBudgetError
from ptec.ir import Function
from ptec.ir.garbage import collector_paused
from ptec.notes import MethodNotes
from ptec.passes import CHECK_SIZES, OPTIMIZE, Pass, runner
from ptec.passes.contents import note_special_states
from ptec.passes.limits import refuse_absurd_sizes
from ptec.passes.runner import Listener
from ptec.pte.model import Executable
from ptec.quantization.weights import quantize, settle_weights
from ptec.recipes import Recipe
from ptec.target import Target


@dataclass(frozen=True)
class Settings:
    """For one method."""

    backend: Backend
    target: Target = field(default_factory=Target)
    emit: EmitOptions = field(default_factory=EmitOptions)
    recipe: Recipe | None = None


def _lowering(settings: Settings) -> list[Pass]:
    return [*settings.backend.passes, *LOWER, CHECK_SIZES]  # Sizes again, since merging axes makes larger ones.


def pipeline(settings: Settings, fitters: dict[str, Fitter]) -> list[Pass]:
    """A method that has a budget adds itself to `fitters`, in case it misses."""

    def keep_copy(function: Function, target: Target) -> None:
        fitters[function.name] = Fitter(
            function, _lowering(settings), target, settings.emit, not settings.backend.delegate
        )

    quantizing = [Pass("quantize", partial(quantize, recipe=settings.recipe))] if settings.recipe else []
    keeping = [] if settings.emit.memory_budget is None else [Pass("keep a copy to tile", keep_copy)]
    return [Pass("settle weights", settle_weights), *quantizing, *OPTIMIZE, *keeping, *_lowering(settings)]


def _emit_within_budgets(
    functions: dict[Function, Settings], fitters: dict[str, Fitter], listeners: Sequence[Listener]
) -> tuple[Executable, dict[str, MethodNotes]]:
    """Each fitter is used once, and then all methods are emitted again."""
    lowered: dict[str, Lowered] = {function.name: (function, []) for function in functions}
    while True:
        try:
            executable, notes = emit([(lowered[x.name][0], own.target, own.emit) for x, own in functions.items()])
            break
        except OverBudgetError as miss:
            fitter = fitters.pop(miss.method)
            lowered[miss.method] = fitter.after(miss, listeners, has_others=bool(fitters))
    for method in executable.methods:
        if method.name in fitters:
            fitters[method.name].warn_if_workspace_exceeds(method)
    for name, (_, tilings) in lowered.items():
        notes[name].tilings = tilings
    return executable, notes


@collector_paused()
def build(
    functions: dict[Function, Settings], listeners: Sequence[Listener] = ()
) -> tuple[Executable, dict[str, MethodNotes]]:
    for function in functions:  # Before any time is spent on another.
        refuse_absurd_sizes(function)
    note_special_states(list(functions))
    fitters: dict[str, Fitter] = {}
    for function, settings in functions.items():
        runner.run(pipeline(settings, fitters), function, settings.target, listeners)
    built = _emit_within_budgets(functions, fitters, listeners)
    warn_about_interfaces(list(functions))
    return built
