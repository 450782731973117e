"""The list of commands."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ptec.cli.terminal import say

_MODULES = {
    "compile": "compiling",
    "run": "running",
    "check": "checking",
    "inspect": "inspecting",
    "verify": "inspecting",
    "setup-arm": "emulating",
}


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"ptec {version('ptec')}")
        raise typer.Exit


def _ptec(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile PyTorch models to .pte files for the ExecuTorch runtime."""


def application(arguments: Sequence[str]) -> typer.Typer:
    """With only the command that is named, if one is: setting up the others would delay `inspect` by a third."""
    app = typer.Typer(
        callback=_ptec,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in [name for name in arguments[:1] if name in _MODULES] or _MODULES:
        module = importlib.import_module(f"ptec.cli.{_MODULES[name]}")
        app.command(name)(getattr(module, name.replace("-", "_")))
    return app


def run(arguments: Sequence[str]) -> None:
    """A plain `inspect` is called directly, since Typer takes longer to prepare its checks than that takes to run."""
    match arguments:
        case ["inspect", file] | ["inspect", file, "--json"] if file and not file.startswith("-"):
            inspecting = importlib.import_module("ptec.cli.inspecting")
            inspecting.inspect(Path(file), as_json="--json" in arguments)
        case _:
            application(arguments)(list(arguments), prog_name="ptec")
