"""Finding the `.ptd` file that a program needs. The runtime's own complaint about a wrong one names only a hash."""

import mmap
from pathlib import Path

from ptec import files, flatbuffer
from ptec.errors import BadFileError
from ptec.pte import external, schema
from ptec.pte.delegates import Interfaces
from ptec.pte.model import Executable


def _stored_keys(path: Path) -> set[str]:
    """Raises MalformedError if the file is not whole."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        header = contents[schema.HEADER_OFFSET : schema.HEADER_OFFSET + schema.PTD_HEADER.size]
        *_, start, size = schema.PTD_HEADER.unpack(header.ljust(schema.PTD_HEADER.size, b"\xff"))
        if size and start + size > len(contents):
            raise flatbuffer.MalformedError
        return {entry["key"] for entry in flatbuffer.parse(schema.FLAT_TENSOR, contents)["named_data"] or ()}


def _fault(path: Path, needed: set[str | None]) -> str:
    if (kind := files.describe(path)) != files.PTD:
        return f"it is {kind}"
    try:
        return "" if needed <= _stored_keys(path) else "it was written for another program"
    except flatbuffer.MalformedError:
        return "it is cut short or corrupted"


def weights_file(executable: Executable, program: Path, given: files.StrPath | None) -> Path | None:
    """The one given, or else the one beside the program, if it needs any."""
    needed = external.keys(executable, Interfaces())
    if given is None and not needed:
        return None
    path = program.with_suffix(".ptd") if given is None else Path(given)
    if fault := _fault(path, needed):
        raise BadFileError(
            f"Cannot read {path} as the weights of {program}: {fault}. Name the right file with --weights."
        )
    return path
