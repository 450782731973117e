"""Models that read images and text, in the form that ExecuTorch's MultimodalRunner calls.

The runner hands the decoder each encoder's rows as they are, and says nothing else. So where a model treats an image's
rows otherwise than those of text, each row has one more element at its end: 1 for an image, and 0 for text.
"""

import inspect
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from ptec import frontend
from ptec.api.model import Model, Trial
from ptec.errors import ShapeError
from ptec.hf import hub, media, metadata, processing, reference, tokenizer
from ptec.hf.state.step import Step
from ptec.hf.state.storage import checked_kind
from ptec.hf.tasks import vision_prompts
from ptec.hf.tasks.decoder import DEFAULT_LENGTH, Decoder, constant_methods, narrow_cache, prove_state, rounding_of
from ptec.hf.tasks.task import Options, Task, length_of, refusal

EMBEDDING, VISION, DECODER = "token_embedding", "vision_encoder", "text_decoder"
_HEAD = "ForConditionalGeneration"
_BEFORE = 3  # Tokens before the image, in a trial.
_SAMPLE_PROMPT = "Describe this image."


def _marks_argument(model: Any) -> str | None:
    """By which the model is told where its images are."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("token_type_ids", "mm_token_type_ids") if name in parameters), None)


def _marked(model: Any, rows: Tensor, *, is_image: bool) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 1), value=float(is_image)) if _marks_argument(model) else rows


def _takes_tiles(model: Any) -> bool:
    """Such a model's images have one more axis. It drops the blank ones by their pixels, which export cannot follow."""
    return hasattr(model.base_model, "connector") and hasattr(model.base_model, "vision_model")


