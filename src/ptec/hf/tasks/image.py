"""Image classifiers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptec.api.model import Model
from ptec.hf import media, metadata, processing
from ptec.hf.hub import Checkpoint
from ptec.hf.tasks.encoder import Call, Encoder, axes, label_constants, needed
from ptec.hf.tasks.task import Options, Task

_HEAD = "ForImageClassification"
_USUAL_IMAGE_SIZE = 224


class _ImageClassifier(Encoder):
    def forward(self, pixel_values: Tensor) -> list[Tensor]:
        return self.run(pixel_values=pixel_values)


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


def exported(encoder: Encoder, config: Any, checkpoint: Checkpoint, max_batch: int) -> Model:
    """`encoder` takes a batch of images of one size."""
    settings = checkpoint.settings("preprocessor_config.json")
    size = _image_size(config, settings or checkpoint.settings("processor_config.json").get("image_processor", {}))
    shape, random = (getattr(config, "num_channels", 3), *size), torch.Generator().manual_seed(0)
    calls: list[Call] = [(torch.randn(batch, *shape, generator=random),) for batch in (min(2, max_batch), 1)]
    model = encoder.exported(calls, (axes(batch=(1, max_batch)),))
    processor = checkpoint.image_processor()
    model.constants |= processing.image_constants(processor, size)

    def calls_for(path: Path) -> Iterator[tuple[str, Call]]:
        yield encoder.method, (processing.pixels(needed(processor, "processor", path), media.read_image(path)),)

    model._calls_for = calls_for
    return model


def _auto_class(_config: Any, architecture: str) -> str | None:
    return f"AutoModel{_HEAD}" if architecture.removesuffix("WithTeacher").endswith(_HEAD) else None


def _build(checkpoint: Checkpoint, auto_class: str, options: Options) -> Model:
    original, max_batch = checkpoint.model(auto_class), options.max_batch or 1
    model = exported(_ImageClassifier(original), original.config, checkpoint, max_batch)
    model.constants |= {**label_constants(original.config), metadata.MAX_BATCH: max_batch}
    model._scores = "labels"
    return model


TASK = Task("image", _auto_class, _build, _HEAD, options=("max_batch",))
