"""`ptec check`."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ptec.cli import options
from ptec.cli.terminal import progress, say
from ptec.errors import PtecError
from ptec.pte import reader
from ptec.pte.text import count_text, printable

if TYPE_CHECKING:
    from ptec.check import Outcome


def _line(outcome: "Outcome") -> str:
    from ptec.runtime.inputs import type_text

    call = f"{outcome.call.method}({', '.join(map(type_text, outcome.call.inputs))})"
    return printable(f"{outcome.verdict.value:8}{outcome.label:10}{call}: {outcome.detail}")


def check(
    file: options.File,
    source: options.Source,
    tolerance: Annotated[
        float | None,
        Option(metavar="SHARE", min=0, help="The error allowed, as a share of a result's largest magnitude."),
    ] = None,
    bound: options.Bound = None,
    quantize: options.Quantize = None,
    max_length: options.MaxLength = None,
    trust_remote_code: options.TrustRemoteCode = False,
    weights: options.Weights = None,
) -> None:
    """Compare a file with its source, at the smallest, a middle and the largest shapes."""
    bounds = options.parse_bounds(bound)
    reader.read(file)  # A bad file is refused before the slow imports.
    with progress(f"Loading {source}") as show:
        from ptec.check import Verdict, compare, explain
        from ptec.cli import sources
        from ptec.runtime.session import Session

        session = Session(file, weights)
        model = sources.load(source, quantize, max_length, trust_remote_code).model
        show("Comparing")
        calls, skipped = [], 0
        for outcome in compare(session, model, bounds, tolerance):
            if outcome.call.method in model.programs or outcome.verdict is Verdict.DIFFERS:
                say(_line(outcome))
            if outcome.verdict is Verdict.SKIPPED:
                skipped += 1
            elif outcome.call.method in model.programs:
                calls.append(outcome.call)
            if outcome.verdict is Verdict.DIFFERS:
                if outcome.call.method in model.programs.keys() & session.methods.keys():
                    show("Looking for the cause")
                    say(explain(session, model, calls, bounds, tolerance))
                say(f"{file} does not match {source}")
                raise Exit(1)
    if untested := model.programs.keys() - {call.method for call in calls}:
        raise PtecError(f"Nothing was compared for {min(untested)}: the model fails on every input that was tried.")
    notes = [f"{skipped} skipped"] * bool(skipped)
    notes += [
        f"{name} is not in the source" for name in session.methods if name not in model.programs | model.constants
    ]
    say(f"{file} matches {source} in {count_text(len(calls), 'call')}" + "".join(f"; {note}" for note in notes))