class _Embedding(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return _marked(self.model, self.model.get_input_embeddings()(tokens), is_image=False)


class _Vision(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        inner = self.model.base_model
        if _takes_tiles(self.model):
            rows = inner.connector(inner.vision_model(pixel_values=image, return_dict=True).last_hidden_state)
        else:
            rows = inner.get_image_features(pixel_values=image, return_dict=True).pooler_output[0]
        return _marked(self.model, rows.reshape(1, -1, rows.shape[-1]), is_image=True)


class _TextDecoder(Decoder):
    def arguments(self, chunk: Tensor, step: Step) -> dict[str, Tensor]:
        if not (name := _marks_argument(self.model)):
            return {"inputs_embeds": step.mixed(chunk, axis=1)}
        # The model's masks look the marks up by position. Those of earlier calls no longer matter.
        marks = torch.zeros(1, self.cache.max_length, dtype=torch.long)
        marks = marks.index_copy(1, step.positions, chunk[..., -1].long())
        return {"inputs_embeds": step.mixed(chunk[..., :-1], axis=1), name: marks}

    def forward(self, embeddings: Tensor, start_pos: Tensor) -> Tensor:
        return super().forward(embeddings, start_pos)


def _random_image(model: Any) -> Tensor:
    config = model.config.vision_config
    size = (config.image_size,) * 2 if isinstance(config.image_size, int) else config.image_size
    return torch.randn(1, getattr(config, "num_channels", 3), *size, generator=torch.Generator().manual_seed(0))


def _trials(decoder: Decoder, *lengths: int) -> Iterator[Trial]:
    """Text, an image, and text in chunks of these lengths. The reference is transformers' own pass over all of it."""
    model, most, image = decoder.model, decoder.cache.max_length, _random_image(decoder.model)
    image_rows, image_token = _Vision(model)(image), model.config.image_token_id
    if (image_end := _BEFORE + image_rows.shape[1]) >= most:
        raise ShapeError(f"An image takes {image_rows.shape[1]} positions. Give a --max-length above {image_end}.")
    ends = sorted({min(end, most) for end in itertools.accumulate((_BEFORE, image_rows.shape[1], *lengths))})
    vocabulary = model.config.get_text_config().vocab_size
    tokens = torch.randint(vocabulary, (1, ends[-1]), generator=torch.Generator().manual_seed(0))
    tokens[tokens == image_token] = (image_token + 1) % vocabulary
    whole = tokens.index_fill(1, torch.arange(_BEFORE, image_end), image_token)
    marks = {name: (whole == image_token).long()} if (name := _marks_argument(model)) else {}
    pixels = image[None] if _takes_tiles(model) else image
    logits = model(input_ids=whole, pixel_values=pixels, use_cache=False, return_dict=True, **marks).logits
    for start, end in itertools.pairwise([0, *ends]):
        chunk = tokens[:, start:end].clone()
        rows = image_rows if start == _BEFORE else _Embedding(model)(chunk)
        yield Trial(VISION, [image], [rows]) if start == _BEFORE else Trial(EMBEDDING, [chunk], [rows])
        yield Trial(DECODER, [rows, torch.tensor([start])], [decoder.padded(logits[:, end - 1].clone())])


def _proof(name: str, decoder: Decoder) -> list[Trial]:
    try:
        return [trial for trial in _trials(decoder, 1, 8) if trial.method == DECODER]
    except ShapeError:
        raise
    except Exception as error:  # The model's own code runs here, and may raise anything.
        raise refusal(name, f"needs more than the pixels of an image of one size ({hub.first_line(error)})") from error


def _calls_for(decoder: Decoder, processor: Any, path: Path) -> Iterator[tuple[str, list[Tensor]]]:
    """Those that ask about the image in a file."""
    model = decoder.model
    tokens, tiles = vision_prompts.prepared(processor, _SAMPLE_PROMPT, [media.read_image(path)])
    yield from ((VISION, [tile]) for tile in tiles)
    rows = _Embedding(model)(tokens.masked_fill(tokens == model.config.image_token_id, 0))
    rows = vision_prompts.merged(tokens, rows, list(map(_Vision(model), tiles)), model.config.image_token_id)
    yield DECODER, [rows[:, : decoder.cache.max_length], torch.tensor([0])]


def _image_constants(model: Any, processor: Any) -> dict[str, Any]:
    height, width = _random_image(model).shape[2:]
    constants = processing.image_constants(processor and processor.image_processor, (height, width))
    constants[metadata.IMAGE_TOKEN] = model.config.image_token_id
    return constants | ({metadata.PROCESSOR_FILES: vision_prompts.packed(processor)} if processor else {})


def _auto_class(config: Any, architecture: str) -> str | None:
    known = hub.require("transformers.models.auto.modeling_auto").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    fits = config.model_type in known and not getattr(config, "is_encoder_decoder", False)
    return "AutoModelForImageTextToText" if fits and architecture.endswith(_HEAD) else None


def _build(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    cache = checked_kind(options.cache)
    original = checkpoint.model(auto_class)
    length = length_of(checkpoint.name, original, options.max_length, DEFAULT_LENGTH)
    loaded, processor = checkpoint.tokenizer(), checkpoint.processor()
    processor = processor if hasattr(processor, "image_processor") else None  # transformers may give just a part.
    decoder = _TextDecoder(original, length, length, loaded).eval()  # The runner does not split a prompt.
    proof = _proof(checkpoint.name, decoder)
    prove_state(checkpoint.name, decoder, proof)
    narrow_cache(checkpoint.name, decoder, proof, cache)
    tokens = torch.zeros(1, _BEFORE, dtype=torch.long)
    sizes = [{1: Dim("tokens", min=1, max=length)}]
    methods = {
        EMBEDDING: frontend.export(_Embedding(original).eval(), (tokens,), dynamic_shapes=sizes),
        VISION: frontend.export(_Vision(original).eval(), (_random_image(original),)),
        DECODER: decoder.exported(proof[0].inputs[0]),
    }
    model = Model(methods, constant_methods(decoder, loaded) | _image_constants(original, processor))
    model._trials = lambda recipe: _trials(reference.quantized(decoder, recipe), 1, 150, 1)
    model._scores, model._rounding = "tokens", rounding_of(cache)
    model._calls_for = processor and partial(_calls_for, decoder, processor)
    tokenizer.attach(model, checkpoint.name, loaded, has_runner=True)
    return model


TASK = Task("image-text-to-text", _auto_class, _build, _HEAD, options=("max_length", "cache"))
