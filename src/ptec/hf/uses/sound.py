"""Text and labels for a clip by a model without state, and speech for a text."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ptec.errors import PtecError
from ptec.hf import media, metadata, processing, tokenizer
from ptec.hf.uses import labels
from ptec.hf.uses.compiled import Compiled
from ptec.hf.uses.use import Answer, Request, Use


def in_pieces(file: Compiled, samples: NDArray[np.float32]) -> Iterator[NDArray[np.float32]]:
    """Of lengths that the file takes."""
    pieces = media.pieces(samples, file.constant(metadata.MIN_SAMPLES), file.constant(metadata.MAX_SAMPLES))
    for number, piece in enumerate(pieces, 1):
        file.request.show_step(f"Listening to part {number} of {len(pieces)}")
        yield piece


def _logits(file: Compiled, samples: NDArray[np.float32]) -> Tensor:
    return labels.require_numbers(file.call("forward", processing.features(file.processor, samples))[0][0])


def _text(file: Compiled, frames: list[int]) -> str:
    if isinstance(file.tokenizer, tokenizer.InPython):  # It merges the repeats and drops the blanks.
        return file.tokenizer.decode(frames, skip_special_tokens=False)
    blank = file.constant(metadata.BLANK)
    return str(file.tokenizer.decode([token for token, _ in itertools.groupby(frames) if token != blank]))


def _transcribed(request: Request) -> Answer:
    file = Compiled(request)
    texts = [_text(file, _logits(file, piece).argmax(-1).tolist()).strip() for piece in in_pieces(file, file.clip())]
    return Answer([" ".join(filter(None, texts))])


def _classified(request: Request) -> Answer:
    file = Compiled(request)
    first, *rest = in_pieces(file, file.clip())
    if rest:
        seconds = file.constant(metadata.MAX_SAMPLES) / file.constant(metadata.SAMPLE_RATE)
        raise PtecError(f"{request.file} takes at most {seconds:g} s. Cut the clip, or raise --max-length.")
    found = labels.ranked(file, _logits(file, first))
    return Answer([labels.table(found[: labels.SHOWN], "label")], {"labels": found})


def _spoken(request: Request) -> Answer:
    assert request.output
    file = Compiled(request)
    file.require_output(*media.SOUND_FORMATS)
    try:
        ids = file.encode(request.only_prompt()).ids
    except ImportError as error:
        raise PtecError("This model reads phonemes. Install espeak-ng, and run: pip install phonemizer") from error
    if set(ids) == {file.constant(metadata.BLANK)}:
        raise PtecError("The text has nothing that the model can read. Give some words in its language.")
    [[samples]], rate = file.call("forward", torch.tensor([ids])), file.constant(metadata.SAMPLE_RATE)
    media.write_audio(labels.require_numbers(samples).numpy(), rate, request.output)
    data = {"output": str(request.output), "seconds": len(samples) / rate, "sample_rate": rate}
    return Answer([f"Wrote {request.output}, {len(samples) / rate:.1f} s"], data)


CTC = Use(_transcribed, needs=("audio",))
CLASSIFIER = Use(_classified, needs=("audio",))
SPEAKING = Use(_spoken, needs=("prompt", "output"))
