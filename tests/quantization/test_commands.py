"""Calibrating from the command line, and what `compile` and `check` say that it cost."""

import re
from pathlib import Path

import numpy as np
import pytest

from ptec.hf.tasks import texts
from ptec.quantization.auto import Auto
from tests.cli.support import ptec, script  # noqa: F401 (a fixture)
from tests.hf.models import DECODER, saved, tokenizer

SETTINGS = DECODER | {"num_hidden_layers": 1, "hidden_size": 128}
CONVOLUTIONS = """
def build():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)).eval(), (torch.randn(1, 3, 8, 8),)
"""


def cost(ended):
    return re.search(r"^Against float.*", ended.out, re.MULTILINE)[0]


def divergence(ended):
    return float(re.search(r"KL ([\d.]+)", cost(ended))[1])


@pytest.fixture
def language_model(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_FITTING", (8, 48))
    monkeypatch.setattr(texts, "_HELD_OUT", (4, 24))
    saved(tmp_path / "model", "LlamaForCausalLM", **SETTINGS)
    tokenizer().save_pretrained(tmp_path / "model")
    return "hf:model", "--max-length", 64


def test_a_language_model_needs_no_samples(ptec, language_model, monkeypatch):  # noqa: F811
    made = ptec("compile", *language_model, "--quantize", "auto", "-o", "auto.pte")
    plain = ptec("compile", *language_model, "--quantize", "8da4w", "-o", "plain.pte")
    assert "on 48 held-out tokens" in cost(made)
    assert 0 < divergence(made) < divergence(plain)
    assert "get_cache() -> 'float16'" in made.out
    monkeypatch.delattr(Auto, "measure")
    assert cost(ptec("check", "auto.pte", *language_model, "--quantize", "auto")) == cost(made)
    saved("model", "LlamaForCausalLM", **SETTINGS | {"intermediate_size": 64})
    assert ptec("check", "auto.pte", *language_model, "--quantize", "auto", ok=False).code == 1


def test_a_language_model_takes_a_text(ptec, language_model):  # noqa: F811
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog\r\n" * 40, encoding="utf-8-sig")
    options = *language_model, "--quantize", "auto", "--calibrate", "text.txt", "-o", "m.pte"
    assert divergence(ptec("compile", *options, "--file-budget", "160kB")) < 0.02
    assert Path("m.pte").stat().st_size <= 160_000
    Path("text.txt").write_text("the fox")
    ptec("compile", *options, ok=False).assert_fails_with("Give at least 64")


def test_static_from_a_folder_and_an_interruption(ptec, monkeypatch):  # noqa: F811
    source = script(CONVOLUTIONS)
    Path("samples").mkdir()
    for number, x in enumerate(np.random.default_rng(0).normal(size=(10, 1, 3, 8, 8))):
        np.savez(f"samples/{number}.npz", x)
    options = source, "--quantize", "static", "--calibrate", "samples"
    made = ptec("compile", *options, "-o", "m.pte")
    assert cost(ptec("check", "m.pte", *options)) == cost(made)
    assert "repeat --calibrate" in ptec("check", "m.pte", *options[:3]).out
    ptec("compile", *options[:3], "-o", "m.pte", ok=False).assert_fails_with("needs samples", "--calibrate")
    for output in ("samples/0.npz", "samples/m.pte"):  # One is a sample, and the other would be read as one next time.
        ptec("compile", *options, "-o", output, ok=False).assert_fails_with("whose files are inputs")

    def interrupt(*_):
        raise KeyboardInterrupt

    before = Path("m.pte").read_bytes()
    monkeypatch.setattr("ptec.quantization.ranges.Histogram.add", interrupt)
    assert ptec("compile", *options, "-o", "m.pte", ok=False).code == 130
    assert Path("m.pte").read_bytes() == before
