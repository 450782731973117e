"""Models that put images and texts in one space, as CLIP and SigLIP do."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptec import files
from ptec.api.model import Model
from ptec.errors import ShapeError
from ptec.hf import hub, metadata
from ptec.hf.tasks import image, text
from ptec.hf.tasks.encoder import Call, Encoder, joined
from ptec.hf.tasks.task import Options, Task, length_of, refusal


def _unit(features: Any) -> list[Tensor]:
    return [torch.nn.functional.normalize(features if isinstance(features, Tensor) else features.pooler_output, dim=-1)]


class _Images(Encoder):
    method = "image_encoder"

    def forward(self, pixel_values: Tensor) -> list[Tensor]:
        return _unit(self.model.get_image_features(pixel_values=pixel_values))


class _Texts(Encoder):
    method = "text_encoder"

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> list[Tensor]:
        return _unit(self.model.get_text_features(input_ids=input_ids, attention_mask=attention_mask))


def _counts_padding(texts: _Texts, tokens: Tensor, mask: Tensor) -> bool:
    """SigLIP reads the last position, whatever is there, and was trained on texts padded to its full length."""
    padded = (torch.nn.functional.pad(x, (0, 1)) for x in (tokens, mask))
    return not torch.allclose(texts(tokens, mask)[0], texts(*padded)[0], atol=1e-4)


def _logit_constants(name: str, images: _Images, texts: _Texts, pixels: Tensor, call: Call) -> dict[str, float]:
    """Refuses a model whose logits are not a scale and a bias away from the cosines."""
    model = texts.model
    scale = float(model.logit_scale.exp() if hasattr(model, "logit_scale") else 1 / getattr(model, "temperature", 1))
    bias = float(getattr(model, "logit_bias", 0))
    inputs = dict(zip(("input_ids", "attention_mask"), call, strict=False))
    want = model(pixel_values=pixels, **inputs).logits_per_image
    if not torch.allclose(images(pixels)[0] @ texts(*call)[0].T * scale + bias, want, atol=1e-4 * scale):
        raise refusal(name, "does not score an image and a text by the cosine of their vectors")
    return {metadata.LOGIT_SCALE: scale, metadata.LOGIT_BIAS: bias}


def _auto_class(config: Any, architecture: str) -> str | None:
    registry = hub.require("transformers.models.auto.modeling_auto")
    is_known = config.model_type in registry.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES
    return "AutoModelForZeroShotImageClassification" if is_known and architecture.endswith("Model") else None


def _build(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original = checkpoint.model(auto_class)
    config, images, texts = original.config, _Images(original), _Texts(original)
    length = length_of(checkpoint.name, original, options.max_length, text.DEFAULT_LENGTH)
    end = getattr(config.text_config, "eos_token_id", None)
    end = end if end not in (None, 2) and end < config.text_config.vocab_size else config.text_config.vocab_size - 1
    calls = [
        call[:2] for call in text.random_texts(config.text_config, length, options.max_batch or text.MOST_TEXTS, end)
    ]
    loaded = checkpoint.any_tokenizer()
    if is_padded := _counts_padding(texts, *calls[1]):
        if length != length_of(checkpoint.name, original, None, text.DEFAULT_LENGTH):
            raise ShapeError(
                f"{checkpoint.name} reads texts that are padded to its full length. Leave out --max-length."
            )
        calls = [(torch.nn.functional.pad(tokens, (0, length - tokens.shape[1])),) for tokens, _ in calls]
    for_images = image.exported(images, config.vision_config, checkpoint, max_batch=1)
    pixels = torch.ones(1, config.vision_config.num_channels, *for_images.constants[metadata.IMAGE_SIZE])
    scoring = _logit_constants(checkpoint.name, images, texts, pixels, calls[0])
    for_texts = text.exported(texts, checkpoint.name, loaded, calls)
    model = joined(for_images, for_texts)
    model.constants |= scoring | {
        metadata.MIN_LENGTH: length if is_padded else 1,
        metadata.ACTIVATION: "sigmoid" if hasattr(original, "logit_bias") else "softmax",
    }
    model._companion = for_texts._companion

    def calls_for(path: Path) -> Iterable[tuple[str, Sequence[Any]]]:
        part = for_texts if files.suffix(path) == ".txt" else for_images
        assert part._calls_for
        return part._calls_for(path)

    model._calls_for = calls_for
    return model


TASK = Task("clip", _auto_class, _build, "Model", text.OPTIONS)
