"""Models without state: text encoders and image classifiers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from ptec import frontend
from ptec.hf.source import Source, Trial

_MOST_TEXTS = 8
_USUAL_IMAGE_SIZE = 224
_OUTPUTS = ("logits", "start_logits", "end_logits")
_PAIR_HEADS = ("ForSequenceClassification", "ForQuestionAnswering")


class _Encoder(torch.nn.Module):
    """Gives the head's logits, or without a head the last hidden state."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if model._supports_sdpa:
            model.set_attn_implementation("sdpa")
        model.config.use_cache = False
        self.model = model

    def run(self, **inputs: Tensor | None) -> list[Tensor]:
        result = self.model(**{name: x for name, x in inputs.items() if x is not None}, return_dict=True)
        return [result[name] for name in _OUTPUTS if name in result] or [result.last_hidden_state]


class _TextEncoder(_Encoder):
    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> list[Tensor]:
        return self.run(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)


class _ImageClassifier(_Encoder):
    def forward(self, pixel_values: Tensor) -> list[Tensor]:
        return self.run(pixel_values=pixel_values)


def _source(module: torch.nn.Module, calls: list[tuple[Tensor, ...]], dims: Any = None) -> Source:
    def trials_of(eager: torch.nn.Module) -> Iterator[Trial]:
        return ((call, eager(*call)) for call in calls)

    return Source({"forward": frontend.export(module.eval(), calls[0], dynamic_shapes=dims)}, module, trials_of)


def text_encoder(model: Any, max_length: int) -> Source:
    config, random = model.config.get_text_config(), torch.Generator().manual_seed(0)
    takes_pairs = type(model).__name__.endswith(_PAIR_HEADS) and getattr(config, "type_vocab_size", 0) > 1

    def call(batch: int, length: int) -> tuple[Tensor, ...]:
        tokens = torch.randint(config.vocab_size, (batch, length), generator=random)
        kept = torch.linspace(length, (length + 1) // 2, batch).long()[:, None]
        mask, second = (torch.arange(length) < kept).long(), (torch.arange(length) > kept // 2).long()
        return (tokens, mask, second) if takes_pairs else (tokens, mask)

    calls = [call(2, min(9, max_length)), call(1, 1), call(_MOST_TEXTS, min(37, max_length)), call(1, max_length)]
    dims = {0: Dim("batch", min=1, max=_MOST_TEXTS), 1: Dim("tokens", min=1, max=max_length)}
    return _source(_TextEncoder(model), calls, (dims,) * len(calls[0]))


def _image_size(config: Any, preprocessor: dict[str, Any]) -> tuple[int, int]:
    """That of the images which the model's own preprocessor gives."""
    cropped = preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None
    size = cropped or preprocessor.get("size") or getattr(config, "image_size", None) or _USUAL_IMAGE_SIZE
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (
            size.get("height", _USUAL_IMAGE_SIZE),
            size.get("width", _USUAL_IMAGE_SIZE),
        )
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def image_classifier(model: Any, preprocessor: dict[str, Any]) -> Source:
    shape = (1, getattr(model.config, "num_channels", 3), *_image_size(model.config, preprocessor))
    random = torch.Generator().manual_seed(0)
    return _source(_ImageClassifier(model), [(torch.randn(shape, generator=random),) for _ in range(2)])
