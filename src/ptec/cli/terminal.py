"""Everything that the command prints. A model or a file chooses much of it, so none is markup or terminal control."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ptec.pte.text import printable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # All but tab and newline.


def safe(text: str) -> str:
    return _CONTROL.sub(lambda control: printable(control[0]), text)


def say(text: str = "", end: str = "\n") -> None:
    print(safe(text), end=end, flush=True)


def complain(kind: str, text: str) -> None:
    print(f"{kind}: {safe(text)}", file=sys.stderr, flush=True)


@contextmanager
def progress(first: str) -> Iterator[Callable[[str], None]]:
    """On a terminal, a line that shows the current step and goes away afterwards. Gives the way to name the next."""
    if not sys.stderr.isatty():
        yield lambda _step: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    # A descriptor of its own, since stderr is diverted while the runtime runs.
    with open(os.dup(sys.stderr.fileno()), "w", errors="replace") as stream:
        console = Console(file=stream, soft_wrap=True, markup=False, highlight=False)
        with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as display:
            task = display.add_task(printable(first))
            yield lambda step: display.update(task, description=printable(step))
