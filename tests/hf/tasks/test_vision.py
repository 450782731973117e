"""Tasks that take an image, from a folder to what `ptec run` prints, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from ptec import load
from ptec.hf import metadata
from tests.cli.support import ptec  # noqa: F401
from tests.hf import models
from tests.hf.models import ENCODER, VOCABULARY
from tests.hf.tasks.support import built, picture, saved, word_tokenizer

SQUARE = {"height": 32, "width": 32}


def prepared(processor):
    picture().save("a.png")
    return processor(picture(), return_tensors="pt").pixel_values


def test_a_classifier_gives_labels_and_says_how_to_prepare_an_image(ptec):  # noqa: F811
    names = {0: "cat", 1: "dog\x1b[2J", 2: "owl"}
    model = models.saved("tiny", "ViTForImageClassification", **ENCODER, image_size=32, patch_size=8, id2label=names)
    processor = transformers.ViTImageProcessorPil(size=SQUARE, image_mean=[0.1, 0.2, 0.3])
    want = model(prepared(processor)).logits[0].softmax(0).tolist()
    ptec("compile", "hf:tiny", "-o", "m.pte")
    ptec("run", "m.pte", "--image", "a.png", ok=False).assert_fails_with("preprocessor_config.json")
    processor.save_pretrained("tiny")
    found = built(ptec, "--max-batch", "3")[1]("--image", "a.png")["labels"]
    assert {x["label"]: x["score"] for x in found} == pytest.approx(
        dict(zip(names.values(), want, strict=True)), abs=1e-5
    )
    assert "\x1b" not in ptec("run", "m.pte", "--image", "a.png").out
    assert load("m.pte").run(torch.zeros(3, 3, 32, 32))[0].shape == (3, 3)
    constants = metadata.read("m.pte")
    facts = [constants[f"get_image_{name}"] for name in ("size", "scale", "mean", "std")]
    assert facts == [[32, 32], [1 / 255], [0.1, 0.2, 0.3], [0.5] * 3]


def test_a_detector_gives_the_processors_boxes_and_draws_them(ptec):  # noqa: F811
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 100, "longest_edge": 150})
    model = saved("detr", processor)
    [want] = processor.post_process_object_detection(model(prepared(processor)), 0, [(70, 90)])
    boxes = built(ptec)[1]("--image", "a.png", "--threshold", "0", "-o", "boxes.png")["boxes"]
    assert [box["score"] for box in boxes] == pytest.approx(sorted(want["scores"].tolist())[::-1], abs=1e-4)
    np.testing.assert_allclose(np.sort([box["box"] for box in boxes], 0), np.sort(want["boxes"], 0), atol=0.05)
    assert 0 < np.mean(np.asarray(Image.open("boxes.png")) != np.asarray(picture())) < 1
    picture(300, 4).save("thin.png")
    assert "Nothing has a score over 1" in ptec("run", "m.pte", "--image", "thin.png", "--threshold", "1").out
    ptec("run", "m.pte", "--image", "a.png", "-o", "a.png", ok=False).assert_fails_with("would overwrite")
    ptec("run", "m.pte", "--image", "a.png", "-o", "a.npy", ok=False).assert_fails_with(".png")


@pytest.mark.parametrize(("family", "padding"), [("clip", False), ("siglip", "max_length")])
def test_prompts_are_labels_for_clip(family, padding, ptec):  # noqa: F811
    tokenizer, processor = word_tokenizer(VOCABULARY), transformers.ViTImageProcessorPil(size=SQUARE)
    text = {**models.TEXT_ENCODER, "eos_token_id": tokenizer.sep_token_id, "bos_token_id": 2, "pad_token_id": 0}
    model, pixels = saved(family, tokenizer, processor, text_config=text), prepared(processor)
    prompts = "a fox", "the dog ran"
    ids = [tokenizer(prompt, padding=padding, max_length=40, return_tensors="pt").input_ids for prompt in prompts]
    logits = torch.cat([model(x, pixel_values=pixels).logits_per_image[0] for x in ids])
    want = dict(zip(prompts, (logits.sigmoid() if padding else logits.softmax(0)).tolist(), strict=True))
    found = built(ptec)[1]("--image", "a.png", "--prompt", prompts[0], "--prompt", prompts[1])["labels"]
    assert {x["label"]: x["score"] for x in found} == pytest.approx(want, abs=1e-4)
    if padding:
        ptec("compile", "hf:tiny", "-o", "m.pte", "--max-length", "8", ok=False).assert_fails_with("its full length")
