"""The tokens that a model's generation settings rule out. A runner knows of none, so the decoder's logits do."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Rule(NamedTuple):
    """Which tokens may follow any of the tokens `after`, or else the token at `position`."""

    allowed: Tensor
    after: tuple[int, ...] = ()
    position: int = 0


class Steering(nn.Module):
    biases: Tensor

    def __init__(self, usual: Tensor, rules: list[Rule]) -> None:
        """No two rules apply at once. Where none does, `usual` says which tokens are allowed."""
        super().__init__()
        self.is_idle = not rules and bool(usual.all())
        self.occasions = [(rule.after, rule.position) for rule in rules]
        self.register_buffer("biases", torch.where(torch.stack([usual, *(x.allowed for x in rules)]), 0.0, -torch.inf))

    def forward(self, logits: Tensor, token: Tensor, position: Tensor) -> Tensor:
        if self.is_idle:
            return logits
        row = torch.zeros_like(position)
        for number, (after, at) in enumerate(self.occasions, 1):
            row = torch.where((token == torch.tensor(after)).any(1) if after else position == at, number, row)
        return logits + self.biases.index_select(0, row)


def _marked(size: int, tokens: Iterable[int] | None) -> Tensor:
    return torch.isin(torch.arange(size), torch.tensor(list(tokens or ()), dtype=torch.long))


def _spoken_languages(settings: Any) -> dict[str, int]:
    return getattr(settings, "lang_to_id", None) or {} if getattr(settings, "is_multilingual", True) else {}


def _whisper_prompt(settings: Any) -> list[tuple[int, ...]]:
    """The choices for each token of the prompt: the start, a language, a task, and the mark for no timestamps."""
    forced = dict(getattr(settings, "forced_decoder_ids", None) or ())
    prompt: list[tuple[int, ...]] = [(settings.decoder_start_token_id,)]
    if languages := _spoken_languages(settings):
        name = str(getattr(settings, "language", None)).lower()
        code = _language_codes().get(name, name.strip("<|>"))
        language = languages.get(f"<|{code}|>") or forced.get(1)
        tasks = getattr(settings, "task_to_id", None) or {}
        task = tasks.get(getattr(settings, "task", None)) or forced.get(2) or tasks.get("transcribe")
        prompt += [(language,) if language else tuple(languages.values()), *([(task,)] if task else [])]
    return [*prompt, (settings.no_timestamps_token_id,)]


def _language_codes() -> dict[str, str]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return dict(TO_LANGUAGE_CODE)


def steering(settings: Any, size: int) -> Steering:
    """For logits of that size, from a GenerationConfig."""
    ends = _marked(size, [end] if isinstance(end := settings.eos_token_id, int) else end)
    bad = _marked(size, [word[0] for word in settings.bad_words_ids or () if len(word) == 1]) & ~ends
    usual = ~(_marked(size, settings.suppress_tokens) | bad)
    first = usual & ~_marked(size, settings.begin_suppress_tokens)
    if getattr(settings, "no_timestamps_token_id", None) is not None:
        # By token and not by position, so that an app can put earlier text before the prompt, or choose otherwise.
        prompt = _whisper_prompt(settings)
        peers = [
            tuple(_spoken_languages(settings).values()),
            tuple((getattr(settings, "task_to_id", None) or {}).values()),
        ]
        occasions = [next((group for group in peers if choices[0] in group), choices) for choices in prompt]
        allowed = [*(_marked(size, choices) for choices in prompt[1:]), first]
        return Steering(usual, [Rule(tokens, after) for tokens, after in zip(allowed, occasions, strict=True)])
    forced = dict(getattr(settings, "forced_decoder_ids", None) or ())
    if settings.forced_bos_token_id is not None:
        forced[1] = settings.forced_bos_token_id
    rules = [Rule(_marked(size, [token]), position=at - 1) for at, token in forced.items() if token is not None]
    return Steering(usual, rules if first.equal(usual) else [*rules, Rule(first, position=max(forced, default=0))])
