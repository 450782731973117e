"""Image classifiers."""

from typing import Any

import torch
from torch import Tensor

from ptec.api.model import Model
from ptec.hf.hub import Checkpoint
from ptec.hf.tasks.encoder import Encoder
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


def _auto_class(_config: Any, architecture: str) -> str | None:
    return f"AutoModel{_HEAD}" if architecture.endswith(_HEAD) else None


def _build(checkpoint: Checkpoint, auto_class: str, _options: Options) -> Model:
    model = checkpoint.model(auto_class)
    size = _image_size(model.config, checkpoint.settings("preprocessor_config.json"))
    shape = (1, getattr(model.config, "num_channels", 3), *size)
    random = torch.Generator().manual_seed(0)
    return _ImageClassifier(model).exported([(torch.randn(shape, generator=random),) for _ in range(2)])


TASK = Task("image", _auto_class, _build, _HEAD, options=())
