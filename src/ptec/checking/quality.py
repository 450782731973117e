"""For `check`: what quantizing cost, measured on the held-out samples as `compile` measures it."""

from collections.abc import Callable

from ptec import frontend
from ptec.api import calibrating, samples
from ptec.api.compiler import imported
from ptec.api.model import Model
from ptec.api.samples import Calibration
from ptec.frontend import Bounds
from ptec.recipes import Recipe
from ptec.runtime.session import Session
from ptec.target import Target


def cost_line(
    open_file: Callable[[], Session],
    model: Model,
    bounds: Bounds,
    recipe: Recipe | None,
    calibration: Calibration | None,
    show: Callable[[str], None] = lambda _step: None,
) -> str | None:
    """Nothing is calibrated. None if there is nothing to say."""
    if calibration is None and not (recipe and model._samples_in):
        is_due = recipe and recipe.calibrates
        return "To see the error on the held-out samples, repeat --calibrate (calibration=)." if is_due else None
    with frontend.exclusive(), calibrating.unwarned():
        functions = imported(model.methods, model, Target(), bounds)
        found = samples.read(model, functions, calibration)
        return found and str(calibrating.cost_of(open_file, functions, found, model, show))
