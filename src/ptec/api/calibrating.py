"""Compiling with samples: to calibrate on, and to measure what quantizing cost."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from ptec.api import cost
from ptec.api.model import Model, Samples
from ptec.api.pipeline import Settings
from ptec.api.program import Program
from ptec.api.samples import Calibration, calls_of, read
from ptec.backends.tiling.fitting import Tiler, tile
from ptec.errors import MemoryBudgetError, PtecError, PtecWarning
from ptec.ir import Function
from ptec.ir.copying import copied
from ptec.notes import LayerNote, Tiling
from ptec.ops.weight import on_threads
from ptec.passes import SCHEDULE
from ptec.passes.limits import refuse_absurd_sizes
from ptec.pte import writer
from ptec.quantization import plan, static
from ptec.quantization.auto import Auto
from ptec.recipes import Recipe
from ptec.runtime.session import Session
from ptec.target import Target

_STRIPS_SHARE = 1 / 3  # Of the memory without strips: a quarter for the codes, and some for one strip in float.
_STRIPS_SLACK = 1.25  # Nearer to the least memory, strips overlap too much.
_PADDING = 256  # The most that alignment and a wider form's description add to one weight.


@contextmanager
def reproducibly() -> Iterator[None]:
    """PyTorch's rounding depends on how it splits the work among threads, and some models draw random numbers."""
    with on_threads(1), torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        with torch.autocast("cpu", enabled=False):
            yield


@contextmanager
def unwarned() -> Iterator[None]:
    """For work that is done again."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PtecWarning)
        yield


def _lacking_samples(recipe: Recipe) -> PtecError:
    return PtecError(
        f'quantize="{recipe.name}" needs samples of real inputs, about 100. Give --calibrate a text file, a folder of '
        "images or clips, or .npz files. In Python, pass calibration=, an iterable of inputs."
    )


def _too_small(budget: int, least: int) -> PtecError:
    return PtecError(
        f"The model cannot fit a file of {budget:,} bytes. The smallest that it fits is {least:,}: "
        f"give --file-budget {least} or more."
    )


def _in_strips(function: Function, target: Target) -> list[Tiling]:
    """The portable kernels compute in float, so a whole layer at once would take the memory that codes are to save."""
    SCHEDULE.run(function, target)
    tiler = Tiler(function, on_kernels=True)
    return tile(function, target, tiler.plan(max(_STRIPS_SHARE * tiler.most_bytes, _STRIPS_SLACK * tiler.least_bytes)))


@dataclass(frozen=True)
class Compilation:
    imported: Callable[[], list[Function]]  # The model's methods, anew each time.
    built: Callable[[list[Function]], Program]
    settings: Settings
    is_selective: bool
    show: Callable[[str], None]

    @property
    def target(self) -> Target:
        return self.settings.target

    def _noted(self, functions: list[Function], layers: dict[str, list[LayerNote]]) -> Program:
        program = self.built(functions)
        for name, notes in (program._notes or {}).items():
            notes.layers = layers.get(name, [])
        return program

    def _fresh(self) -> list[Function]:
        with unwarned():
            return self.imported()

    def _prepared(self) -> list[Function]:
        functions = self._fresh()
        for function in functions:
            plan.prepare(function, self.target)
        return functions

    def _with_plan(self, chosen: plan.Plan) -> Program:
        functions = self._prepared()
        return self._noted(functions, {x.name: plan.apply(chosen, x, self.target) for x in functions})

    def _auto(self, functions: Sequence[Function], samples: Samples, scores: str | None, budget: int | None) -> Program:
        """`functions` still compute the float model afterwards."""
        for function in functions:
            plan.prepare(function, self.target)
        auto = Auto(functions, self.show)
        with unwarned():  # Whatever cannot compile or fit is refused before the long part.
            least = writer.file_size(self._with_plan(smallest := auto.smallest())._executable)
        if budget is not None and budget < least:
            raise _too_small(budget, least)
        spare = None if budget is None else max(0, budget - least - _PADDING * len(smallest))
        del smallest
        with reproducibly():
            self.show("Making samples")
            auto.measure(list(map(calls_of, samples.fitting())), scores)
        while True:
            with reproducibly():
                chosen = auto.rounded(auto.choose(spare))
            gc.collect()  # The tapes refer to each other, and hold a layer's inputs for every sample.
            program = self._with_plan(chosen)
            if budget is None or (size := writer.file_size(program._executable)) <= budget:
                return program
            if not spare:
                raise _too_small(budget, size)
            spare = max(0, spare - 2 * (size - budget))  # A weight that is used in two ways may be stored twice.

    def _static(self, samples: Samples) -> Program:
        functions, has_integers = self._fresh(), self.settings.backend.delegate is not None
        with reproducibly():
            fitting = list(map(calls_of, samples.fitting()))
            layers = static.quantize(functions, self.target, fitting, has_integers, self.show)
        if has_integers or self.is_selective:  # A selective build may lack the kernels that cut strips.
            return self._noted(functions, layers)
        with suppress(MemoryBudgetError):
            if program := self._in_usual_strips(list(map(copied, functions)), layers):
                return program
        return self._noted(functions, layers)

    def _in_usual_strips(self, functions: list[Function], layers: dict[str, list[LayerNote]]) -> Program | None:
        """None if they miss the memory budget, which then chooses its own."""
        tilings = {x.name: _in_strips(x, self.target) for x in functions}
        program = self._noted(functions, layers)
        for name, notes in (program._notes or {}).items():
            if notes.tilings:
                return None
            notes.tilings = tilings[name]
        return program

    def measured(self, model: Model, recipe: Recipe, calibration: Calibration | None, budget: int | None) -> Program:
        """Quantized, and with its error."""
        functions = self.imported()
        for function in functions:
            refuse_absurd_sizes(function)
        if not (samples := read(model, functions, calibration)):
            raise _lacking_samples(recipe)
        if recipe.name == "auto":
            program = self._auto(functions, samples, model._scores, budget)
        elif recipe.name == "static":
            program = self._static(samples)
        else:
            program = self.built(self._fresh())
        try:
            found = cost_of(program._open, functions, samples, model, self.show)
        except PtecError as error:  # The file may be sound, and need kernels that only the user's app has.
            warnings.warn(f"The error of quantizing was not measured. {error}", PtecWarning, stacklevel=3)
            return program
        program._cost = str(found)
        if found.is_ruinous:
            advice = 'Try quantize="int8", or "auto" with a larger file budget.'
            warnings.warn(f"Quantizing has changed the results greatly. {found}. {advice}", PtecWarning, stacklevel=3)
        return program


def cost_of(
    open_file: Callable[[], Session],
    functions: Sequence[Function],
    samples: Samples,
    model: Model,
    show: Callable[[str], None],
) -> cost.Cost:
    show("Making samples to measure the error on")
    with reproducibly():
        return cost.measure(open_file, functions, samples.held_out(), model._scores, show)
