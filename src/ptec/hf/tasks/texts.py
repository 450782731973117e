"""What a language model is calibrated and measured on: the user's text, or text that it writes itself."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ptec.api.model import Model, Sample, Samples, Trial
from ptec.errors import PtecError
from ptec.hf import hub

_FITTING = (32, 256)  # Texts, and the tokens in each.
_HELD_OUT = (8, 128)
_LEAST_TOKENS = 64
_MOST_CHARACTERS = 1 << 22
_CHAT_SHARE = 4  # One text in so many starts as a conversation.
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # By model, and by release of transformers.
_MARK = "\ue000"


@dataclass(frozen=True)
class _Texts:
    model: Any
    tokenizer: Any
    chunk_length: int
    max_length: int

    @property
    def _vocabulary(self) -> int:
        size: int = self.model.config.get_text_config().vocab_size
        return size

    def _opening(self, is_chat: bool = False) -> list[int]:
        """The tokens that come before a text, or before what a user says."""
        if self.tokenizer is None:
            return []
        tokens = [token for token in self.tokenizer.encode("")[:1] if token == self.tokenizer.bos_token_id]
        if is_chat and self.tokenizer.chat_template:
            try:
                chat = self.tokenizer.apply_chat_template([{"role": "user", "content": _MARK}], tokenize=False)
            except Exception:  # A template may raise anything, and plain text will do.
                chat = _MARK
            tokens = self.tokenizer.encode(chat.partition(_MARK)[0], add_special_tokens=False) or tokens
        return [token for token in tokens if token < self._vocabulary]

    def _written(self, count: int, length: int, seed: int) -> Tensor:
        """Each text starts from a random token, among the early ones, which are the common words."""
        random, length = torch.Generator().manual_seed(seed), min(length, self.max_length)
        words = torch.randint(self._vocabulary // 100, self._vocabulary // 10 + 1, (count,), generator=random).tolist()
        tokens = torch.full((count, length), -1)
        for row, word in enumerate(words):
            is_chat = row % _CHAT_SHARE == _CHAT_SHARE - 1
            given = [*self._opening(is_chat), word][: (length + 1) // 2]
            tokens[row, : len(given)] = torch.tensor(given)
        known = inspect.signature(self.model.forward).parameters
        name, cache = next((name for name in _CACHE_NAMES if name in known), _CACHE_NAMES[-1]), None
        for at in range(1, length):
            unseen = tokens[:, :at] if cache is None else tokens[:, at - 1 : at]
            with hub.quiet(), torch.no_grad():
                result = self.model(input_ids=unseen, use_cache=True, return_dict=True, **{name: cache})
            cache, sums = result.get(name), result.logits[:, -1].softmax(-1).cumsum(-1)
            drawn = torch.searchsorted(sums, torch.rand(count, 1, generator=random) * sums[:, -1:])[:, 0]
            tokens[:, at] = tokens[:, at].where(tokens[:, at] >= 0, drawn.clamp(max=sums.shape[1] - 1))
        return tokens

    def _cut(self, tokens: Tensor, count: int, length: int) -> Tensor:
        """Pieces from all over the text."""
        opening = torch.tensor(self._opening(), dtype=torch.long)
        length = min(min(length, self.max_length) - len(opening), len(tokens))
        starts = torch.linspace(0, len(tokens) - length, min(count, len(tokens) // length)).long().tolist()
        return torch.stack([torch.cat([opening, tokens[start : start + length]]) for start in starts])

    def _in_chunks(self, tokens: Tensor) -> list[Trial]:
        return [
            Trial("forward", (tokens[None, start : start + self.chunk_length].clone(), torch.tensor([start])), [])
            for start in range(0, len(tokens), self.chunk_length)
        ]

    def _scored(self, tokens: Tensor) -> Sample:
        """The first half is the prompt. The rest goes a token at a time, beside transformers' own logits."""
        with hub.quiet(), torch.no_grad():
            logits = self.model(input_ids=tokens[None], use_cache=False, return_dict=True).logits
        half = len(tokens) // 2
        return self._in_chunks(tokens[:half]) + [
            Trial("forward", (tokens[None, at : at + 1].clone(), torch.tensor([at])), [logits[:, at].clone()])
            for at in range(half, len(tokens))
        ]

    def _tokens_of(self, text: str) -> Tensor:
        if self.tokenizer is None:
            raise PtecError("The model has no tokenizer to read a text with. Leave out --calibrate, and it writes one.")
        with hub.quiet():
            tokens = self.tokenizer.encode(text[:_MOST_CHARACTERS], add_special_tokens=False)
        tokens = [token for token in tokens if token < self._vocabulary]
        if len(tokens) < _LEAST_TOKENS:
            raise PtecError(
                f"The text to calibrate on has {len(tokens)} tokens. Give at least {_LEAST_TOKENS}, and better 10,000. "
                "Or leave out --calibrate, and the model writes its own."
            )
        return torch.tensor(tokens)

    def samples_in(self, text: str | None) -> Samples:
        if text is None:
            return Samples(
                lambda: [*map(self._in_chunks, self._written(*_FITTING, seed=0))],
                lambda: [*map(self._scored, self._written(*_HELD_OUT, seed=1))],
            )
        tokens = self._tokens_of(text)
        end = len(tokens) * 7 // 8
        return Samples(
            lambda: [*map(self._in_chunks, self._cut(tokens[:end], *_FITTING))],
            lambda: [*map(self._scored, self._cut(tokens[end:], *_HELD_OUT))],
        )


def attach(model: Model, original: Any, tokenizer: Any, chunk_length: int, max_length: int) -> None:
    """For a model whose `forward` takes tokens and the position of the first."""
    model._samples_in = _Texts(original, tokenizer, chunk_length, max_length).samples_in
    model._scores = "tokens"
