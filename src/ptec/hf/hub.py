"""Reading a model's files with transformers, from a folder or the Hub. Each failure is one short error."""

import importlib
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ptec import files
from ptec.errors import BadFileError, PtecError, PtecWarning, UnsupportedError
from ptec.frontend.exclusive import exclusive
from ptec.hf import fetching

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
)
# transformers goes on without any of these that it fails to download.
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_GENERATION_SETTINGS = ("generation_config.json",)


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise PtecError(
            f"This needs {package}, which does not import ({error}). Run: pip install 'ptec[hf]'"
        ) from error


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers logs tables and advice about what we check ourselves. Progress bars stay on a terminal."""
    logging = require("transformers").logging
    verbosity, hide_bars = logging.get_verbosity(), logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity(logging.CRITICAL)
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hide_bars:
            logging.enable_progress_bar()


@contextmanager
def quiet() -> Iterator[None]:
    with exclusive(), _quiet():
        yield


class Checkpoint:
    """A saved model. Making one reads only its configuration."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self.name = os.path.expanduser(name)
        self._transformers = require("transformers")
        self._options = {"trust_remote_code": bool(trust_remote_code)}  # With None, transformers would ask.
        self._check_place()
        self.config = self._read_config()

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except PtecError:
            raise
        except Exception as error:  # transformers passes on whatever its parsers raise.
            if "trust_remote_code" in str(error):
                raise UnsupportedError(
                    f"{self.name} needs code of its own to load. If you trust that code, pass --trust-remote-code."
                ) from error
            raise BadFileError(f"Cannot load the {what} of {self.name}: {first_line(error)}") from error

    def _check_place(self) -> None:
        if not self.name:
            raise PtecError("Name a model or a folder after hf:, as in hf:HuggingFaceTB/SmolLM2-135M-Instruct.")
        is_path = os.path.lexists(self.name) or os.path.isabs(self.name) or self.name.startswith(".")
        if not os.path.isdir(self.name) and (is_path or self.name.count("/") > 1):
            raise BadFileError(f"{self.name} is not a model's folder: it is {files.describe(self.name)}.")
        if is_path and not os.path.isfile(os.path.join(self.name, "config.json")):
            raise BadFileError(f"{self.name} has no config.json. Give a folder that save_pretrained wrote.")

    def _has_config(self) -> bool:
        try:
            return fetching.find(self.name, "config.json") is not None
        except fetching.NoAnswerError as error:
            if fetching.is_offline() or fetching.is_refused(error):
                return False
            raise

    def _read_config(self) -> Any:
        if not self._has_config():
            raise BadFileError(
                f"{self.name} is not a folder, and the Hugging Face Hub gave no model of that name. Check the spelling "
                "and the connection; for a private or gated model, run `hf auth login`."
            )
        with self._reading("configuration"):
            config = self._transformers.AutoConfig.from_pretrained(self.name, **self._options)
        if getattr(config, "quantization_config", None):
            raise UnsupportedError(f"{self.name} is already quantized. Use its float original, with --quantize.")
        return config

    def _fetch(self, names: tuple[str, ...]) -> None:
        """Puts those that exist in the cache. Offline, the cache is all that the user wants read."""
        if not fetching.is_offline():
            for name in names:
                fetching.find(self.name, name)

    def _has_vocabulary(self) -> bool:
        unknown = None
        for name in _VOCABULARY_FILES:
            try:
                if fetching.find(self.name, name):
                    return True
            except fetching.NoAnswerError as error:
                if not fetching.is_offline():
                    raise
                unknown = unknown or error  # The cache may hold another.
        if unknown:
            raise unknown
        return False

    def settings(self, name: str) -> dict[str, Any]:
        """What one of the model's JSON files holds. Empty if there is none."""
        with self._reading(name):
            return dict(json.loads(Path(path).read_bytes())) if (path := fetching.find(self.name, name)) else {}

    def model(self, auto_class: str) -> Any:
        """In float32. Its attention is the plain one, since a configuration may name a kernel to download and run."""
        self._fetch(_GENERATION_SETTINGS)
        with self._reading("weights"):
            model, report = getattr(self._transformers, auto_class).from_pretrained(
                self.name,
                dtype=torch.float32,
                attn_implementation="eager",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self._options,
            )
        if misfits := sorted(key for key, *_ in report["mismatched_keys"]):
            raise BadFileError(f"{self.name} has weights of other shapes than its config.json says: {misfits[0]}.")
        # transformers fills missing weights at random. A bare encoder's pooler is left out of the program.
        unused = ("pooler.",) if auto_class == "AutoModel" else ()
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
            raise BadFileError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
        return model.eval().requires_grad_(False)

    def tokenizer(self) -> Any:
        """None if there is none that tokenizer.json can express. Without files, transformers makes up an empty one."""
        if not self._has_vocabulary():
            return None
        self._fetch(_TOKENIZER_SETTINGS)
        with self._reading("tokenizer"):
            tokenizer = self._transformers.AutoTokenizer.from_pretrained(self.name, **self._options)
        if hasattr(tokenizer, "backend_tokenizer"):
            return tokenizer
        warnings.warn(
            f"No tokenizer is saved for {self.name}: a tokenizer.json cannot express its {type(tokenizer).__name__}. "
            "The app must make the ids in another way.",
            PtecWarning,
            stacklevel=2,
        )
        return None
