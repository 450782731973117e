"""Models that take a clip and keep no state: speech recognition by CTC, and classifiers."""

import bisect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ptec.api.model import Model
from ptec.errors import ShapeError
from ptec.hf import hub, media, metadata, processing, tokenizer
from ptec.hf.tasks.encoder import Call, Encoder, axes, label_constants, needed
from ptec.hf.tasks.task import Options, Task, refusal

_SECONDS = 30
_USUAL_RATE = 16000
_SEARCHED_STEP = 80  # For the least number of samples.


class _Listener(Encoder):
    def forward(self, samples: Tensor) -> list[Tensor]:
        return self.run(**{self.model.main_input_name: samples})


def _noise(processor: Any, count: int) -> Tensor:
    samples = np.random.default_rng(count).standard_normal(count, np.float32) / 8
    return processing.features(processor, samples) if processor else torch.from_numpy(samples * 8)[None]


def exported(encoder: Encoder, name: str, processor: Any, most: int | None) -> Model:
    """`encoder` takes what the processor makes of a clip of at most `most` samples, with time along axis 1."""
    if processor is None and encoder.model.main_input_name != "input_values":
        raise refusal(name, "has no preprocessor_config.json to say what its features are")
    rate = processor.sampling_rate if processor else _USUAL_RATE
    most = most or _SECONDS * rate

    def takes(count: int) -> bool:
        try:
            return all(x.numel() and x.isfinite().all() for x in encoder(_noise(processor, count)))
        except Exception:  # The model's own code runs here, on too little.
            return False

    longest = _noise(processor, most)
    counts = range(_SEARCHED_STEP, rate, _SEARCHED_STEP)
    is_padded = _noise(processor, rate // 4).shape == _noise(processor, rate // 2).shape
    # Enough for two frames, since export tells one frame from several.
    least = 1 if is_padded else 2 * _SEARCHED_STEP * (1 + bisect.bisect_left(counts, True, key=takes))
    if most < 2 * least:
        raise ShapeError(f"--max-length counts samples here, {rate} a second. Give at least {2 * least}, not {most}.")
    example = _noise(processor, min(most, least + rate + 7))
    calls: list[Call] = [(example,), (longest,)] if is_padded else [(example,), (_noise(processor, least),), (longest,)]
    model = encoder.exported(calls, (axes(batch=(1, 1), time=(calls[1][0].shape[1], longest.shape[1])),))
    model.constants |= {
        metadata.MIN_SAMPLES: least,
        metadata.MAX_SAMPLES: most,
        **processing.sound_constants(processor),
    }

    def calls_for(path: Path) -> Iterator[tuple[str, Call]]:
        samples = media.read_audio(path, needed(processor, "processor", path).sampling_rate)
        for piece in media.pieces(samples, least, most):
            yield encoder.method, (processing.features(processor, piece),)

    model._calls_for = calls_for
    return model


def _build_ctc(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original, loaded = checkpoint.model(auto_class), checkpoint.any_tokenizer()
    model = exported(_Listener(original), checkpoint.name, checkpoint.sound_processor(), options.max_length)
    model.constants[metadata.BLANK] = original.config.pad_token_id or 0
    model._scores = "labels"
    if loaded is None:
        return model
    tokens = loaded.convert_ids_to_tokens(list(range(original.config.vocab_size)))
    space = getattr(loaded, "word_delimiter_token", None)
    model.constants[metadata.LABELS] = [" " if token == space else token or "" for token in tokens]
    if hasattr(loaded, "backend_tokenizer"):
        tokenizer.attach(model, checkpoint.name, loaded, has_runner=False)
    else:  # An app needs only the labels.
        model.constants[metadata.TOKENIZER_FILES] = tokenizer.packed(loaded)
    return model


def _build_classifier(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original = checkpoint.model(auto_class)
    model = exported(_Listener(original), checkpoint.name, checkpoint.sound_processor(), options.max_length)
    model.constants |= label_constants(original.config)
    model._scores = "labels"
    return model


def _classifier_class(config: Any, architecture: str) -> str | None:
    known = hub.require("transformers.models.auto.modeling_auto").MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES
    has_head = architecture.endswith(("ForAudioClassification", "ForSequenceClassification"))
    return "AutoModelForAudioClassification" if has_head and config.model_type in known else None


def _ctc_class(_config: Any, architecture: str) -> str | None:
    return "AutoModelForCTC" if architecture.endswith("ForCTC") else None


CTC = Task("ctc", _ctc_class, _build_ctc, "ForCTC")
CLASSIFIER = Task("audio", _classifier_class, _build_classifier, "ForAudioClassification")
