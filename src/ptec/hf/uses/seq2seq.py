"""Text from an encoder and a decoder, one token at a time."""

import json
import math
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ptec.errors import PtecError, PtecWarning
from ptec.hf import hub, metadata, processing
from ptec.hf.generation import sample
from ptec.hf.uses.compiled import Compiled
from ptec.hf.uses.sound import in_pieces
from ptec.hf.uses.use import Answer, Request, Use

_TIMES_A_SECOND = 50  # Of Whisper's timestamps.
_LONGEST_CODE = 3  # Of Whisper's languages.
_LANGUAGE_TOKENS = ("<|{}|>", "__{}__", "{}")  # As Whisper, M2M100, and NLLB and mBART write them.


def _penalties(file: Compiled, source: Tensor, limit: int) -> list[Callable[[Tensor, Tensor], Tensor]]:
    """transformers' own, for the settings that depend on the tokens so far. `limit` counts the start token."""
    settings, ends = json.loads(file.constant(metadata.GENERATION)), file.constants.get(metadata.EOS)
    if settings.get("repetition_penalty") == 1:
        del settings["repetition_penalty"]
    makers: dict[str, Callable[[Any, Any], Any]] = {
        "repetition_penalty": lambda kinds, value: kinds.RepetitionPenaltyLogitsProcessor(float(value)),
        "no_repeat_ngram_size": lambda kinds, value: kinds.NoRepeatNGramLogitsProcessor(value),
        "encoder_no_repeat_ngram_size": lambda kinds, value: kinds.EncoderNoRepeatNGramLogitsProcessor(value, source),
        "bad_words_ids": lambda kinds, value: kinds.NoBadWordsLogitsProcessor(value, ends),
        "min_length": lambda kinds, value: kinds.MinLengthLogitsProcessor(value, ends),
        "min_new_tokens": lambda kinds, value: kinds.MinLengthLogitsProcessor(value + 1, ends),
        "forced_eos_token_id": lambda kinds, value: kinds.ForcedEOSTokenLogitsProcessor(limit, value),
    }
    return [make(hub.require("transformers"), settings[name]) for name, make in makers.items() if name in settings]


def _language(file: Compiled) -> list[int]:
    """The token that follows the start, if the user chose one."""
    if (code := file.request.language) is None:
        return []
    is_task = metadata.NO_TIMESTAMPS in file.constants and len(code) > _LONGEST_CODE  # As "translate" is.
    for form in () if is_task else _LANGUAGE_TOKENS:
        token = file.tokenizer.token_to_id(form.format(code))
        if token is not None and (form != "{}" or not file.tokenizer.decode([token])):
            return [token]
    raise PtecError(f"The model has no token for the language {code}. Give its code, such as de or deu_Latn.")


def generated(file: Compiled, source: Tensor, forced: list[int], timed: bool = False) -> Iterator[int]:
    """The tokens after the start, of which the first are `forced`. With `timed`, Whisper's include timestamps."""
    request, ends = file.request, file.constants.get(metadata.EOS, [])
    if not math.isfinite(request.temperature):
        raise PtecError(f"The temperature must be 0 or more, not {request.temperature}.")
    random = torch.Generator()
    random.manual_seed(random.seed() if request.seed is None else request.seed)
    most = file.constant(metadata.MAX_LENGTH)
    steps = min(most, request.max_new_tokens or most)
    penalties, tokens = _penalties(file, source, steps + 1), [file.constant(metadata.DECODER_START)]
    [encoded] = file.call("encoder", source)
    for at in range(steps):
        [[logits]] = file.call("text_decoder", torch.tensor([tokens[-1:]]), encoded, torch.tensor([at]))
        for penalty in penalties:
            logits = penalty(torch.tensor([tokens]), logits)
        if forced and at == 0 and int(logits.argmax()) == file.constant(metadata.NO_TIMESTAMPS):
            raise PtecError(f"{request.file} knows only one language. Leave out --language.")
        token = forced[at] if at < len(forced) else sample(logits[0], request.temperature, random)
        if token in ends:
            return
        if timed and token == file.constant(metadata.NO_TIMESTAMPS):
            settings = SimpleNamespace(no_timestamps_token_id=token, eos_token_id=ends[0], bos_token_id=ends[0])
            penalties.append(hub.require("transformers").WhisperTimeStampLogitsProcessor(settings, len(tokens)))
            token += 1  # The time 0.
        tokens.append(token)
        yield token
    if steps != request.max_new_tokens:
        warnings.warn(f"The text is cut at {most} tokens, which is all that the file holds.", PtecWarning, stacklevel=2)


def _features(file: Compiled, samples: NDArray[np.float32]) -> Tensor:
    if "mel" in file.session.methods:
        return file.call("mel", torch.from_numpy(samples))[0]
    return processing.features(file.processor, samples)


def transcript(file: Compiled, samples: NDArray[np.float32]) -> str:
    return str(file.tokenizer.decode(list(generated(file, _features(file, samples), _language(file))))).strip()


def finished(tokens: list[int], zero: int) -> tuple[list[int], int | None]:
    """A window's tokens without a phrase that its end cut off, and the time at which that phrase starts, if one does.

    Tokens from `zero` on are times. One ends a phrase, and the next starts another.
    """
    is_time = [token >= zero for token in tokens]
    starts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    if not starts or is_time[-2:] == [False, True]:
        return tokens, None
    return tokens[: starts[-1]], tokens[starts[-1] - 1] - zero


def _by_timestamps(file: Compiled, samples: NDArray[np.float32]) -> str:
    """Each window starts where the last whole phrase ended, so one that the model gives up on early loses nothing."""
    window, zero = file.constant(metadata.MAX_SAMPLES), file.constant(metadata.NO_TIMESTAMPS) + 1
    rate, language = file.constant(metadata.SAMPLE_RATE), _language(file)
    start, texts = 0, []
    while start < len(samples) - rate // _TIMES_A_SECOND:
        file.request.show_step(f"Listening at {start // rate} s of {len(samples) // rate}")
        tokens = list(generated(file, _features(file, samples[start : start + window]), language, timed=True))
        language = [token for token in tokens[:1] if token < zero]  # The first window settles it.
        tokens, time = finished(tokens, zero)
        texts.append(file.tokenizer.decode([token for token in tokens if token < zero]).strip())
        start += min(window, time * rate // _TIMES_A_SECOND) if time else window
    return " ".join(filter(None, texts))


def _transcribed(request: Request) -> Answer:
    file = Compiled(request)
    samples = file.clip()
    if len(samples) > file.constant(metadata.MAX_SAMPLES) and metadata.NO_TIMESTAMPS in file.constants:
        return Answer([_by_timestamps(file, samples)])
    return Answer([" ".join(filter(None, (transcript(file, piece) for piece in in_pieces(file, samples))))])


def _rewritten(request: Request) -> Answer:
    file = Compiled(request)
    tokens = []
    for token in generated(file, torch.tensor([file.encode(request.only_prompt()).ids]), _language(file)):
        tokens.append(token)
        request.show_step(f"Generating token {len(tokens)}")
    return Answer([file.tokenizer.decode(tokens).strip()])


_SETTINGS = ("language", "max_new_tokens", "temperature")
SPEECH = Use(_transcribed, needs=("audio",), takes=_SETTINGS)
TEXT = Use(_rewritten, needs=("prompt",), takes=_SETTINGS)
