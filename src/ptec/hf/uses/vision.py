"""Labels and boxes for an image."""

from types import SimpleNamespace
from typing import Any

import torch

from ptec.hf import media, metadata, processing
from ptec.hf.uses import labels
from ptec.hf.uses.compiled import Compiled
from ptec.hf.uses.use import Answer, Request, Use

_USUAL_THRESHOLD = 0.5


def _classified(request: Request) -> Answer:
    file = Compiled(request)
    image = file.image()
    [logits] = file.call("forward", processing.pixels(file.processor, image))
    found = labels.ranked(file, logits[0])
    return Answer([labels.table(found[: labels.SHOWN], "label")], {"labels": found})


def _matched(request: Request) -> Answer:
    """The prompts are the labels."""
    file = Compiled(request)
    image, encodings = file.image(), [file.encode(prompt) for prompt in request.prompt]
    [[seen]] = file.call("image_encoder", processing.pixels(file.processor, image))
    read = torch.stack([file.call_on_text(encoding, "text_encoder")[0] for encoding in encodings])
    logits = read @ seen * file.constant(metadata.LOGIT_SCALE) + file.constant(metadata.LOGIT_BIAS)
    found = labels.ranked(file, logits, list(request.prompt))
    return Answer([labels.table(found, "label")], {"labels": found})


def _boxes(file: Compiled, image: Any, threshold: float) -> list[dict[str, Any]]:
    limits = (file.constant(name) for name in (metadata.MIN_SIDE, metadata.SIDE_STEP))
    pixels = processing.fitted(processing.pixels(file.processor, image), file.constants[metadata.IMAGE_SIZE], *limits)
    logits, boxes = file.call("forward", pixels)
    outputs = SimpleNamespace(logits=labels.require_numbers(logits), pred_boxes=boxes)
    [found] = file.processor.post_process_object_detection(outputs, threshold, [(image.height, image.width)])
    names = file.constants[metadata.LABELS]
    rows = zip(*(found[part].tolist() for part in ("scores", "labels", "boxes")), strict=True)
    return [{"label": names[label], "score": score, "box": box} for score, label, box in sorted(rows, reverse=True)]


def _detected(request: Request) -> Answer:
    file = Compiled(request)
    file.require_output(*media.IMAGE_FORMATS)
    image, threshold = file.image(), _USUAL_THRESHOLD if request.threshold is None else request.threshold
    boxes = _boxes(file, image, threshold)
    if request.output:
        media.write_image(media.with_boxes(image, boxes), request.output)
    rounded = [box | {"box": [round(edge) for edge in box["box"]]} for box in boxes]
    nothing = f"Nothing has a score over {threshold}. --threshold lowers that."
    return Answer([labels.table(rounded, "label", "box") or nothing], {"boxes": boxes})


CLASSIFIER = Use(_classified, needs=("image",))
CLIP = Use(_matched, needs=("image", "prompt"))
DETECTION = Use(_detected, needs=("image",), takes=("output", "threshold"))
