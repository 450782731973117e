"""The tokenizer's files, which go beside the program."""

import base64
import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ptec import files
from ptec.api.model import Model
from ptec.errors import BadFileError, PtecWarning
from ptec.files import StrPath
from ptec.hf import hub, metadata, runner_tokenizer

# How each file's name ends, by the constant method that has its digest.
_ENDINGS = {metadata.TOKENIZER_DIGEST: ".tokenizer.json", metadata.TOKENIZER_CONFIG_DIGEST: ".tokenizer_config.json"}


def path_beside(program: StrPath, kind: str = metadata.TOKENIZER_DIGEST) -> Path:
    """Named after the program, so that one folder can hold several models, or the model's own tokenizer.json."""
    return Path(os.fspath(program).removesuffix(".pte") + _ENDINGS[kind])


def digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _is_replaceable(kind: str, contents: bytes, program: StrPath) -> bool:
    """Nothing is lost if the file is the same, or was saved with the program that is being replaced."""
    path = path_beside(program, kind)
    try:
        old = path.read_bytes() if path.is_file() else None
        return old == contents or (old is not None and metadata.read(program)[kind] == [digest(old)])
    except (OSError, BadFileError, KeyError):
        return False


@contextmanager
def _saving(texts: dict[str, str], program: StrPath) -> Iterator[list[Path]]:
    if not os.path.isdir(os.path.dirname(program) or ".") or (os.path.exists(program) and not os.path.isfile(program)):
        yield []  # A device or pipe has no place beside it. Saving the program reports any other such path.
        return
    with files.together():
        for kind, text in texts.items():
            path, contents = path_beside(program, kind), text.encode()
            if os.path.lexists(path) and not _is_replaceable(kind, contents, program):
                raise BadFileError(
                    f"Cannot save the tokenizer: {path} is in the way. Move it, or choose another output name."
                )
            with files.atomic_write(path) as file:
                file.write(contents)
        yield [path_beside(program, kind) for kind in texts]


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


def _config(loaded: Any, max_length: int | None) -> str:
    """With the keys that react-native-executorch and swift-transformers read."""
    flags = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
    added = {at: {flag: getattr(token, flag) for flag in flags} for at, token in loaded.added_tokens_decoder.items()}
    template = loaded.chat_template
    config = {
        "tokenizer_class": type(loaded).__name__,
        "model_max_length": max_length,
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        **loaded.special_tokens_map,
        "added_tokens_decoder": added,
    }
    return json.dumps({key: x for key, x in config.items() if x is not None}, ensure_ascii=False, indent=2, default=str)


def packed(loaded: Any) -> str:
    """The files of a tokenizer that is written in Python, as one text."""
    with tempfile.TemporaryDirectory() as folder:
        loaded.save_pretrained(folder)
        saved = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}
    return json.dumps({name: base64.b64encode(contents).decode() for name, contents in saved.items()})


def special_ids(loaded: Any) -> dict[str, Any]:
    kinds = {
        metadata.BOS: ("bos", "cls"),
        metadata.EOS: ("eos", "sep"),
        metadata.PAD: ("pad",),
        metadata.MASK: ("mask",),
    }
    found = {name: [getattr(loaded, f"{kind}_token_id", None) for kind in kinds[name]] for name in kinds}
    return {name: next(x for x in ids if x is not None) for name, ids in found.items() if set(ids) != {None}}


def attach(model: Model, name: str, loaded: Any, *, has_runner: bool) -> None:
    """Has transformers' tokenizer, if there is one, saved beside each program that is compiled from `model`."""
    if loaded is None:
        return
    if not hasattr(loaded, "backend_tokenizer"):
        hub.warn_of_unsaved_tokenizer(name, loaded)
        model.constants[metadata.TOKENIZER_FILES] = packed(loaded)
        return
    backend = loaded.backend_tokenizer
    if backend.truncation or backend.padding:  # As in transformers' plain call. They were chosen for training.
        backend.no_truncation()
        backend.no_padding()
        model._recent.add(metadata.TOKENIZER_DIGEST)
    restated = _for_runner(name, backend, has_runner)
    longest = model.constants.get(metadata.MAX_LENGTH if has_runner else metadata.CHUNK_LENGTH)
    texts = {
        metadata.TOKENIZER_DIGEST: restated.text if restated else backend.to_str(),
        metadata.TOKENIZER_CONFIG_DIGEST: _config(loaded, longest),
    }
    model._companion = partial(_saving, texts)
    model.constants |= {kind: digest(text.encode()) for kind, text in texts.items()}
    if restated:
        model.constants[metadata.TOKENIZER_ORIGINAL] = restated.replaced


class _Encoding(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class InPython:
    """One of transformers' own tokenizers, with the calls of the tokenizers library."""

    def __init__(self, loaded: Any) -> None:
        self.loaded = loaded

    def encode(self, text: str, pair: str | None = None) -> _Encoding:
        with hub.quiet():
            encoded = self.loaded(text, pair, return_token_type_ids=True)
        return _Encoding(encoded["input_ids"], encoded["token_type_ids"])

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        return str(self.loaded.decode(ids, skip_special_tokens=skip_special_tokens))

    def token_to_id(self, token: str) -> int | None:
        found: int | None = self.loaded.get_vocab().get(token)
        return found

    def id_to_token(self, token: int) -> str:
        return str(self.loaded.convert_ids_to_tokens(token))


def _unpacked(text: str, program: StrPath) -> InPython:
    with tempfile.TemporaryDirectory() as folder, hub.quiet():
        try:
            for name, contents in json.loads(text).items():
                Path(folder, os.path.basename(name)).write_bytes(base64.b64decode(contents))
            return InPython(hub.require("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
        except Exception as error:  # transformers passes on whatever its parsers raise.
            raise BadFileError(f"Cannot load the tokenizer in {program}: {hub.first_line(error)}") from error


def read(program: StrPath, given: StrPath | None, constants: dict[str, list[Any]]) -> Any:
    """The tokenizer that is `given`, or else the one that was saved with the program."""
    if given is None and metadata.TOKENIZER_FILES in constants:
        return _unpacked(constants[metadata.TOKENIZER_FILES][0], program)
    path = path_beside(program) if given is None else Path(given)
    path = path / "tokenizer.json" if path.is_dir() else path
    tokenizers = hub.require("tokenizers")
    try:
        contents = path.read_bytes()
        loaded = tokenizers.Tokenizer.from_buffer(contents)
    except (OSError, ValueError) as error:
        raise BadFileError(
            f"Cannot read {path} as a tokenizer: it is {files.describe(path)}. Name a tokenizer.json with --tokenizer."
        ) from error
    found = [digest(contents)]
    if given is None and constants.get(metadata.TOKENIZER_DIGEST) not in (None, found):
        raise BadFileError(f"{path} is not the tokenizer that {program} was saved with. To use it, pass --tokenizer.")
    if metadata.TOKENIZER_ORIGINAL in constants and constants[metadata.TOKENIZER_DIGEST] == found:
        loaded = tokenizers.Tokenizer.from_str(
            runner_tokenizer.restore(contents, *constants[metadata.TOKENIZER_ORIGINAL])
        )
    loaded.no_truncation()
    loaded.no_padding()
    return loaded
