"""The tokenizer's file, which goes beside the program."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ptec import files
from ptec.api.model import Model
from ptec.errors import BadFileError, PtecWarning
from ptec.files import StrPath
from ptec.hf import metadata, runner_tokenizer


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
def _saving(tokenizer_json: str, program: StrPath) -> Iterator[list[Path]]:
    if not os.path.isdir(os.path.dirname(program) or ".") or (os.path.exists(program) and not os.path.isfile(program)):
        yield []  # A device or pipe has no place beside it. Saving the program reports any other such path.
        return
    path, contents = path_beside(program), tokenizer_json.encode()
    if os.path.lexists(path) and not _is_replaceable(path, contents, program):
        raise BadFileError(f"Cannot save the tokenizer: {path} is in the way. Move it, or choose another output name.")
    with files.atomic_write(path) as file:
        file.write(contents)
        file.flush()  # A full disk must show before the program is replaced.
        yield [path]


def _for_runner(name: str, backend: Any, has_runner: bool) -> runner_tokenizer.Restated | None:
    """None if transformers' own form is the one to save. Warns unless the C++ tokenizer will give the same ids."""
    subject = f"ExecuTorch's C++ tokenizer, which TextLLMRunner uses, cannot match that of {name}"
    advice = "The tokenizer is saved as transformers has it: read it with Hugging Face's tokenizers library."
    try:
        restated = runner_tokenizer.restate(backend)
    except runner_tokenizer.NoEquivalentError as error:
        warnings.warn(f"{subject}: it lacks {error}. {advice}", PtecWarning, stacklevel=2)
        return None
    if not restated.differences:
        return restated
    difference = f"{subject} on {'; or on '.join(restated.differences)}."
    if not has_runner:  # No runner takes an encoder, so nothing is worth an inexact file.
        warnings.warn(f"{difference} {advice}", PtecWarning, stacklevel=2)
        return None
    warnings.warn(f"{difference} Other text gets the same ids.", PtecWarning, stacklevel=2)
    return restated


def attach(model: Model, name: str, loaded: Any, *, has_runner: bool) -> None:
    """Has transformers' tokenizer, if there is one, saved beside each program that is compiled from `model`."""
    if loaded is None:
        return
    restated = _for_runner(name, loaded.backend_tokenizer, has_runner)
    text = restated.text if restated else loaded.backend_tokenizer.to_str()
    model._companion = partial(_saving, text)
    model.constants[metadata.TOKENIZER_DIGEST] = digest(text.encode())
    if restated:
        model.constants[metadata.TOKENIZER_ORIGINAL] = restated.replaced
