"""The list of commands."""

from typing import Annotated

import typer

from ptec.cli import checking, compiling, inspecting, running
from ptec.cli.terminal import say

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        import importlib.metadata

        say(f"ptec {importlib.metadata.version('ptec')}")
        raise typer.Exit


@app.callback()
def _ptec(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile PyTorch models to .pte files for the ExecuTorch runtime."""


for command in (compiling.compile, running.run, checking.check, inspecting.inspect, inspecting.verify):
    app.command()(command)
