"""Each kind of state that a language model may keep, against transformers' own pass with none."""

import pytest
import torch

import ptec
from ptec import PtecError, hf
from tests.hf.models import DECODER, VOCABULARY, assert_follows, saved
from tests.support import Loaded, compiled

LENGTH = 256
DELTA = {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 24, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
ONE_LAYER = {**DECODER, "num_hidden_layers": 1}
MAMBA_2 = {**ONE_LAYER, "num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16}
SHARING = {**DECODER, "head_dim": 16, "global_head_dim": 32, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARING |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16, "sliding_window": 8}
SHARING |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
KINDS = {
    "short convolution": ("Lfm2ForCausalLM", {**DECODER, "layer_types": ["conv", "full_attention"]}),
    "gated delta rule": ("Qwen3_5ForCausalLM", DECODER | DELTA),
    "Mamba": ("MambaForCausalLM", ONE_LAYER),
    "Mamba 2": ("Mamba2ForCausalLM", MAMBA_2),
    "shared keys": ("Gemma4ForCausalLM", SHARING),
    "sinks": ("GptOssForCausalLM", {**ONE_LAYER, "head_dim": 16, "num_local_experts": 4, "sliding_window": 8}),
}


def state_bytes(folder, **options):
    return ptec.compile(hf.load(str(folder), **options).methods)._executable.methods[0].arenas[1]


@pytest.mark.parametrize("kind", KINDS)
def test_any_chunks_match_transformers_and_position_0_starts_afresh(kind, tmp_path):
    architecture, settings = KINDS[kind]
    model = saved(tmp_path, architecture, **settings)
    method = Loaded(compiled(hf.load(str(tmp_path), max_length=LENGTH).methods))
    assert_follows(method, model, [7, 1, 1, 128, 33, 2, 32, 51, 1])
    assert_follows(method, model, [1, 3, 1])


def test_a_call_past_the_end_leaves_a_recurrent_state_unchanged(tmp_path):
    model = saved(tmp_path, "Mamba2ForCausalLM", **MAMBA_2)
    loaded = Loaded(ptec.compile(hf.load(str(tmp_path), max_length=16).methods, backend="portable"))

    def after_a_failure(tokens, start):
        with pytest.raises(RuntimeError):
            loaded(tokens, torch.tensor([16]))
        return loaded(tokens, start)

    assert_follows(after_a_failure, model, [5, 1, 4])


def test_a_recurrent_state_does_not_grow_with_the_maximum_length(tmp_path):
    saved(tmp_path, "MambaForCausalLM", **ONE_LAYER | {"max_position_embeddings": None})
    assert state_bytes(tmp_path, max_length=100_000) < 4 * 128 * (16 + 3) + 1024


def test_shared_keys_are_stored_once(tmp_path):
    saved(tmp_path, "Gemma4ForCausalLM", **SHARING)
    buffers = dict(hf.load(str(tmp_path), max_length=LENGTH).methods["forward"].named_buffers())
    stored = sum(buffer.numel() for name, buffer in buffers.items() if name.startswith("cache."))
    assert stored == 2 * 2 * ((8 + 127) * 16 + LENGTH * 32)


def test_an_unknown_recurrence_is_refused_however_faint(tmp_path):
    settings = {**DECODER, "block_types": ["recurrent", "attention"], "lru_width": 64}
    model = saved(tmp_path, "RecurrentGemmaForCausalLM", **settings)
    model.model.layers[0].temporal_block.linear_out.weight *= 1e-6
    model.save_pretrained(tmp_path)
    with pytest.raises(PtecError, match="nor a known recurrence.*ptec.compile"):
        hf.load(str(tmp_path))
