"""From a prompt and an image to a vision-language model's tokens and tiles, by its own processor."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptec.errors import BadFileError, PtecError
from ptec.hf import hub

_TOKENIZER = "tokenizer.json"  # It is large, and lies beside the program already.


class Prepared(NamedTuple):
    tokens: Tensor  # [1, tokens], with an image token for each row that the tiles give.
    tiles: list[Tensor]  # Each is [1, channels, height, width].


def packed(processor: Any) -> str:
    """Its settings and templates, as one text."""
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        paths = [path for path in sorted(Path(folder).iterdir()) if path.suffix in (".json", ".jinja")]
        return json.dumps({path.name: path.read_text(encoding="utf-8") for path in paths if path.name != _TOKENIZER})


def unpacked(text: str, codec: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder, hub.quiet():
        try:
            for name, contents in (json.loads(text) | {_TOKENIZER: codec.to_str()}).items():
                Path(folder, os.path.basename(name)).write_text(contents, encoding="utf-8")
            return hub.require("transformers").AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers passes on whatever its parsers raise.
            raise BadFileError(f"Cannot load the file's processor: {hub.first_line(error)}") from error


def _processed(processor: Any, prompt: str, images: list[Any]) -> Any:
    if not processor.chat_template:
        return processor(text=processor.image_token * len(images) + prompt, images=images or None, return_tensors="pt")
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([{"role": "user", "content": content}], **options)


def prepared(processor: Any, prompt: str, images: list[Any]) -> Prepared:
    """As one message from the user, if the model has a chat template."""
    try:
        with hub.quiet():
            inputs = _processed(processor, prompt, images)
    except Exception as error:  # A template is a program, and may raise anything.
        raise PtecError(f"The model's processor failed on the prompt: {hub.first_line(error)}") from error
    if "pixel_attention_mask" in inputs and not inputs["pixel_attention_mask"].all():
        raise PtecError("The model's processor pads the image and masks the padding, but the file takes no mask.")
    tiles = list(inputs["pixel_values"].float().flatten(0, -4).split(1)) if images else []
    return Prepared(inputs["input_ids"], tiles)


def merged(tokens: Tensor, rows: Tensor, image_rows: list[Tensor], image_token: int) -> Tensor:
    """The tokens' `rows`, with those of the images in place of the image tokens'."""
    places, count = tokens[0] == image_token, sum(part.shape[1] for part in image_rows)
    if places.sum() != count:
        raise PtecError(f"The prompt has {places.sum()} image tokens, but its images give {count} rows.")
    return rows.index_copy(1, places.nonzero()[:, 0], torch.cat(image_rows, 1)) if image_rows else rows
