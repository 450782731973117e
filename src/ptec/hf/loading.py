"""From a model's name to its exported methods."""

import warnings
from typing import Any

from ptec.errors import PtecError, PtecWarning, ShapeError
from ptec.hf import encoders, hub, language, metadata, runner_tokenizer, tokenizer
from ptec.hf.source import Source
from ptec.hf.tasks import Task, identify
from ptec.quantization.weights import RECIPES

_DEFAULT_LENGTHS = {Task.LANGUAGE: 2048, Task.TEXT: 512}


def _positions(model: Any) -> int | None:
    """How many tokens the model was made for."""
    count: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)  # RoBERTa and its kin count positions from after this.
    return count - padding - 1 if count and padding is not None else count


def _length(name: str, model: Any, asked: int | None, default: int) -> int:
    most = _positions(model)
    if asked and most and asked > most:
        raise ShapeError(f"{name} has only {most} positions. Give a --max-length of at most that, not {asked}.")
    return asked or min(default, most or default)


def _for_runner(name: str, backend: Any, task: Task) -> runner_tokenizer.Restated | None:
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
    if task is not Task.LANGUAGE:  # No runner takes an encoder, so nothing is worth an inexact file.
        warnings.warn(f"{difference} {advice}", PtecWarning, stacklevel=2)
        return None
    warnings.warn(f"{difference} Other text gets the same ids.", PtecWarning, stacklevel=2)
    return restated


def _add_tokenizer(source: Source, backend: Any, restated: runner_tokenizer.Restated | None) -> None:
    source.tokenizer_json = text = restated.text if restated else backend.to_str()
    source.constant_methods[metadata.TOKENIZER_DIGEST] = tokenizer.digest(text.encode())
    if restated:
        source.constant_methods[metadata.TOKENIZER_ORIGINAL] = restated.replaced


def _source(name: str, max_length: int | None, trust_remote_code: bool) -> Source:
    checkpoint = hub.Checkpoint(name, trust_remote_code)
    task, auto_class = identify(name, checkpoint.config)
    if task is Task.IMAGE and max_length:
        raise PtecError(f"{name} classifies images, so it has no length. Leave out --max-length.")
    model = checkpoint.model(auto_class)
    if task is Task.IMAGE:
        return encoders.image_classifier(model, checkpoint.settings("preprocessor_config.json"))
    length, loaded = _length(name, model, max_length, _DEFAULT_LENGTHS[task]), checkpoint.tokenizer()
    if task is Task.TEXT:
        source = encoders.text_encoder(model, length)
    else:
        source = language.language_model(name, model, length, loaded)
    if loaded is not None:
        backend = loaded.backend_tokenizer
        _add_tokenizer(source, backend, _for_runner(name, backend, task))
    return source


def load(
    name: str, *, max_length: int | None = None, quantize: str | None = None, trust_remote_code: bool = False
) -> Source:
    """Loads and exports the model of that name on the Hub, or in that folder."""
    if max_length is not None and max_length < 2:
        raise ShapeError(f"--max-length must be at least 2, not {max_length}.")
    if quantize not in (None, *RECIPES):
        raise PtecError(f"--quantize must be {' or '.join(RECIPES)}, not {quantize!r}.")
    with hub.quiet():
        source = _source(name, max_length, trust_remote_code)
    source.quantize = quantize
    return source
