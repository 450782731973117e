"""`ptec.check`, and the work of the command of that name."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ptec.api.compiler import checked_bounds
from ptec.api.model import FORMS, Model
from ptec.api.program import Program
from ptec.api.samples import Calibration
from ptec.checking.comparison import Outcome, compare
from ptec.checking.difference import quantized_tolerance
from ptec.checking.locating import explain
from ptec.checking.quality import cost_line
from ptec.checking.reaching import Reach
from ptec.errors import PtecError
from ptec.frontend import Bounds
from ptec.pte.text import count_text, printable
from ptec.recipes import Recipe, recipe_named
from ptec.runtime.inputs import call_text
from ptec.runtime.session import Session


@dataclass(frozen=True)
class Verdict:
    """True if it `matches`. Printing it gives each call, and the cause of a difference."""

    matches: bool
    _lines: list[str]

    def __bool__(self) -> bool:
        return self.matches

    def __repr__(self) -> str:
        return "\n".join(self._lines)


def _until_a_difference(outcomes: Iterable[Outcome], say: Callable[[str], None]) -> list[Outcome]:
    """Tells each outcome as it comes. After a difference the state may differ too, so later ones would say little."""
    seen = []
    for outcome in outcomes:
        seen.append(outcome)
        if outcome.differs or outcome.label != "constant":
            say(printable(f"{outcome.word:8}{outcome.label:10}{call_text(*outcome.call)}: {outcome.detail}"))
        if outcome.differs:
            break
    return seen


def judge(
    session: Session,
    model: Model,
    tolerance: float | None,
    bounds: Bounds,
    recipe: Recipe | None,
    *,
    source: str,
    cpu: str | None,
    say: Callable[[str], None],
    show_step: Callable[[str], None] = lambda _step: None,
) -> bool:
    """Whether the two match. `source` and `cpu` are for the last line that is said."""
    if tolerance is not None and not 0 <= tolerance <= 1:
        raise PtecError(f"The tolerance is a share from 0 to 1, not {tolerance}.")
    if tolerance is None and (loosened := quantized_tolerance(model, recipe)):
        tolerance, reason = loosened
        say(f"The tolerance is {tolerance}, since {reason}.")
    against = f"{source} on {cpu}" if cpu else source
    show_step("Comparing")
    reach = Reach(model, shares_state=session.shares_state)
    outcomes = _until_a_difference(compare(session, model, bounds, tolerance, recipe, reach), say)
    calls = [outcome.call for outcome in outcomes if outcome.was_run and outcome.call.method in model.methods]
    if outcomes and outcomes[-1].differs:
        calibrates = recipe and recipe.calibrates  # Explaining compiles again, which would take minutes.
        if calls and calls[-1] is outcomes[-1].call and not calibrates:
            show_step("Looking for the cause")
            say(explain(session, model, calls, bounds, tolerance, recipe))
        say(f"{session.name} does not match {against}")
        return False
    if untested := model.methods.keys() - {call.method for call in calls}:
        raise PtecError(f"Nothing was compared for {min(untested)}: the model fails on every input that was tried.")
    remarks = [f"{session.name} matches {against} in {count_text(len(calls), 'call')}"]
    if skipped := sum(not outcome.was_run for outcome in outcomes):
        remarks.append(f"{skipped} skipped")
    if untaken := reach.never_taken():
        say("No call took these ways through the model, so they were not compared:")
        for sentence in untaken:
            say(printable(f"  {sentence}."))
        remarks.append(f"{count_text(len(untaken), 'way')} not taken")
    extra = session.methods.keys() - model.methods.keys() - model.constants.keys()
    remarks += [f"{name} is not in the source" for name in sorted(extra)]
    say("; ".join(remarks))
    return True


def check(
    program: Program,
    model: Any,
    *,
    tolerance: float | None = None,
    bounds: Bounds | None = None,
    quantize: str | None = None,
    calibration: Calibration | None = None,
    cpu: str | None = None,
) -> Verdict:
    """Compares a program with its model, from small shapes to large. The state of neither is changed.

    Args:
        model: A `Model`, or the `methods` of one.
        tolerance: The error allowed, as a share of a result's largest magnitude.
        bounds: With `quantize`, as they were given to `compile`.
        calibration: As it was given to `compile`, to also measure the error on the held-out samples.
        cpu: The emulated Arm core to run on, such as "cortex-a53".
    """
    if not isinstance(program, Program):
        raise PtecError(f"Cannot check a {type(program).__name__}. Give what ptec.compile or ptec.load returns.")
    if isinstance(model, torch.nn.Module):
        raise PtecError(f"A module needs example inputs. Give {FORMS}.")
    checked, recipe = checked_bounds(bounds), recipe_named(quantize)
    model = model if isinstance(model, Model) else Model(model)
    lines: list[str] = []
    matches = judge(
        program._open(cpu), model, tolerance, checked, recipe, source="the model", cpu=cpu, say=lines.append
    )
    if matches and (calibration is not None or (recipe and recipe.calibrates)):
        lines += filter(None, [cost_line(partial(program._open, cpu), model, checked, recipe, calibration)])
    return Verdict(matches, lines)
