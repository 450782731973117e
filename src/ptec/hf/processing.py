"""A model's own processor of images or sound, which a program carries as JSON."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ptec.errors import BadFileError, PtecError
from ptec.hf import hub, metadata


def described(processor: Any) -> str:
    """As its preprocessor_config.json would be."""
    return json.dumps(json.loads(processor.to_json_string()), separators=(",", ":"))


def restored(text: str) -> Any:
    transformers = hub.require("transformers")
    with tempfile.TemporaryDirectory() as folder, hub.quiet():
        Path(folder, "preprocessor_config.json").write_text(text, encoding="utf-8")
        try:
            if "image_processor_type" in json.loads(text):
                return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
            return transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers passes on whatever its parsers raise.
            raise BadFileError(f"Cannot load the file's processor: {hub.first_line(error)}") from error


def image_constants(processor: Any, size: tuple[int, int]) -> dict[str, Any]:
    """The app computes (byte * scale - mean) / std for each channel."""
    constants: dict[str, Any] = {metadata.IMAGE_SIZE: list(size)}
    if processor is None:
        return constants
    normalizes, rescales = (getattr(processor, step, False) for step in ("do_normalize", "do_rescale"))
    mean, std = (processor.image_mean, processor.image_std) if normalizes else (0, 1)
    constants[metadata.PROCESSOR] = described(processor)
    if _is_plain(processor, scale := processor.rescale_factor if rescales else 1, mean, std):
        constants[metadata.IMAGE_SCALE] = float(scale)
        constants[metadata.IMAGE_MEAN], constants[metadata.IMAGE_STD] = (_by_channel(x).tolist() for x in (mean, std))
    return constants


def _by_channel(numbers: Any) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64).expand(3)


def _is_plain(processor: Any, scale: float, mean: Any, std: Any) -> bool:
    """Some also swap the channels, or normalize twice. The three constants would mislead an app then."""
    color = (200, 120, 30)
    try:
        planes = pixels(processor, hub.require("PIL.Image").new("RGB", (64, 64), color))[0]
        want = (torch.tensor(color) * scale - _by_channel(mean)) / _by_channel(std)
        return torch.allclose(planes[:, planes.shape[1] // 2, planes.shape[2] // 2].double(), want, atol=1e-3)
    except (PtecError, RuntimeError, TypeError):
        return False


def pixels(processor: Any, image: Any) -> Tensor:
    try:
        with hub.quiet():
            prepared = processor(images=image, return_tensors="pt")
    except Exception as error:  # It checks its settings only now.
        raise PtecError(f"The model's processor failed on the image: {hub.first_line(error)}") from error
    if "pixel_mask" in prepared and not prepared["pixel_mask"].all():
        raise PtecError("The model's processor pads the image and masks the padding, but the file takes no mask.")
    values: Tensor = prepared["pixel_values"]
    return values.float()


def fitted(values: Tensor, largest: list[int], least: int | None, step: int | None) -> Tensor:
    """Stretched to the nearest size that a detector's file takes. Its boxes are shares of the sides, so they hold."""
    size = list(largest)
    if least and step:
        size = [
            min(most, max(least, round(side / step) * step)) for side, most in zip(values.shape[2:], size, strict=True)
        ]
    if size == list(values.shape[2:]):
        return values
    return torch.nn.functional.interpolate(values, size, mode="bilinear", antialias=True)


def sound_constants(processor: Any) -> dict[str, Any]:
    if processor is None:
        return {}
    return {
        metadata.PROCESSOR: described(processor),
        metadata.SAMPLE_RATE: int(processor.sampling_rate),
        metadata.NORMALIZES_SAMPLES: bool(getattr(processor, "do_normalize", False)),
    }


def features(processor: Any, samples: NDArray[np.float32]) -> Tensor:
    """The samples as the model takes them: normalized, or as a spectrogram."""
    try:
        with hub.quiet():
            prepared = processor(samples, sampling_rate=processor.sampling_rate, return_tensors="pt")
    except Exception as error:  # It checks its settings only now.
        raise PtecError(f"The model's processor failed on the clip: {hub.first_line(error)}") from error
    values: Tensor = prepared[processor.model_input_names[0]]
    mask = prepared.get("attention_mask")
    if mask is not None and values.dim() == 3 and mask.shape == values.shape[:2]:
        values = values[:, : int(mask.sum())]  # The file takes no mask, so it must not see the frames that are masked.
    return values.float()
