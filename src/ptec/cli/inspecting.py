"""`ptec inspect` and `ptec verify`, which need no torch."""

import json
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ptec import files, report
from ptec.cli import options
from ptec.cli.terminal import say
from ptec.pte import external, reader
from ptec.pte.text import count_text, printable
from ptec.target import RELEASES, Target, find, selective


def inspect(
    file: options.File,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for scripts.")] = False,
    html: Annotated[Path | None, Option(metavar="PAGE", help="Write a web page that shows the memory plan.")] = None,
) -> None:
    """Show a file's methods, memory, contents and kernels."""
    options.require_writable({"--html": html}, [file])
    executable = reader.read(file)
    if html:
        with files.atomic_write(html) as page:
            page.write(report.html(executable, name=file.name).encode(errors="replace"))
    if as_json:
        say(json.dumps(report.describe(executable, name=str(file)), indent=2))
    else:
        say(f"Wrote {html}" if html else report.text(executable, name=str(file)))


def verify(
    file: options.File,
    runtime: options.Release = RELEASES[0],
    operators: options.Operators = None,
    weights: options.Weights = None,
) -> None:
    """Look for faults in a file and its weights, without running it."""
    from ptec.analysis.verify import verify as find_faults
    from ptec.analysis.verify import verify_weights
    from ptec.runtime.weights import weights_to_verify

    target = Target(runtime, selective.read_operators(operators) if operators else None)
    if files.describe(file) == files.PTD:
        findings, own = verify_weights(external.read(file)), []
    else:
        executable = reader.read(file)
        findings = find_faults(executable, target, weights_to_verify(executable, file, weights, say))
        own = [name for name in executable.operators if find(name) is None]
    for finding in findings:
        say(printable(str(finding)))
    if own and not findings:
        say(printable(f"Not checked, and for the app to register: {', '.join(own)}"))
    say(f"{file}: {count_text(len(findings), 'fault') if findings else 'no faults'} found for {target}")
    raise Exit(1 if findings else 0)
