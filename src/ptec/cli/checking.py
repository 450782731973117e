"""`ptec check`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ptec.cli import options
from ptec.cli.terminal import progress, say
from ptec.errors import PtecError
from ptec.pte import reader
from ptec.pte.text import count_text, printable
from ptec.runtime import emulator

if TYPE_CHECKING:
    from ptec.checking import Outcome


def _until_a_difference(outcomes: Iterable["Outcome"]) -> list["Outcome"]:
    """Shows each outcome as it comes. After a difference the state may differ too, so later ones would say little."""
    from ptec.runtime.inputs import call_text

    seen = []
    for outcome in outcomes:
        seen.append(outcome)
        verdict = "DIFFERS" if outcome.differs else "ok" if outcome.was_run else "skipped"
        if outcome.differs or outcome.label != "constant":
            say(printable(f"{verdict:8}{outcome.label:10}{call_text(*outcome.call)}: {outcome.detail}"))
        if outcome.differs:
            break
    return seen


def check(
    file: options.File,
    source: options.Source,
    tolerance: Annotated[
        float | None,
        Option(metavar="SHARE", min=0, max=1, help="The error allowed, as a share of a result's largest magnitude."),
    ] = None,
    bound: options.Bound = None,
    quantize: options.Quantize = None,
    max_length: options.MaxLength = None,
    trust_remote_code: options.TrustRemoteCode = False,
    weights: options.Weights = None,
    cpu: Annotated[
        str | None,
        Option(metavar="CORE", help="Run on this emulated Arm core, such as cortex-a53, with a phone's options."),
    ] = None,
) -> None:
    """Compare a file with its source, from small shapes to large."""
    bounds = options.parse_bounds(bound)
    reader.read(file)  # A bad file is refused before the slow imports.
    if cpu is not None:
        emulator.require()
    where = f" on {cpu}" if cpu else ""
    with progress(f"Loading {source}") as show:
        from ptec.checking import compare, explain, quantized_tolerance
        from ptec.cli import sources
        from ptec.runtime.emulated import EmulatedSession
        from ptec.runtime.session import Session

        session = Session(file, weights) if cpu is None else EmulatedSession(file, weights, cpu=cpu)
        model = sources.load(source, quantize, max_length, trust_remote_code).model
        if tolerance is None and (loosened := quantized_tolerance(model)):
            tolerance, reason = loosened
            say(f"The tolerance is {tolerance}, since {reason}.")
        show("Comparing")
        outcomes = _until_a_difference(compare(session, model, bounds, tolerance))
        calls = [outcome.call for outcome in outcomes if outcome.was_run and outcome.call.method in model.programs]
        if outcomes and outcomes[-1].differs:
            if calls and calls[-1] is outcomes[-1].call:
                show("Looking for the cause")
                say(explain(session, model, calls, bounds, tolerance))
            say(f"{file} does not match {source}{where}")
            raise Exit(1)
    if untested := model.programs.keys() - {call.method for call in calls}:
        raise PtecError(f"Nothing was compared for {min(untested)}: the model fails on every input that was tried.")
    skipped = sum(not outcome.was_run for outcome in outcomes)
    extra = sorted(session.methods.keys() - model.programs.keys() - model.constants.keys())
    notes = [f"{skipped} skipped"] * bool(skipped) + [f"{name} is not in the source" for name in extra]
    say("; ".join([f"{file} matches {source}{where} in {count_text(len(calls), 'call')}", *notes]))
