"""Text from an encoder and a decoder, one token at a time."""

import json
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ptec.errors import PtecError, PtecWarning
from ptec.hf import hub, metadata, processing
from ptec.hf.generation import sample
from ptec.hf.uses.compiled import Compiled
from ptec.hf.uses.sound import with_progress
from ptec.hf.uses.use import Answer, Request, Use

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
    for form in _LANGUAGE_TOKENS:
        token = file.tokenizer.token_to_id(form.format(code))
        if token is not None and (form != "{}" or not file.tokenizer.decode([token])):
            return [token]
    raise PtecError(f"The model has no token for the language {code}. Give its code, such as de or deu_Latn.")


def generated(file: Compiled, source: Tensor) -> Iterator[int]:
    request, ends = file.request, file.constants.get(metadata.EOS, ())
    if not math.isfinite(request.temperature):
        raise PtecError(f"The temperature must be 0 or more, not {request.temperature}.")
    random = torch.Generator()
    random.manual_seed(random.seed() if request.seed is None else request.seed)
    forced, most = _language(file), file.constant(metadata.MAX_LENGTH)
    steps = min(most, request.max_new_tokens or most)
    penalties, tokens = _penalties(file, source, steps + 1), [file.constant(metadata.DECODER_START)]
    [encoded] = file.call("encoder", source)
    for at in range(steps):
        [[logits]] = file.call("text_decoder", torch.tensor([tokens[-1:]]), encoded, torch.tensor([at]))
        for penalty in penalties:
            logits = penalty(torch.tensor([tokens]), logits)
        tokens.append(forced[at] if at < len(forced) else sample(logits[0], request.temperature, random))
        if at == most - 1 and request.max_new_tokens is None:
            warnings.warn(
                f"The text is cut at {most} tokens, which is all that the file holds.", PtecWarning, stacklevel=2
            )
        if tokens[-1] in ends:
            return
        yield tokens[-1]


def transcript(file: Compiled, samples: NDArray[np.float32]) -> str:
    if "mel" in file.session.methods:
        [features] = file.call("mel", torch.from_numpy(samples))
    else:
        features = processing.features(file.processor, samples)
    return str(file.tokenizer.decode(list(generated(file, features)))).strip()


def _transcribed(request: Request) -> Answer:
    file = Compiled(request)
    pieces = file.clip()
    _language(file)  # A bad tokenizer or code is refused before the work.
    return Answer([" ".join(filter(None, (transcript(file, piece) for piece in with_progress(file, pieces))))])


def _rewritten(request: Request) -> Answer:
    file = Compiled(request)
    tokens = []
    for token in generated(file, torch.tensor([file.encode(request.only_prompt()).ids])):
        tokens.append(token)
        request.show_step(f"Generating token {len(tokens)}")
    return Answer([file.tokenizer.decode(tokens).strip()])


_SETTINGS = ("language", "max_new_tokens", "temperature")
SPEECH = Use(_transcribed, needs=("audio",), takes=_SETTINGS)
TEXT = Use(_rewritten, needs=("prompt",), takes=_SETTINGS)
