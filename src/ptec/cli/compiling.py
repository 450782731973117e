"""`ptec compile`."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from ptec import files, report
from ptec.cli import options
from ptec.cli.terminal import complain, progress, say
from ptec.errors import PtecError
from ptec.recipes import check_options, recipe_named
from ptec.target import RELEASES, Target, selective

_LOGGED_SECONDS = 30


def compile(
    source: options.Source,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .pte file to write.")],
    backend: Annotated[Literal["xnnpack", "portable"], Option(help="portable uses no delegate.")] = "xnnpack",
    bound: options.Bound = None,
    quantize: options.Quantize = None,
    file_budget: Annotated[str | None, Option(metavar="SIZE", help="With auto, the largest file, as in 87MB.")] = None,
    calibrate: options.Calibrate = None,
    max_length: options.MaxLength = None,
    task: options.Task = None,
    max_batch: options.MaxBatch = None,
    cache: options.Cache = None,
    trust_remote_code: options.TrustRemoteCode = False,
    weights: Annotated[Path | None, Option(metavar="FILE.ptd", help="Write the weights to this file.")] = None,
    page: Annotated[Path | None, Option("--report", metavar="PAGE", help="Write a report as a web page.")] = None,
    no_guards: Annotated[bool, Option("--no-guards", help="Leave out the checks of sizes and assertions.")] = False,
    runtime: options.Release = RELEASES[0],
    operators: options.Operators = None,
    write_operators: Annotated[Path | None, Option(metavar="FILE", help="List the operators that are used.")] = None,
    alignment: Annotated[int, Option(metavar="BYTES", help="The alignment of tensors in planned memory.")] = 16,
    unplanned: Annotated[
        list[str] | None, Option(metavar="inputs|outputs|buffers", help="Let the app provide these. Can be repeated.")
    ] = None,
    memory_budget: Annotated[str | None, Option(metavar="SIZE", help="Most planned memory, as in 256KiB.")] = None,
) -> None:
    """Compile a model to a .pte file."""
    started = time.monotonic()
    outputs = {"--output": output, "--weights": weights, "--report": page, "--write-operators": write_operators}
    options.require_writable(outputs, [options.source_file(source), operators, calibrate])
    _refuse_to_replace_models(outputs)
    _refuse_to_write_among(calibrate, outputs)
    settings: dict[str, Any] = {
        "backend": backend,
        "quantize": quantize,
        "calibration": options.existing(calibrate),
        "file_budget": options.parse_bytes(file_budget),
        "bounds": options.parse_bounds(bound),
        "guards": not no_guards,
        "runtime": Target(runtime).release,
        "operators": selective.read_operators(operators) if operators else None,
        "alignment": alignment,
        "unplanned": [kind for kinds in unplanned or () for kind in kinds.split(",")],
        "memory_budget": options.parse_bytes(memory_budget),
    }
    check_options(recipe_named(quantize), calibrate is not None, settings["file_budget"])
    with progress(f"Loading {source}") as show:
        from ptec.api import compiler
        from ptec.cli import sources

        cache_kind = options.cache_for(source, cache, quantize)
        model = sources.load(source, max_length, trust_remote_code, task=task, max_batch=max_batch, cache=cache_kind)
        show("Importing the graph")
        program = compiler.compile(
            model,
            _listeners=[lambda done, function: show(f"Compiling {function.name}, after: {done}")],
            _show=_also_logged(show),
            _tells_cost=True,
            **settings,
        )
        show(f"Writing {output}")
        with files.together():
            if page:
                _write_text(page, report.html(program._executable, program._notes, name=output.name))
            if write_operators:
                _write_text(write_operators, selective.operator_list(program.operators) + "\n")
            companions = program._save(output, weights)
    written = ", ".join(str(path) for path in (*outputs.values(), *companions) if path)
    say(f"{program}\nWrote {written} in {time.monotonic() - started:.1f} s")


def _also_logged(show: Callable[[str], None]) -> Callable[[str], None]:
    """Calibration takes minutes, so where there is no terminal to show its step, a line tells it now and then."""
    last = time.monotonic()

    def log(step: str) -> None:
        nonlocal last
        if time.monotonic() - last > _LOGGED_SECONDS:
            last = time.monotonic()
            complain("progress", step)

    return show if sys.stderr.isatty() else log


def _write_text(path: Path, text: str) -> None:
    with files.atomic_write(path) as file:
        file.write(text.encode(errors="replace"))


def _refuse_to_replace_models(outputs: dict[str, Path | None]) -> None:
    """The source may read other files than itself."""
    for flag, path in outputs.items():
        if path and path.is_file() and (files.suffix(path) == ".py" or files.describe(path) == files.PT2):
            raise PtecError(f"{flag} {path} would overwrite a model's source. Choose another name.")


def _refuse_to_write_among(samples: Path | None, outputs: dict[str, Path | None]) -> None:
    """It would replace a sample, or be read as one the next time."""
    if not samples or not samples.is_dir():
        return
    for flag, path in outputs.items():
        if path and any(map(samples.samefile, path.parent.resolve().joinpath(path.name).parents)):
            raise PtecError(f"{flag} {path} is in {samples}, whose files are inputs of this command. Write elsewhere.")
