"""Images and clips, read as a person sees and hears them."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptec import files
from ptec.errors import BadFileError
from ptec.hf import hub


def _unreadable(path: Path, kind: str, formats: str, error: Exception) -> BadFileError:
    found = files.describe(path)
    cause = hub.first_line(error).rstrip(".") if found == "in an unknown format" else f"it is {found}"
    return BadFileError(f"Cannot read {path} as {kind}: {cause}. Give a whole {formats} file.")


def read_image(path: Path) -> Any:
    """An upright RGB image of Pillow's, with white where the file is transparent."""
    pillow, operations = hub.require("PIL.Image"), hub.require("PIL.ImageOps")
    try:
        with pillow.open(path) as stored:
            image = operations.exif_transpose(stored)
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise _unreadable(path, "an image", "PNG, JPEG or WebP", error) from error
    if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them.
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def read_audio(path: Path, rate: int) -> NDArray[np.float32]:
    """One channel, with `rate` samples a second."""
    soundfile, soxr = hub.require("soundfile"), hub.require("soxr")
    try:
        with open(path, "rb") as file:
            channels, stored_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (OSError, soundfile.LibsndfileError) as error:
        cause = ValueError(getattr(error, "error_string", error))
        raise _unreadable(path, "a clip", "WAV, FLAC, MP3 or Ogg", cause) from error
    if not channels.size or not np.isfinite(channels).all():
        raise BadFileError(f"{path} holds {'samples that are not numbers' if channels.size else 'no sound'}.")
    samples: NDArray[np.float32] = channels.mean(1)
    return samples if stored_rate == rate else soxr.resample(samples, stored_rate, rate)
