"""Finding the `.ptd` file that a program needs. The runtime's own complaint about a wrong one names only a hash."""

from collections.abc import Callable
from pathlib import Path

from ptec import files
from ptec.errors import BadFileError
from ptec.pte import external
from ptec.pte.delegates import Interfaces
from ptec.pte.model import Executable


def _fault(path: Path, needed: set[str | None]) -> str:
    if (kind := files.describe(path)) != files.PTD:
        return f"it is {kind}"
    try:
        return "" if needed <= external.read(path).keys() else "it was written for another program"
    except BadFileError:
        return "it is cut short or corrupted"


def weights_file(executable: Executable, program: Path, given: files.StrPath | None) -> Path | None:
    """The one given, or else the one beside the program, if it needs any."""
    needed = external.keys(executable, Interfaces())
    if given is None and not needed:
        return None
    path = program.with_suffix(".ptd") if given is None else Path(given)
    if fault := _fault(path, needed):
        raise BadFileError(
            f"Cannot read {path} as the weights of {program}: {fault}. Put them there, or name them with --weights."
        )
    return path


def weights_to_verify(
    executable: Executable, program: Path, given: Path | None, tell: Callable[[str], None]
) -> dict[str, external.Entry]:
    """A program can be verified without its weights, which is then told."""
    if given is None and not program.with_suffix(".ptd").exists():
        if external.keys(executable, Interfaces()):
            tell("Not checked: the weights in its .ptd file. Put that file beside it, or name it with --weights.")
        return {}
    path = weights_file(executable, program, given)
    return external.read(path) if path else {}
