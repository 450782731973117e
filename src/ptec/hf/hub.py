"""Reading a model's files with transformers, from a folder or the Hub. Each failure is one short error."""

import importlib
import itertools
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
from ptec.hf import adapters, fetching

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
_PROCESSOR_SETTINGS = ("preprocessor_config.json", "processor_config.json")
_FOR_TRAINING = ("masked_spec_embed", "num_batches_tracked")  # Many checkpoints lack these.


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
        self._check_place(self.name)
        self._adapter = adapters.find(self.name)
        # Where its files are looked for, in order. The last has the weights.
        self._places = [self.name, self._adapter.base] if self._adapter else [self.name]
        self._check_place(self._places[-1])
        self.config = self._read_config()

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except PtecError:
            raise
        except ImportError as error:  # Its text runs over several lines, and says what to install.
            advice = " ".join(str(error).partition("Please note")[0].split())
            raise PtecError(f"Cannot load the {what} of {self.name}: {advice}") from error
        except Exception as error:  # transformers passes on whatever its parsers raise.
            if "trust_remote_code" in str(error):
                raise UnsupportedError(
                    f"{self.name} needs code of its own to load. If you trust that code, pass --trust-remote-code."
                ) from error
            raise BadFileError(f"Cannot load the {what} of {self.name}: {first_line(error)}") from error

    def _check_place(self, name: str) -> None:
        if not name:
            raise PtecError("Name a model or a folder after hf:, as in hf:HuggingFaceTB/SmolLM2-135M-Instruct.")
        is_path = os.path.lexists(name) or os.path.isabs(name) or name.startswith(".")
        if not os.path.isdir(name) and (is_path or name.count("/") > 1):
            raise BadFileError(f"{self._called(name)} is not a model's folder: it is {files.describe(name)}.")
        if is_path and not any(os.path.isfile(os.path.join(name, x)) for x in ("config.json", "adapter_config.json")):
            raise BadFileError(f"{self._called(name)} has no config.json. Give a folder that save_pretrained wrote.")

    def _called(self, place: str) -> str:
        return place if place == self.name else f"{place}, the base of {self.name},"

    def _has_config(self, place: str) -> bool:
        try:
            return fetching.find(place, "config.json") is not None
        except fetching.NoAnswerError as error:
            if fetching.is_offline() or fetching.is_refused(error):
                return False
            raise

    def _read_config(self) -> Any:
        if not self._has_config(base := self._places[-1]):
            raise BadFileError(
                f"{self._called(base)} is not a folder, and the Hugging Face Hub gave no model of that name. Check the "
                "spelling and the connection; for a private or gated model, run `hf auth login`."
            )
        place = next(filter(self._has_config, self._places[:-1]), base)
        with self.reading("configuration"):
            config = self._transformers.AutoConfig.from_pretrained(place, **self._options)
            if self._adapter and self._adapter.head:
                config.architectures = [f"{type(config).__name__.removesuffix('Config')}{self._adapter.head}"]
                config.num_labels = self._adapter.label_count() or config.num_labels
        if getattr(config, "quantization_config", None):
            raise UnsupportedError(f"{place} is already quantized. Use its float original, with --quantize.")
        return config

    def _fetch(self, place: str, names: tuple[str, ...]) -> None:
        """Puts those that exist in the cache. Offline, the cache is all that the user wants read."""
        if not fetching.is_offline():
            for name in names:
                fetching.find(place, name)

    def _place_of(self, names: tuple[str, ...]) -> str | None:
        """The first that has any of these files."""
        unknown = None
        for place, name in itertools.product(self._places, names):
            try:
                if fetching.find(place, name):
                    return place
            except fetching.NoAnswerError as error:
                if not fetching.is_offline():
                    raise
                unknown = unknown or error  # The cache may hold another.
        if unknown:
            raise unknown
        return None

    def file(self, name: str) -> str | None:
        """The path of one of the model's files, if it has it."""
        place = self._place_of((name,))
        return place and fetching.find(place, name)

    def json(self, name: str) -> Any:
        """What one of the model's JSON files holds. None if there is none."""
        with self.reading(name):
            return json.loads(Path(path).read_bytes()) if (path := self.file(name)) else None

    def settings(self, name: str) -> dict[str, Any]:
        """Of a JSON file that holds an object. Empty if there is none."""
        with self.reading(name):
            return dict(self.json(name) or {})

    def model(self, auto_class: str) -> Any:
        """In float32. Its attention is the plain one, since a configuration may name a kernel to download and run."""
        self._fetch(self._places[-1], _GENERATION_SETTINGS)
        with self.reading("weights"):
            model, report = getattr(self._transformers, auto_class).from_pretrained(
                self._places[-1],
                dtype=torch.float32,
                attn_implementation="eager",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self._options,
                **({"config": self.config} if self._adapter else {}),
            )
            model, replaced = self._adapter.merged(require("peft"), model) if self._adapter else (model, set())
        if misfits := sorted({key for key, *_ in report["mismatched_keys"]} - replaced):
            raise BadFileError(f"{self.name} has weights of other shapes than its config.json says: {misfits[0]}.")
        # transformers fills missing weights at random. A bare encoder's pooler is left out of the program.
        unused = ("pooler.",) if auto_class in ("AutoModel", "AutoModelForTextEncoding") else ()
        lacking = set(report["missing_keys"]) - replaced
        if missing := sorted(key for key in lacking if not key.startswith(unused) and not key.endswith(_FOR_TRAINING)):
            raise BadFileError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
        return model.eval().requires_grad_(False)

    def any_tokenizer(self) -> Any:
        """None if the model has none. Without files, transformers makes up an empty one."""
        if not (place := self._place_of(_VOCABULARY_FILES)):
            return None
        self._fetch(place, _TOKENIZER_SETTINGS)
        with self.reading("tokenizer"):
            config = {"config": self.config} if self._adapter else {}
            return self._transformers.AutoTokenizer.from_pretrained(place, **self._options, **config)

    def tokenizer(self) -> Any:
        """None if there is none that tokenizer.json can express."""
        tokenizer = self.any_tokenizer()
        if tokenizer is None or hasattr(tokenizer, "backend_tokenizer"):
            return tokenizer
        warn_of_unsaved_tokenizer(self.name, tokenizer)
        return None

    def processor(self) -> Any:
        """Of images and text together."""
        return self._processor("AutoProcessor")

    def image_processor(self) -> Any:
        return self._processor("AutoImageProcessor", backend="pil")

    def sound_processor(self) -> Any:
        return self._processor("AutoFeatureExtractor")

    def _processor(self, auto_class: str, **options: Any) -> Any:
        """None if there is none that loads. The program is of use without it, to an app that prepares its inputs."""
        if not (place := self._place_of(_PROCESSOR_SETTINGS)):
            return None
        self._fetch(place, _PROCESSOR_SETTINGS)
        try:
            return getattr(self._transformers, auto_class).from_pretrained(place, **self._options, **options)
        except Exception as error:  # transformers passes on whatever its parsers raise.
            warnings.warn(
                f"The file will not say how to prepare its inputs, since the processor of {self.name} does not load: "
                f"{first_line(error)}",
                PtecWarning,
                stacklevel=2,
            )
            return None


def warn_of_unsaved_tokenizer(name: str, tokenizer: Any) -> None:
    warnings.warn(
        f"No tokenizer is saved for {name}: a tokenizer.json cannot express its {type(tokenizer).__name__}. "
        "The app must make the ids in another way.",
        PtecWarning,
        stacklevel=2,
    )
