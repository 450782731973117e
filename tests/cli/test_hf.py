"""`hf:` sources and `--prompt`, on a tiny model in a local folder."""

from pathlib import Path

from ptec.cli.terminal import safe
from ptec.hf.generation import generate
from tests.cli.support import ptec  # noqa: F401
from tests.hf import models

LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_a_language_model_from_folder_to_text(ptec):  # noqa: F811
    models.saved("tiny", "LlamaForCausalLM", vocab_size=models.VOCABULARY, **LLAMA)
    models.tokenizer().save_pretrained("tiny")
    options = "--max-length", "24", "--quantize", "int8"
    assert "m.tokenizer.json" in ptec("compile", "hf:tiny", "-o", "m.pte", "--weights", "m.ptd", *options).out
    assert "m.pte matches" in ptec("check", "m.pte", "hf:tiny", *options).out
    text = "".join(generate(Path("m.pte"), "the fox", max_new_tokens=5))
    assert text
    assert ptec("run", "m.pte", "--prompt", "the fox", "--max-new-tokens", "5").out == f"{safe(text)}\n"
    assert "output 0" in ptec("run", "m.pte").out
