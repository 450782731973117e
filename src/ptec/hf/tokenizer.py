"""The tokenizer's file, which goes beside the program."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ptec import files
from ptec.errors import BadFileError
from ptec.files import StrPath
from ptec.hf import metadata


def path_beside(program: StrPath) -> Path:
    """Named after the program, so that one folder can hold several models, or the model's own tokenizer.json."""
    return Path(os.fspath(program).removesuffix(".pte") + ".tokenizer.json")


def digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _is_replaceable(path: Path, contents: bytes, program: StrPath) -> bool:
    """Nothing is lost if the file is the same, or was saved with the program that is being replaced."""
    try:
        old = path.read_bytes() if path.is_file() else None
        return old == contents or (
            old is not None and metadata.read(program)[metadata.TOKENIZER_DIGEST] == [digest(old)]
        )
    except (OSError, BadFileError, KeyError):
        return False


@contextmanager
def saving(tokenizer_json: str, program: StrPath) -> Iterator[Path | None]:
    if not os.path.isdir(os.path.dirname(program) or ".") or (os.path.exists(program) and not os.path.isfile(program)):
        yield None  # A device or pipe has no place beside it. Saving the program reports any other such path.
        return
    path, contents = path_beside(program), tokenizer_json.encode()
    if os.path.lexists(path) and not _is_replaceable(path, contents, program):
        raise BadFileError(f"Cannot save the tokenizer: {path} is in the way. Move it, or choose another output name.")
    with files.atomic_write(path) as file:
        file.write(contents)
        file.flush()  # A full disk must show before the program is replaced.
        yield path
