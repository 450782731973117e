"""Images and clips, read as a person sees and hears them, and written."""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptec import files
from ptec.errors import BadFileError, PtecWarning
from ptec.hf import hub

IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
SOUND_FORMATS = {".wav": "WAV", ".flac": "FLAC"}
_AT_MOST_16_BITS = ("PNG", "PPM")
_CUT_SHORT = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)  # In libsndfile's log.
_UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe declares at least this many bytes.
_COLORS = ("#d55e00", "#0072b2", "#007f5f", "#a8508a", "#8a6d00", "#444444")
_PAUSES_A_PIECE = 150  # A pause is looked for at this share of a piece's length: 0.2 s of 30.


def _unreadable(path: Path, kind: str, formats: str, error: Exception) -> BadFileError:
    found = files.describe(path)
    cause = hub.first_line(error).rstrip(".") if found == "in an unknown format" else f"it is {found}"
    return BadFileError(f"Cannot read {path} as {kind}: {cause}. Give a whole {formats} file.")


def _on_white(image: Any) -> Any:
    pillow = hub.require("PIL.Image")
    if image.mode.startswith("I"):  # Pillow would clip these, not scale them.
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def read_image(path: Path) -> Any:
    """An upright RGB image of Pillow's, with white where the file is transparent."""
    pillow, operations = hub.require("PIL.Image"), hub.require("PIL.ImageOps")
    try:
        with pillow.open(path) as stored:
            if stored.mode == "F" or (stored.mode == "I" and stored.format not in _AT_MOST_16_BITS):
                raise ValueError("its pixels have 32 bits, and nothing says which value is white")
            return _on_white(operations.exif_transpose(stored))
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise _unreadable(path, "an image", "PNG, JPEG or WebP", error) from error


def read_audio(path: Path, rate: int) -> NDArray[np.float32]:
    """One channel, with `rate` samples a second."""
    soundfile, soxr = hub.require("soundfile"), hub.require("soxr")
    try:
        with open(path, "rb") as file, soundfile.SoundFile(file) as sound:
            channels = sound.read(sound.frames, dtype="float32", always_2d=True)
            stored_rate, sizes = sound.samplerate, _CUT_SHORT.search(sound.extra_info)
    except (OSError, soundfile.LibsndfileError) as error:
        cause = ValueError(getattr(error, "error_string", error))
        raise _unreadable(path, "a clip", "WAV, FLAC, MP3 or Ogg", cause) from error
    if not channels.size or not np.isfinite(channels).all():
        raise BadFileError(f"{path} holds {'samples that are not numbers' if channels.size else 'no sound'}.")
    if sizes and int(sizes[2]) < 0.99 * int(sizes[1]) and int(sizes[1]) < _UNKNOWN_SIZE:
        share = int(sizes[2]) / int(sizes[1])
        warnings.warn(
            f"{path} is cut short: it has {share:.0%} of the sound that it declares.", PtecWarning, stacklevel=2
        )
    samples: NDArray[np.float32] = channels.mean(1)
    return samples if stored_rate == rate else soxr.resample(samples, stored_rate, rate)


def pieces(samples: NDArray[np.float32], least: int, most: int) -> list[NDArray[np.float32]]:
    """A long clip is cut where it is quietest, and a short one is filled up with silence."""
    found, pause = [], max(1, most // _PAUSES_A_PIECE)
    while len(samples) > most:
        last = min(most, len(samples) - most // 6)  # A model makes up words for a scrap that is left over.
        first = last * 2 // 3
        energy = np.cumsum(np.square(samples[first : last + 1], dtype=np.float64))
        cut = first + int((energy[pause:] - energy[:-pause]).argmin()) + (pause + 1) // 2
        found.append(samples[:cut])
        samples = samples[cut:]
    return [np.pad(piece, (0, max(0, least - len(piece)))) for piece in (*found, samples)]


def with_boxes(image: Any, boxes: list[dict[str, Any]]) -> Any:
    """A copy. Each box has a "label", a "score", and as "box" its left, top, right and bottom."""
    drawn, unit = image.copy(), max(1, round(max(image.size) / 400))
    pen, font = hub.require("PIL.ImageDraw").Draw(drawn), hub.require("PIL.ImageFont").load_default(8 + 4 * unit)
    names = sorted({box["label"] for box in boxes})
    for box in reversed(boxes):  # The best ends on top.
        color, caption = _COLORS[names.index(box["label"]) % len(_COLORS)], f"{box['label']} {box['score']:.2f}"
        left, top, right, bottom = np.clip(box["box"], 0, [image.width - 1, image.height - 1] * 2).tolist()
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=color, width=unit)
        pen.rectangle(pen.textbbox((left + unit, top), caption, font), fill=color)
        pen.text((left + unit, top), caption, "white", font)
    return drawn


def _write(contents: io.BytesIO, path: Path) -> None:
    with files.atomic_write(path) as file:
        file.write(contents.getvalue())


def write_image(image: Any, path: Path) -> None:
    image.save(contents := io.BytesIO(), IMAGE_FORMATS[files.suffix(path)])
    _write(contents, path)


def write_audio(samples: NDArray[np.float32], rate: int, path: Path) -> None:
    contents = io.BytesIO()
    hub.require("soundfile").write(
        contents, samples.clip(-1, 1), rate, "PCM_16", format=SOUND_FORMATS[files.suffix(path)]
    )
    _write(contents, path)
