"""Reading a model's files with transformers, from a folder or the Hub. Each failure is one short error."""

import importlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ptec import files
from ptec.errors import BadFileError, PtecError, UnsupportedError

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
)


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
def quiet() -> Iterator[None]:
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

    def _read_config(self) -> Any:
        try:
            self._transformers.utils.cached_file(self.name, "config.json")
        except Exception as error:  # Each of the Hub's answers, and each way not to get one, has its own class.
            raise BadFileError(
                f"{self.name} is not a folder, and the Hugging Face Hub gave no model of that name. Check the spelling "
                "and the connection; for a private or gated model, run `hf auth login`."
            ) from error
        with self._reading("configuration"):
            config = self._transformers.AutoConfig.from_pretrained(self.name, **self._options)
        if getattr(config, "quantization_config", None):
            raise UnsupportedError(f"{self.name} is already quantized. Use its float original, with --quantize.")
        return config

    def _file(self, name: str) -> str | None:
        try:
            path: str | None = self._transformers.utils.cached_file(self.name, name)
        except OSError:
            return None
        return path

    def settings(self, name: str) -> dict[str, Any]:
        """What one of the model's JSON files holds. Empty if there is none."""
        with self._reading(name):
            return dict(json.loads(Path(path).read_bytes())) if (path := self._file(name)) else {}

    def model(self, auto_class: str) -> Any:
        """In float32. Its attention is the plain one, since a configuration may name a kernel to download and run."""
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
        if not any(map(self._file, _VOCABULARY_FILES)):
            return None
        with self._reading("tokenizer"):
            tokenizer = self._transformers.AutoTokenizer.from_pretrained(self.name, **self._options)
        return tokenizer if hasattr(tokenizer, "backend_tokenizer") else None
