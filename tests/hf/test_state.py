"""Each kind of state that a language model may keep, against transformers' own pass with none."""

import itertools

import pytest
import torch
from executorch.exir.pass_base import ExportPass
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

import ptec
from ptec import PtecError, exir, hf
from ptec.errors import PtecWarning
from ptec.hf import loading
from tests.hf.models import DECODER, VOCABULARY, assert_follows, compile_to, saved, saved_with_words, tokenizer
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


def test_stock_runner_gives_a_hybrids_tokens_again_after_a_reset(tmp_path):
    model = saved_with_words(tmp_path, "Qwen3_5ForCausalLM", **DECODER | DELTA)
    path = compile_to(hf.load(str(tmp_path), max_length=LENGTH), tmp_path / "model.pte")
    runner, words = TextLLMRunner(str(path), str(tmp_path / "model.tokenizer.json")), tokenizer()
    for prompt in "xyz" * 50, "the lazy dog":
        ids, pieces = words(prompt, return_tensors="pt").input_ids, []
        runner.reset()
        runner.generate(prompt, GenerationConfig(echo=False, max_new_tokens=8, temperature=0.0), pieces.append)
        want = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        assert pieces == [words.decode([token]) for token in want]
    runner.generate("the fox", GenerationConfig(echo=False, max_new_tokens=2, temperature=0.0), pieces.append)
    assert len(pieces) == 10  # With no reset, the runner goes on from where its last call ended.


@pytest.mark.parametrize(("kind", "backend"), [("Mamba 2", "portable"), ("short convolution", "xnnpack")])
def test_a_call_out_of_turn_is_refused_and_leaves_the_state_unchanged(kind, backend, tmp_path):
    architecture, settings = KINDS[kind]
    model = saved(
        tmp_path, architecture, **settings | ({"layer_types": ["full_attention", "conv"]} if "conv" in kind else {})
    )
    program = ptec.compile(hf.load(str(tmp_path), max_length=16), backend=backend)

    def after_failures(tokens, start):
        for wrong in {1, 2, int(start) + 1} - {int(start)}:
            with pytest.raises(PtecError, match="start_pos must be 0 or where the last call ended"):
                program.run(tokens.flip(1), torch.tensor([wrong]))
        with pytest.raises(PtecError):
            program.run(tokens.new_zeros(1, 16), start.clamp(min=1))
        return program.run(tokens, start)

    assert_follows(after_failures, model, [5, 1, 4])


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


@pytest.mark.parametrize(("cache", "bytes_of_a_row", "error"), [("float16", 32, 2e-3), ("int8", 16 + 4, 5e-2)])
def test_a_narrow_cache_is_small_and_close(cache, bytes_of_a_row, error, tmp_path):
    model = saved(tmp_path, "MistralForCausalLM", **DECODER, sliding_window=8)
    source = hf.load(str(tmp_path), max_length=LENGTH, cache=cache)
    program = ptec.compile(source)
    assert program._executable.methods[0].arenas[1] < 8 * (8 + 127) * bytes_of_a_row + 1024
    method, tokens = Loaded(program), torch.randint(VOCABULARY, (1, 200), generator=torch.Generator().manual_seed(0))
    want = model(tokens).logits
    for start, end in itertools.pairwise([0, 5, 6, 134, 199, 200]):
        [got] = method(tokens[:, start:end].clone(), torch.tensor([start]))
        assert (got - want[:, end - 1]).norm() < error * want[:, end - 1].norm()
    assert ptec.check(program, source).matches
    program.save(tmp_path / "model.pte")
    assert loading.recorded_choices(tmp_path / "model.pte")["cache"] == cache  # So `ptec check` needs no --cache.


def test_a_cache_that_cannot_hold_the_values_is_warned_of(tmp_path):
    model = saved(tmp_path, "LlamaForCausalLM", **ONE_LAYER)
    model.model.layers[0].self_attn.v_proj.weight *= 1e6
    model.save_pretrained(tmp_path)
    with pytest.warns(PtecWarning, match="float16 changes the logits.*wider --cache"):
        source = hf.load(str(tmp_path), max_length=16, cache="float16")
    assert "try a wider --cache" in str(ptec.check(ptec.compile(source), source))


def test_an_unknown_kind_of_cache_is_refused(tmp_path):
    saved(tmp_path, "LlamaForCausalLM", **ONE_LAYER)
    with pytest.raises(PtecError, match="float32, float16, int8"):
        hf.load(str(tmp_path), cache="int4")


def test_queries_that_are_scaled_by_an_unseen_position_are_refused(tmp_path):
    settings = {"head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 2, "no_rope_layers": [0]}
    saved(tmp_path, "Llama4ForCausalLM", **ONE_LAYER, **settings, floor_scale=100)
    with pytest.raises(PtecError, match="--max-length of at most 99"):
        hf.load(str(tmp_path))


def test_the_exported_program_can_be_saved_and_compiled_later(tmp_path):
    architecture, settings = KINDS["short convolution"]
    model = saved(tmp_path, architecture, **settings)
    torch.export.save(hf.load(str(tmp_path), max_length=16).methods["forward"], tmp_path / "model.pt2")
    assert_follows(Loaded(ptec.compile(tmp_path / "model.pt2")), model, [3, 1, 2])


def test_of_a_model_that_also_sees_images_the_text_is_taken(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    model = saved(tmp_path, "Qwen3_5ForConditionalGeneration", text_config=DECODER | DELTA, vision_config=vision)
    assert_follows(Loaded(compiled(hf.load(str(tmp_path), max_length=16).methods)), model, [3, 1, 2])


def test_stocks_passes_can_run_on_it(tmp_path):
    model = saved(tmp_path, "LlamaForCausalLM", **ONE_LAYER)
    edge = exir.to_edge_transform_and_lower(hf.load(str(tmp_path), max_length=16).methods, [ExportPass()])
    (tmp_path / "model.pte").write_bytes(edge.to_executorch().buffer)
    assert_follows(Loaded(ptec.load(tmp_path / "model.pte")), model, [3, 1, 2])
