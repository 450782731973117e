"""Object detectors."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from ptec.api.model import Model
from ptec.errors import PtecError, PtecWarning, ShapeError
from ptec.hf import hub, media, metadata, processing
from ptec.hf.tasks.encoder import Call, Encoder, labels, needed
from ptec.hf.tasks.task import Options, Task, refusal

_HEAD = "ForObjectDetection"
_USUAL_LARGEST_SIDE = 1344
_LEAST_SIDES = (64, 128, 256)
_STEPS = (1, 32, 64)  # A pyramid of features needs sides that halve evenly.


class _Detector(Encoder):
    def forward(self, pixel_values: Tensor) -> list[Tensor]:
        result = self.model(pixel_values=pixel_values, return_dict=True)
        return [result.logits, result.pred_boxes]

    def image(self, height: int, width: int) -> Call:
        shape = 1, getattr(self.model.config, "num_channels", 3), height, width
        return (torch.randn(shape, generator=torch.Generator().manual_seed(height)),)

    def takes(self, height: int, width: int) -> bool:
        try:
            self(*self.image(height, width))
        except (RuntimeError, ValueError, IndexError):
            return False
        return True


def _largest(processor: Any) -> tuple[int, int]:
    settings = json.loads(processing.described(processor)) if processor else {}
    size = settings.get("pad_size") or settings.get("size") or {}
    height, width = (
        size.get(side) or size.get(f"max_{side}") or size.get("longest_edge") or _USUAL_LARGEST_SIDE
        for side in ("height", "width")
    )
    return height, width


def _dynamic(detector: _Detector, least: int, largest: tuple[int, int], step: int) -> Model:
    def side(name: str, most: int) -> Any:
        return step * Dim(name, min=least // step, max=most // step) if step > 1 else Dim(name, min=least, max=most)

    height, width = (most // step * step for most in largest)
    example = (min(most, least + more // step * step) for most, more in ((height, 71), (width, 147)))
    calls = [
        detector.image(*size)
        for size in (tuple(example), (least, least), (height, max(least, width // 2 // step * step)))
    ]
    model = detector.exported(calls, ({2: side("height", height), 3: side("width", width)},))
    try:  # Export may have kept a size of the example, for which the file would refuse all others.
        model.methods["forward"].module()(*calls[1])
    except (RuntimeError, AssertionError) as error:
        raise ShapeError("its code fixes the size when it is exported") from error
    model.constants |= {metadata.IMAGE_SIZE: [height, width], metadata.MIN_SIDE: least, metadata.SIDE_STEP: step}
    return model


def _exported(name: str, detector: _Detector, largest: tuple[int, int]) -> Model:
    """With sides as free as the model allows."""
    least = next((side for side in _LEAST_SIDES if 2 * side <= min(largest) and detector.takes(side, side)), None)
    cause = "its layers are made for one size"
    for step in _STEPS if least else ():
        assert least
        if detector.takes(least + step, least + 3 * step):
            try:
                return _dynamic(detector, least, largest, step)
            except PtecError as error:
                cause = hub.first_line(error).rstrip(".")
    if not detector.takes(*largest):
        raise refusal(name, f"fails on an image of {largest[0]} by {largest[1]}")
    warnings.warn(f"The file takes only images of {largest[0]} by {largest[1]}: {cause}.", PtecWarning, stacklevel=2)
    model = detector.exported([detector.image(*largest)])
    model.constants[metadata.IMAGE_SIZE] = list(largest)
    return model


def _auto_class(config: Any, architecture: str) -> str | None:
    known = hub.require("transformers.models.auto.modeling_auto").MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES
    is_known = config.model_type in known or f"AutoModel{_HEAD}" in getattr(config, "auto_map", {})
    return f"AutoModel{_HEAD}" if is_known and architecture.endswith(_HEAD) else None


def _build(checkpoint: hub.Checkpoint, auto_class: str, _options: Options) -> Model:
    original, processor = checkpoint.model(auto_class), checkpoint.image_processor()
    model = _exported(checkpoint.name, _Detector(original), _largest(processor))
    model.constants |= processing.image_constants(processor, model.constants[metadata.IMAGE_SIZE])
    model.constants[metadata.LABELS] = labels(original.config.id2label)

    def calls_for(path: Path) -> Iterator[tuple[str, Call]]:
        pixels = processing.pixels(needed(processor, "processor", path), media.read_image(path))
        limits = (model.constants.get(name) for name in (metadata.MIN_SIDE, metadata.SIDE_STEP))
        yield "forward", (processing.fitted(pixels, model.constants[metadata.IMAGE_SIZE], *limits),)

    model._calls_for = calls_for
    return model


TASK = Task("detection", _auto_class, _build, _HEAD, options=())
