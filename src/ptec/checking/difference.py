"""Whether two results agree."""

from typing import Any, NamedTuple

import torch

from ptec.api.model import Model
from ptec.checking.eager import Result
from ptec.recipes import Recipe
from ptec.runtime.inputs import type_text

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-4
_ROUNDING_ERROR = 0.05
# An activation that rounds the other way changes many in the next layer, so in a deep model even two eager runs that
# add in a different order end up about a tenth apart.
_DEEP_ROUNDING_ERROR = 0.2
_SMALLEST_SCALE = 0.1  # Under this, a result may be only what rounding left of larger numbers that cancel.
_MASKED = 1e9  # Magnitudes from here on stand for infinity, and would hide every error if they set the scale.


class Difference(NamedTuple):
    error: float = 0.0  # The largest, as a share of the result's scale.
    problem: str = ""  # Empty if the two agree.


def quantized_tolerance(model: Model, recipe: Recipe | None) -> tuple[float, str] | None:
    """The tolerance for a quantized model, and why it needs one."""
    rounding = "an activation that is rounded to an integer may fall either way"
    if recipe and model._trials and not recipe.calibrates:  # They come from a quantized model.
        return _DEEP_ROUNDING_ERROR, rounding
    if recipe:
        return recipe.tolerance, "the file is quantized, and the reference is the float model"
    if model._rounding:
        return model._rounding
    targets = {str(node.target) for program in model.methods.values() for node in program.graph.nodes}
    return (_ROUNDING_ERROR, rounding) if any(".quantize_" in target for target in targets) else None


def _floats(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> tuple[torch.Tensor, float]:
    wide = torch.promote_types(want.dtype, torch.float32)
    got, want = got.to(wide), want.to(wide)
    size = want.abs().nan_to_num(0, 0, 0)
    scale = max(_SMALLEST_SCALE, size.where(size < _MASKED, 0).max().item())
    same = (got == want) | (got.isnan() & want.isnan())
    errors = ((got - want).abs() / size.clamp(min=scale)).nan_to_num(torch.inf, torch.inf).where(~same, 0)
    return errors.where(errors > tolerance, 0), errors.max().item()


def difference(got: Any, want: Any, tolerance: float | None) -> Difference:
    """Floats may differ by `tolerance` times the largest magnitude in `want`. Everything else must be equal."""
    if isinstance(got, float) and isinstance(want, float):
        got, want = (torch.tensor(number, dtype=torch.float64) for number in (got, want))
    if type_text(got) != type_text(want):
        return Difference(torch.inf, f"is {type_text(got)}, but {type_text(want)} in eager")
    if not isinstance(want, torch.Tensor) or not want.numel():
        return Difference()
    if want.is_floating_point() or want.is_complex():
        wrong, error = _floats(got, want, _TOLERANCES.get(want.dtype, _TOLERANCE) if tolerance is None else tolerance)
    else:
        wrong, error = (got != want).byte(), 0.0
    if not wrong.any():
        return Difference(error)
    worst = tuple(int(index) for index in torch.unravel_index(wrong.argmax(), want.shape))
    ours, theirs = (f"{x:.7g}" if isinstance(x, float) else x for x in (got[worst].item(), want[worst].item()))
    count = f"{wrong.count_nonzero():,} of {want.numel():,}"
    return Difference(error, f"differs in {count} elements: {list(worst)} is {ours}, but {theirs} in eager")


def result_difference(got: Result, want: Result, tolerance: float | None) -> Difference:
    """The first output or written input that differs, or else the largest error."""
    if len(got.outputs) != len(want.outputs):
        return Difference(torch.inf, f"the number of outputs is {len(got.outputs)}, but {len(want.outputs)} in eager")
    largest = 0.0
    for label, ours, theirs in zip(("output {}", "after the call, input {}"), got, want, strict=True):
        for position, pair in enumerate(zip(ours, theirs, strict=True)):
            found = difference(pair[0], pair[1], tolerance)
            if found.problem:
                return Difference(found.error, f"{label.format(position)} {found.problem}")
            largest = max(largest, found.error)
    return Difference(largest)
