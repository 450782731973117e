"""Turning PyTorch's errors into ones that name the model's line and the fix."""

import re
import traceback

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ptec.errors import ExportError, ShapeError
from ptec.frontend.capture.patches.constraints import least_size_advice
from ptec.frontend.capture.patches.tracing import users_line


def _is_about_dims(error: Exception) -> bool:
    return any(words in str(error) for words in ("Constraints violated", "dynamic_shapes", "user-specified dim hint"))


def explained(error: Exception, size_lines: dict[str, str]) -> ExportError | ShapeError:
    if least_size := least_size_advice(error):
        return ShapeError(least_size)
    summary = str(error).split("\n\n")[0].replace(' For more information, run with TORCH_LOGS="+dynamic".', "").strip()
    if _is_about_dims(error) and re.search(r"constant \([01]\)|0/1 specialized", summary):
        return ShapeError(f"PyTorch takes sizes 0 and 1 for fixed. Give the example a size of at least 2.\n{summary}")
    if _is_about_dims(error) and size_lines:
        equalities = {guard: line for guard, line in size_lines.items() if "==" in guard} or size_lines
        causes = [f"  {line} needs {guard}" for guard, line in list(equalities.items())[:8]]
        return ShapeError("\n".join(["A size that was declared dynamic cannot stay so:", *causes, summary]))
    line = users_line(traceback.extract_tb(error.__traceback__))
    advice = ""
    if isinstance(error, GuardOnDataDependentSymNode):
        advice = "\nPython code depends on a tensor's values. Use torch.cond, or state the fact with torch._check."
    place = f" at {line}" if line else ""
    return ExportError(f"PyTorch cannot export the model{place}: {type(error).__name__}: {summary}{advice}")
