"""Answering a prompt about an image."""

import torch
from torch import Tensor

from ptec.errors import PtecError
from ptec.hf import generation, media, metadata, tokenizer
from ptec.hf.tasks import vision_prompts
from ptec.hf.tasks.vision_language import DECODER, EMBEDDING, VISION
from ptec.hf.uses.use import Answer, Request, Use
from ptec.runtime.session import Session


class _Reader(generation.Decoding):
    """Its text starts with a prompt, whose image tokens stand for the rows of `tiles`."""

    def __init__(self, request: Request) -> None:
        super().__init__(metadata.read(request.file))
        self.tiles: list[Tensor] = []
        self._session, self._show_step = Session(request.file, request.weights), request.show_step

    def _image_rows(self, number: int, tile: Tensor) -> Tensor:
        self._show_step(f"Reading part {number} of {len(self.tiles)} of the image")
        rows: Tensor = self._session.call(VISION, [tile.contiguous()])[0]
        return rows.clone()

    def _prompt_rows(self, tokens: Tensor) -> Tensor:
        [image_token] = self.constants[metadata.IMAGE_TOKEN]
        image_rows = [self._image_rows(*numbered) for numbered in enumerate(self.tiles, 1)]
        [rows] = self._session.call(EMBEDDING, [tokens.masked_fill(tokens == image_token, 0)])
        return vision_prompts.merged(tokens, rows, image_rows, image_token)

    def logits(self, tokens: list[int], start: int) -> Tensor:
        ids = torch.tensor([tokens])
        rows = self._session.call(EMBEDDING, [ids])[0] if start else self._prompt_rows(ids)
        logits: Tensor = self._session.call(DECODER, [rows, torch.tensor([start])])[0]
        return logits[0]


def _answered(request: Request) -> Answer:
    prompt = generation.checked(request.only_prompt(), request.temperature, request.max_new_tokens)
    images = [media.read_image(request.image)] if request.image else []
    model = _Reader(request)
    if metadata.PROCESSOR_FILES not in model.constants:
        raise PtecError(f"{request.file} has no processor, since its model had none that loads. Call it from an app.")
    codec = tokenizer.read(request.file, request.tokenizer, model.constants)
    processor = vision_prompts.unpacked(model.constants[metadata.PROCESSOR_FILES][0], codec)
    tokens, model.tiles = vision_prompts.prepared(processor, prompt, images)
    return Answer(model.text(codec, tokens[0].tolist(), request.max_new_tokens, request.temperature, request.seed))


USE = Use(_answered, needs=("prompt",), takes=("image", "chat", "max_new_tokens", "temperature"))
