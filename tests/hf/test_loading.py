"""Encoders and classifiers, what is refused, and the tokenizer's file."""

import hashlib
import json
import sys

import pytest
import tokenizers
import torch
import transformers

from ptec import PtecError, hf
from ptec.errors import PtecWarning
from tests.hf import models
from tests.hf.models import DECODER, ENCODER, TEXT_ENCODER, VOCABULARY, compile_to, saved
from tests.support import Loaded, assert_same, compiled

TINY = {**DECODER, "num_hidden_layers": 1, "num_key_value_heads": 1}


def passing_trials(source):
    method = Loaded(compiled(source.methods))
    for name, call, want in source._trials(None):
        assert_same(method.run(name, *call), want)
    return method


@pytest.mark.parametrize(
    ("architecture", "inputs", "outputs", "length"),
    [
        ("BertModel", 2, ["last_hidden_state"], 40),
        ("RobertaForMaskedLM", 2, ["last_hidden_state"], 38),
        ("BertForSequenceClassification", 3, ["logits"], 40),
        ("BertForQuestionAnswering", 3, ["start_logits", "end_logits"], 40),
    ],
)
def test_text_encoder(architecture, inputs, outputs, length, tmp_path):
    model = saved(tmp_path, architecture, **TEXT_ENCODER)
    method = passing_trials(hf.load(str(tmp_path)))
    second = (torch.arange(length) >= 7).long().repeat(2, 1)
    call = (torch.randint(VOCABULARY, (2, length)), 1 - second * torch.tensor([[0], [1]]), second)[:inputs]
    want = (model.base_model if "last_hidden_state" in outputs else model)(*call)
    assert_same(method(*call), [want[name] for name in outputs])


@pytest.mark.parametrize(
    ("architecture", "settings", "preprocessor", "size"),
    [
        ("ViTForImageClassification", {**ENCODER, "image_size": 32, "patch_size": 8}, None, (32, 32)),
        (
            "ResNetForImageClassification",
            {"hidden_sizes": [16], "depths": [1]},
            {"size": {"height": 24, "width": 40}},
            (24, 40),
        ),
    ],
)
def test_image_classifier(architecture, settings, preprocessor, size, tmp_path):
    model = saved(tmp_path, architecture, **settings)
    if preprocessor:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    image = torch.randn(1, 3, *size)
    assert_same(passing_trials(hf.load(str(tmp_path)))(image), [model(image).logits])
    with pytest.raises(PtecError, match="Leave out --max-length"):
        hf.load(str(tmp_path), max_length=8)


@pytest.mark.parametrize("architecture", ["WhisperModel", "Dinov2Model", "BartModel"])
def test_other_tasks_are_refused_before_their_weights_are_read(architecture, tmp_path):
    getattr(transformers, architecture).config_class(architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(PtecError, match=f"is a {architecture}.*ptec.compile"):
        hf.load(str(tmp_path))


def test_a_named_task_takes_a_model_of_another_architecture(tmp_path):
    model = saved(tmp_path, "LlamaForCausalLM", **TINY)
    tokens = torch.randint(VOCABULARY, (2, 5))
    method = passing_trials(hf.load(tmp_path, task="text", max_length=8))
    assert_same(method(tokens, torch.ones_like(tokens)), [model.model(tokens).last_hidden_state])


@pytest.mark.parametrize(
    ("task", "message"),
    [("text", "is a ViTModel"), ("language", "Cannot load"), ("image", "lacks 2"), ("speech", "tasks are: language")],
)
def test_a_named_task_that_does_not_fit_is_refused(task, message, tmp_path):
    saved(tmp_path, "ViTModel", **ENCODER, image_size=16, patch_size=8)
    with pytest.raises(PtecError, match=message):
        hf.load(tmp_path, task=task)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot load the configuration"),
        (lambda folder: edit_config(folder, model_type="unheard-of"), "unheard-of"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq"}), "already quantized"),
        (lambda folder: edit_config(folder, num_hidden_layers=2), "lacks 9 of its weights"),
        (lambda folder: edit_config(folder, intermediate_size=8), "other shapes"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Cannot load the weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot load the weights"),
        (lambda folder: (folder / "tokenizer.json").write_text("[]"), "Cannot load the tokenizer"),
    ],
)
def test_damaged_folder_gives_one_line(damage, message, tmp_path):
    saved(tmp_path, "LlamaForCausalLM", **TINY)
    damage(tmp_path)
    with pytest.raises(PtecError, match=message) as caught:
        hf.load(str(tmp_path))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"), [("", "Name a model"), ("./nowhere", "it is missing"), (__file__, "it is a text file")]
)
def test_bad_names(name, message):
    with pytest.raises(PtecError, match=message):
        hf.load(name)


