"""Models that read images and text: their files against transformers, and on ExecuTorch's own runner."""

import numpy as np
import pytest
import torch
import transformers
from executorch.extension.llm.runner import GenerationConfig, MultimodalRunner, make_image_input, make_token_input
from PIL import Image

import ptec
from ptec import PtecError, hf
from ptec.hf.uses import Request, answer
from tests.hf import models
from tests.hf.models import DECODER, ENCODER, VOCABULARY, compile_to, saved, saved_with_words

TASK, LENGTH, IMAGE = "image-text-to-text", 200, VOCABULARY - 1
VISION = {**ENCODER, "image_size": 32, "patch_size": 8, "initializer_range": 0.15}
TILED = {"text_config": DECODER | {"model_type": "llama"}, "vision_config": VISION, "initializer_range": 0.15}
TILED |= {"image_token_id": IMAGE, "pad_token_id": 2}
WINDOWED = DECODER | {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"text_config": WINDOWED, "vision_config": VISION, "mm_tokens_per_image": 16, "image_token_index": IMAGE}
TEMPLATE = (
    "{{ bos_token }}{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<316>' }}{% endfor %}reply:"
)


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    model = saved_with_words(folder, "SmolVLMForConditionalGeneration", **TILED)
    source = hf.load(str(folder), max_length=LENGTH)
    return model, source, compile_to(source, folder / "model.pte")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    model = saved_with_words(folder, "Gemma3ForConditionalGeneration", **GEMMA)
    special = {"boi_token": "<316>", "eoi_token": "<317>", "image_token": f"<{IMAGE}>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=special)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    transformers.Gemma3Processor(images, tokenizer, TEMPLATE, image_seq_length=16).save_pretrained(folder)
    source = hf.load(str(folder), task=TASK, max_length=LENGTH)
    return model, source, compile_to(source, folder / "model.pte")


def greedy(model, **inputs):
    return model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("family", ["smolvlm", "gemma"])
def test_stock_runner_gives_transformers_tokens_after_a_prompt_of_over_one_chunk(family, request):
    model, _, path = request.getfixturevalue(family)
    torch.manual_seed(1)
    image, before, after = torch.randn(1, 3, 32, 32), [10, 11], torch.randint(3, 250, (150,)).tolist()
    ids = torch.tensor([before + [IMAGE] * (16 if family == "gemma" else 4) + after])
    seen = {"pixel_values": image[None]}
    if family == "gemma":
        seen = {"pixel_values": image, "token_type_ids": (ids == IMAGE).long()}
    inputs, pieces = [make_token_input(before), make_image_input(image), make_token_input(after)], []
    runner = MultimodalRunner(str(path), str(path.with_suffix(".tokenizer.json")))
    runner.generate(inputs, GenerationConfig(max_new_tokens=10, temperature=0.0, echo=False), pieces.append)
    assert pieces == [models.tokenizer().decode([token]) for token in greedy(model, input_ids=ids, **seen)]


@pytest.mark.parametrize("family", ["smolvlm", "gemma"])
def test_check_calls_every_method(family, request):
    _, source, path = request.getfixturevalue(family)
    assert {trial.method for trial in source._trials(None)} == {"token_embedding", "vision_encoder", "text_decoder"}
    assert ptec.check(ptec.load(path), source).matches


@pytest.mark.parametrize("has_image", [True, False])
def test_run_prepares_the_prompt_with_the_models_processor(gemma, has_image, tmp_path):
    model, _, path = gemma
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8))
    picture.save(tmp_path / "picture.png")
    processor = transformers.AutoProcessor.from_pretrained(path.parent)
    text = f"<s>{'<316>' * has_image}the lazy dogreply:"
    inputs = processor(text=text, images=picture if has_image else None, return_tensors="pt")
    image = tmp_path / "picture.png" if has_image else None
    said = answer(Request(path, prompt=("the lazy dog",), image=image, max_new_tokens=10)).pieces
    assert "".join(said) == models.tokenizer().decode(greedy(model, **inputs))


def test_bad_requests_are_refused(gemma, smolvlm):
    with pytest.raises(PtecError, match="has no processor"):
        answer(Request(smolvlm[2], prompt=("hi",)))
    with pytest.raises(PtecError, match="holds only 200"):
        answer(Request(gemma[2], prompt=("xyz" * LENGTH,)))
    with pytest.raises(PtecError, match="1 image tokens, but its images give 0 rows"):
        list(answer(Request(gemma[2], prompt=(f"<{IMAGE}>",))).pieces)
    with pytest.raises(PtecError, match="An image takes 16 positions"):
        hf.load(str(gemma[2].parent), task=TASK, max_length=16)


def test_a_model_whose_prompt_sees_ahead_is_refused(tmp_path):
    settings = {"text_config": DECODER | {"head_dim": 16}, "vision_config": VISION, "image_token_index": IMAGE}
    saved(tmp_path, "PaliGemmaForConditionalGeneration", **settings, projection_dim=64)
    with pytest.raises(PtecError, match="cache of keys and values"):
        hf.load(str(tmp_path), task=TASK)
