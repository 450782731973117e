"""A file, with the tokenizer and the processor that it names."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ptec import files
from ptec.errors import PtecError
from ptec.hf import media, metadata, processing, tokenizer
from ptec.hf.uses.use import Request
from ptec.runtime.session import Session


class Compiled:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.constants = metadata.read(request.file)

    @cached_property
    def session(self) -> Session:
        return Session(self.request.file, self.request.weights)

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer.read(self.request.file, self.request.tokenizer, self.constants)

    @cached_property
    def processor(self) -> Any:
        return processing.restored(self._of_processor(metadata.PROCESSOR))

    def constant(self, name: str, default: Any = None) -> Any:
        """Of a method that gives one value."""
        return self.constants.get(name, [default])[0]

    def _of_processor(self, name: str) -> Any:
        if name not in self.constants:
            raise PtecError(
                f"{self.request.file} does not say how to prepare its inputs, since its model had no "
                "preprocessor_config.json. Save one with the model and compile again, or give tensors with --input."
            )
        return self.constant(name)

    def call(self, method: str, *inputs: Tensor) -> list[Tensor]:
        return self.session.call(method, inputs)

    def encode(self, text: str, pair: str | None = None) -> Any:
        if any(x != x.encode(errors="replace").decode() for x in (text, pair or "")):
            raise PtecError("The text is not valid UTF-8.")
        encoding, most = self.tokenizer.encode(text, pair), self.constant(metadata.CHUNK_LENGTH)
        if not encoding.ids:
            raise PtecError("The text has nothing that the model can read. Give some words.")
        if len(encoding.ids) > most:
            raise PtecError(
                f"The text has {len(encoding.ids)} tokens, but the file takes only {most}. "
                "Shorten it, or compile with a larger --max-length."
            )
        return encoding

    def call_on_text(self, encoding: Any, method: str = "forward") -> list[Tensor]:
        """Gives the results without their axis of the batch."""
        padding = max(0, self.constant(metadata.MIN_LENGTH, 1) - len(encoding.ids))
        ids = torch.tensor([encoding.ids + [self.constant(metadata.PAD, 0)] * padding])
        types = torch.tensor([encoding.type_ids]) * self.constant(metadata.USES_TOKEN_TYPES, True)
        inputs = ids, torch.ones_like(ids), types
        return [x[0] for x in self.call(method, *inputs[: len(self.session.method(method).inputs)])]

    def image(self) -> Any:
        assert self.request.image
        return media.read_image(self.request.image)

    def clip(self) -> NDArray[np.float32]:
        assert self.request.audio
        return media.read_audio(self.request.audio, self._of_processor(metadata.SAMPLE_RATE))

    def require_output(self, *suffixes: str) -> None:
        if (output := self.request.output) and files.suffix(output) not in suffixes:
            raise PtecError(f"Cannot tell the format of {output}. End its name with {' or '.join(suffixes)}.")
