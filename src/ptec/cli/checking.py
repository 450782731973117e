"""`ptec check`."""

from typing import Annotated

from typer import Exit, Option

from ptec.cli import options
from ptec.cli.terminal import progress, say
from ptec.pte import reader
from ptec.recipes import recipe_named
from ptec.runtime import emulator


def check(
    file: options.File,
    source: options.Source,
    tolerance: Annotated[
        float | None,
        Option(metavar="SHARE", min=0, max=1, help="The error allowed, as a share of a result's largest magnitude."),
    ] = None,
    bound: options.Bound = None,
    quantize: options.Quantize = None,
    calibrate: options.Calibrate = None,
    max_length: options.MaxLength = None,
    task: options.Task = None,
    max_batch: options.MaxBatch = None,
    cache: options.Cache = None,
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
    options.existing(calibrate)
    if cpu is not None:
        emulator.require()
    with progress(f"Loading {source}") as show:
        from ptec.checking.quality import cost_line
        from ptec.checking.verdict import judge
        from ptec.cli import sources
        from ptec.runtime.emulated import EmulatedSession
        from ptec.runtime.session import Session

        def open_file() -> Session:
            return Session(file, weights) if cpu is None else EmulatedSession(file, weights, cpu=cpu)

        session = open_file()
        model = sources.load(
            source, max_length, trust_remote_code, like=file, task=task, max_batch=max_batch, cache=cache
        )
        recipe = recipe_named(quantize)
        if not judge(session, model, tolerance, bounds, recipe, source=source, cpu=cpu, say=say, show_step=show):
            raise Exit(1)
        del session
        is_too_slow = cpu is not None and calibrate is None  # Hundreds of tokens on an emulated core.
        if not is_too_slow and (cost := cost_line(open_file, model, bounds, recipe, calibrate, show)):
            say(cost)
