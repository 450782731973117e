"""The passes from imported functions to an executable."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from ptec.api.interfaces import warn_about_interfaces
from ptec.backends.backend import Backend
from ptec.backends.portable import LOWER
from ptec.emit import EmitOptions, emit
from ptec.ir import Function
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


def pipeline(settings: Settings) -> list[Pass]:
    quantizing = [Pass("quantize", partial(quantize, recipe=settings.recipe))] if settings.recipe else []
    return [
        Pass("settle weights", settle_weights),
        *quantizing,
        *OPTIMIZE,
        *settings.backend.passes,
        *LOWER,
        CHECK_SIZES,  # Again, since merging axes makes larger sizes.
    ]


def build(
    functions: dict[Function, Settings], listeners: Sequence[Listener] = ()
) -> tuple[Executable, dict[str, MethodNotes]]:
    for function in functions:  # Before any time is spent on another.
        refuse_absurd_sizes(function)
    note_special_states(list(functions))
    for function, settings in functions.items():
        runner.run(pipeline(settings), function, settings.target, listeners)
    executable, notes = emit([(function, settings.target, settings.emit) for function, settings in functions.items()])
    warn_about_interfaces(list(functions))
    return executable, notes
