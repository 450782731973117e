"""Models with an encoder and a decoder of text: speech to text, and text to text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptec.api.model import Model
from ptec.errors import ShapeError
from ptec.hf import hub, media, metadata, processing, tokenizer
from ptec.hf.tasks import sound, text
from ptec.hf.tasks.encoder import Call, Encoder, axes, joined, needed, token_ids
from ptec.hf.tasks.seq2seq import mel
from ptec.hf.tasks.task import Options, Task, length_of

_GENERATING = ("ForConditionalGeneration", "WithLMHeadModel")
_PROSE = (
    "The ferry left the harbour at seven, an hour late, because fog had closed the strait. Most passengers slept, "
    "while two children counted gulls and their father read about the price of wheat."
)


class _Encoder(Encoder):
    method = "encoder"

    def forward(self, inputs: Tensor) -> list[Tensor]:
        return [self.model.get_encoder()(inputs)[0]]


def _with_decoder(name: str, encoder: _Encoder, first: Model, max_length: int, loaded: Any) -> Model:
    """`first` has the method `encoder`, and trials of it that include its shortest and longest input."""
    from ptec.hf.tasks.seq2seq import decoder  # It subclasses transformers' caches.

    assert first._trials and first._calls_for
    outputs = [trial.outputs[0] for trial in first._trials(None) if trial.method == encoder.method]
    lengths = min(x.shape[1] for x in outputs), max(x.shape[1] for x in outputs)
    examples = outputs if len(outputs) > 1 else [outputs[0], -outputs[0]]
    stepper = decoder.proved(name, encoder.model, examples, max_length, lengths[1])
    model = joined(first, decoder.exported(stepper, examples, lengths))
    encoder_calls = first._calls_for

    def calls_for(path: Path) -> Iterator[tuple[str, Any]]:
        for method, call in encoder_calls(path):
            yield method, call
            yield from stepper.greedy_calls(*encoder(*call))

    model._calls_for, model._scores = calls_for, "tokens"
    model.constants = tokenizer.special_ids(loaded) | model.constants
    tokenizer.attach(model, name, loaded, has_runner=False)
    return model


def _build_text(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original, loaded = checkpoint.model(auto_class), checkpoint.any_tokenizer()
    length = length_of(checkpoint.name, original, options.max_length, text.DEFAULT_LENGTH)
    encoder, random = _Encoder(original), torch.Generator().manual_seed(0)
    size = original.get_encoder().get_input_embeddings().num_embeddings
    calls: list[Call] = [(torch.randint(size, (1, min(count, length)), generator=random),) for count in (9, 1, length)]
    if loaded is not None and (prose := loaded(_PROSE).input_ids):
        # On hundreds of random tokens, a quantized T5 differs even from itself by a tenth, given an error of 1e-6.
        calls[-1] = (torch.tensor([(prose * length)[:length]]) % size,)
    first = encoder.exported(calls, (axes(batch=(1, 1), tokens=(1, length)),))
    first.constants[metadata.CHUNK_LENGTH] = length
    first._calls_for = lambda path: ((encoder.method, (ids,)) for ids in token_ids(loaded, path, length))
    return _with_decoder(checkpoint.name, encoder, first, length, loaded)


def _windowed(encoder: _Encoder, processor: Any) -> Model:
    """Whisper's encoder takes the spectrogram of a fixed time."""
    config = encoder.model.config
    shape = 1, config.num_mel_bins, 2 * config.max_source_positions
    model = encoder.exported([(torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 2,)])
    if processor is not None:
        model.constants |= {metadata.MIN_SAMPLES: 1, metadata.MAX_SAMPLES: processor.n_samples}
        model.constants |= processing.sound_constants(processor)
    if mel.is_plain(processor) and (processor.feature_size, processor.nb_max_frames) == shape[1:]:
        model = joined(mel.exported(processor), model)

    def calls_for(path: Path) -> Iterator[tuple[str, Call]]:
        samples = media.read_audio(path, needed(processor, "processor", path).sampling_rate)
        for piece in media.pieces(samples, 1, processor.n_samples):
            yield encoder.method, (processing.features(processor, piece),)

    model._calls_for = calls_for
    return model


def _build_speech(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original, processor = checkpoint.model(auto_class), checkpoint.sound_processor()
    most = getattr(original.config, "max_target_positions", None)
    if most and (options.max_length or 0) > most:
        raise ShapeError(f"{checkpoint.name} has only {most} positions. Give a --max-length of at most that.")
    length = length_of(checkpoint.name, original, options.max_length, most or text.DEFAULT_LENGTH)
    encoder = _Encoder(original)
    is_windowed = hasattr(original.config, "num_mel_bins") and hasattr(original.config, "max_source_positions")
    first = _windowed(encoder, processor) if is_windowed else sound.exported(encoder, checkpoint.name, processor, None)
    return _with_decoder(checkpoint.name, encoder, first, length, checkpoint.any_tokenizer())


def _finder(auto_class: str, table: str) -> Any:
    def found(config: Any, architecture: str) -> str | None:
        known = getattr(hub.require("transformers.models.auto.modeling_auto"), table)
        generates = architecture == known.get(config.model_type) or architecture.endswith(_GENERATING)
        is_known = config.model_type in known or auto_class in getattr(config, "auto_map", {})
        return auto_class if generates and is_known and getattr(config, "is_encoder_decoder", False) else None

    return found


SPEECH = Task(
    "speech-to-text",
    _finder("AutoModelForSpeechSeq2Seq", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"),
    _build_speech,
    _GENERATING[0],
)
TEXT = Task(
    "text-to-text",
    _finder("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
    _build_text,
    _GENERATING[0],
)
