"""Streaming text from a language model's file."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ptec.dtypes import DType
from ptec.errors import PtecError
from ptec.files import StrPath
from ptec.hf import hub, metadata
from ptec.hf.tokenizer import read as read_tokenizer
from ptec.runtime.inputs import tensor_inputs
from ptec.runtime.session import Session


class Decoding(ABC):
    """A file that gives the logits of the next token."""

    def __init__(self, constants: dict[str, list[Any]]) -> None:
        self.constants = constants
        [self.max_length] = constants.get(metadata.MAX_LENGTH) or constants[metadata.CHUNK_LENGTH]

    @abstractmethod
    def logits(self, tokens: list[int], start: int) -> Tensor:
        """Of the token after `tokens`, which go into the cache from the position `start`."""

    def continuation(self, prompt: list[int], temperature: float = 0.0, seed: int | None = None) -> Iterator[int]:
        """Tokens, until an end token or until the cache is full."""
        random = torch.Generator()
        random.manual_seed(random.seed() if seed is None else seed % 2**64)
        tokens, start = prompt, 0
        while start + len(tokens) <= self.max_length:
            token = sample(self.logits(tokens, start), temperature, random)
            if token in self.constants.get(metadata.EOS, ()):
                return
            yield token
            tokens, start = [token], start + len(tokens)

    def text(
        self, codec: Any, prompt: list[int], max_new_tokens: int | None, temperature: float, seed: int | None
    ) -> Iterator[str]:
        if not prompt:
            raise PtecError("The prompt is empty, and the model has no token to start from. Give some text.")
        if len(prompt) > self.max_length:
            raise PtecError(
                f"The prompt has {len(prompt)} tokens, but the model holds only {self.max_length}. "
                "Shorten it, or compile with a larger --max-length."
            )
        most = self.max_length if max_new_tokens is None else min(max_new_tokens, self.max_length)
        return pieces(codec, prompt, itertools.islice(self.continuation(prompt, temperature, seed), most))


class LanguageModel(Decoding):
    """Any file that follows the conventions of ExecuTorch's TextLLMRunner and has a cache, ours or not."""

    def __init__(self, path: StrPath, weights: StrPath | None = None) -> None:
        constants = metadata.read(path)
        if metadata.CHUNK_LENGTH not in constants:
            raise PtecError(
                f"{path} is not a language model: it has no method {metadata.CHUNK_LENGTH}. "
                "Make one with `ptec compile hf:NAME`."
            )
        super().__init__(constants)
        self._session = Session(path, weights)
        inputs = tensor_inputs(self._session.method("forward"))
        if [(x.dtype, len(x.sizes)) for x in inputs] != [(DType.int64, 2), (DType.int64, 1)]:
            raise PtecError(f"Cannot generate with {path}: its forward must take tokens and their position, as int64.")
        tokens, position = inputs
        self._chunk_length = tokens.sizes[1]
        self._takes_all_positions = position.sizes[0] > 1

    def logits(self, tokens: list[int], start: int) -> Tensor:
        for chunk in torch.split(torch.tensor([tokens]), self._chunk_length, dim=1):
            positions = torch.arange(start, start + (chunk.shape[1] if self._takes_all_positions else 1))
            result: Tensor = self._session.call("forward", [chunk, positions])[0]
            start += chunk.shape[1]
        return result.reshape(-1, result.shape[-1])[-1]


def sample(logits: Tensor, temperature: float, random: torch.Generator) -> int:
    if not logits.max().isfinite():
        raise PtecError("The model gave logits that are not numbers. Compare it with eager by `ptec check`.")
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / temperature).exp()
    return int(torch.multinomial(weights, 1, generator=random))


def _as_chat(prompt: str, constants: dict[str, list[Any]]) -> str:
    if metadata.CHAT_TEMPLATE not in constants:
        raise PtecError("This model has no chat template. Leave out --chat.")
    template, bos, eos = constants[metadata.CHAT_TEMPLATE]
    render = hub.require("transformers.utils.chat_template_utils").render_jinja_template  # It renders in a sandbox.
    messages = [{"role": "user", "content": prompt}]
    try:
        [text], _ = render(
            [messages], chat_template=template, add_generation_prompt=True, bos_token=bos or "", eos_token=eos or ""
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise PtecError(f"The model's chat template failed: {hub.first_line(error)}. Leave out --chat.") from error
    return str(text)


def checked(prompt: str, temperature: float, max_new_tokens: int | None) -> str:
    if not 0 <= temperature < math.inf:
        raise PtecError(f"The temperature must be 0 or more, not {temperature}.")
    if max_new_tokens is not None and max_new_tokens < 0:
        raise PtecError(f"--max-new-tokens must be 0 or more, not {max_new_tokens}.")
    if prompt != prompt.encode(errors="replace").decode():
        raise PtecError("The prompt is not valid UTF-8.")
    return prompt


def pieces(codec: Any, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """A character may take several tokens, and a token's text may depend on those before it."""
    new_stream = partial(hub.require("tokenizers.decoders").DecodeStream, skip_special_tokens=True)
    stream = new_stream(ids=prompt)
    unshown: list[int] = []
    for token in tokens:
        unshown.append(token)
        try:
            piece = stream.step(codec, token)
        except Exception:  # A stray byte changes the text of the bytes before it, and the library raises this type.
            piece, stream = codec.decode(unshown), new_stream(ids=[token])
        if piece:
            unshown.clear()
            yield piece


def generate(
    path: StrPath,
    prompt: str,
    *,
    tokenizer: StrPath | None = None,
    weights: StrPath | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    seed: int | None = None,
    chat: bool = False,
) -> Iterator[str]:
    """The text that follows `prompt`, piece by piece. With `chat`, the reply to it."""
    prompt = checked(prompt, temperature, max_new_tokens)
    model = LanguageModel(path, weights)
    codec = read_tokenizer(path, tokenizer, model.constants)
    text = _as_chat(prompt, model.constants) if chat else prompt
    tokens = codec.encode(text, add_special_tokens=not chat).ids or model.constants.get(metadata.BOS, [])
    return model.text(codec, tokens, max_new_tokens, temperature, seed)