def test_unknown_name(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(PtecError, match="Hub gave no model of that name"):
        hf.load("nobody/nothing")


def test_missing_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(PtecError, match=r"pip install 'ptec\[hf\]'"):
        hf.load("any")


@pytest.mark.parametrize(("length", "message"), [(0, "at least 2"), (513, "only 512 positions")])
def test_bad_lengths(length, message, tmp_path):
    saved(tmp_path, "LlamaForCausalLM", **TINY)
    with pytest.raises(PtecError, match=message):
        hf.load(str(tmp_path), max_length=length)


REMOTE_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    saved(folder := tmp_path / "model", "LlamaForCausalLM", **TINY)
    (folder / "own.py").write_text(REMOTE_CODE.format(mark=str(mark := tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(folder, model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    with pytest.raises(PtecError, match="--trust-remote-code"):
        hf.load(str(folder))
    assert not mark.exists()
    passing_trials(hf.load(str(folder), trust_remote_code=True))
    assert mark.exists()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Two models with different tokenizers, and one with none."""
    folder = tmp_path_factory.mktemp("encoder")
    saved(folder, "BertModel", **TEXT_ENCODER)
    found = [hf.load(str(folder))]
    for text in ("one text", "and another"):
        models.tokenizer(text).save_pretrained(folder)
        found.append(hf.load(str(folder)))
    return found[::-1]


def test_tokenizer_replaces_only_the_one_that_was_saved_with_the_program(sources, tmp_path):
    first, second, _ = sources
    path, beside = tmp_path / "model.pte", tmp_path / "model.tokenizer.json"
    for source in (first, first, second):
        compile_to(source, path)
        assert hashlib.sha256(beside.read_bytes()).hexdigest() == source.constants["get_tokenizer_sha256"]
    beside.write_text("someone's own")
    before = path.read_bytes()
    with pytest.raises(PtecError, match="in the way"):
        compile_to(first, path)
    assert (beside.read_text(), path.read_bytes()) == ("someone's own", before)


def test_no_tokenizer_is_left_if_the_program_is_not_saved(sources, tmp_path):
    with pytest.raises(PtecError, match="folder does not exist"):
        compile_to(sources[0], tmp_path / "model.pte", tmp_path / "nowhere" / "model.ptd")
    assert list(tmp_path.iterdir()) == []


def test_a_tokenizer_that_the_runner_cannot_load_is_saved_with_a_warning(tmp_path):
    saved(tmp_path, "BertModel", **TEXT_ENCODER)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "fox", "##es"]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(tmp_path)
    with pytest.warns(PtecWarning, match="TextLLMRunner.*lacks the WordPiece model"):
        source = hf.load(str(tmp_path))
    compile_to(source, tmp_path / "m.pte")
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "m.tokenizer.json")).encode("Foxes").ids == [2, 5, 6, 3]


def test_no_tokenizer_is_made_up(sources, tmp_path):
    path = compile_to(sources[2], tmp_path / "model.pte")
    assert list(tmp_path.iterdir()) == [path]
