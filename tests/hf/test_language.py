"""Causal language models: their files against transformers, on the runtime and on ExecuTorch's own runner."""

import itertools
import string
import warnings

import pytest
import torch
import transformers
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

import ptec
from ptec import PtecError, hf
from ptec.errors import PtecWarning
from ptec.hf import metadata
from ptec.hf.generation import LanguageModel, generate
from ptec.recipes import RECIPES
from tests.hf import models
from tests.hf.models import DECODER, VOCABULARY, assert_follows, compile_to, saved
from tests.support import Loaded, assert_same, compiled, instructions

WINDOWED = {**DECODER, "head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
SMALL = {**DECODER, "num_hidden_layers": 1}
FAMILIES = {
    "Qwen3ForCausalLM": {**SMALL, "head_dim": 24, "tie_word_embeddings": True},
    "GemmaForCausalLM": {**SMALL, "head_dim": 16, "num_key_value_heads": 1},
    "Gemma2ForCausalLM": {**WINDOWED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "Gemma3ForCausalLM": WINDOWED,
    "GPT2LMHeadModel": {**DECODER, "num_attention_heads": 2, "scale_attn_by_inverse_layer_idx": True},
    "LlamaForCausalLM": {**SMALL, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
}
LENGTH = 300
PROMPT = "the lazy dog jumps"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The model, its source, and the path of its file."""
    folder = tmp_path_factory.mktemp("llama")
    model = saved(folder, "LlamaForCausalLM", **DECODER)
    models.tokenizer().save_pretrained(folder)
    source = hf.load(str(folder), max_length=LENGTH)
    return model, source, compile_to(source, folder / "model.pte")


def greedy(model, text, count):
    prompt = models.tokenizer()(text, return_tensors="pt").input_ids
    return model.generate(prompt, max_new_tokens=count, do_sample=False)[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("architecture", FAMILIES)
def test_family_matches_transformers_until_the_cache_is_full_and_after_a_restart(architecture, tmp_path):
    model = saved(tmp_path, architecture, **FAMILIES[architecture])
    method = Loaded(compiled(hf.load(str(tmp_path), max_length=LENGTH).methods))
    assert_follows(method, model, [1, 1, 5, 128, 1, 128, 35, 1])
    assert_follows(method, model, [20, 1, 1])


def test_portable_backend_passes_the_trials(llama):
    _, source, _ = llama
    method = Loaded(compiled(source.methods, backend="portable"))
    trials = list(source._trials(None))
    assert len(trials) > 3
    for _, call, want in trials:
        assert_same(method(*call), want)


def test_python_checks_a_file_as_the_command_does(llama):
    _, source, path = llama
    verdict = ptec.check(ptec.load(path), source)
    assert verdict.matches
    assert str(verdict).endswith("model.pte matches the model in 6 calls")


def test_cache_is_never_copied_and_its_zeros_are_stored_once(llama):
    model, _, path = llama
    program = ptec.load(path)
    copies = [name for name in instructions(program) if "clone" in name or "slice" in name or "aten::copy" in name]
    assert copies == ["aten::slice_copy.Tensor_out"]  # Of the last position, for the logits.
    one_head = LENGTH * 16 * 4
    assert program._executable.methods[0].arenas[1] < 8 * one_head + 1024
    assert path.stat().st_size < 4 * model.num_parameters() + 4 * one_head


@pytest.mark.parametrize("cache", ["float32", "float16"])
def test_a_layer_writes_all_its_heads_between_two_delegates(llama, cache):
    calls = instructions(compiled(hf.load(str(llama[2].parent), max_length=LENGTH, cache=cache)))
    kinds = ["write" if "index_put" in name else name for name in calls if "index_put" in name or name == "delegate"]
    runs = [len(list(run)) for kind, run in itertools.groupby(kinds) if kind == "write"]
    assert runs == [2 * DECODER["num_key_value_heads"]] * DECODER["num_hidden_layers"]


def test_sliding_layers_keep_only_their_window(tmp_path):
    saved(tmp_path, "MistralForCausalLM", **SMALL, sliding_window=8)
    program = ptec.compile(hf.load(str(tmp_path), max_length=512).methods)
    assert program._executable.methods[0].arenas[1] < 4 * (8 + 128) * 16 * 4 + 1024


@pytest.mark.parametrize(("start", "length"), [(-1, 2), (LENGTH, 1), (LENGTH - 1, 2), (0, 129)])
def test_positions_outside_the_cache_fail(llama, start, length):
    model, _, path = llama
    method = Loaded(ptec.load(path))
    with pytest.raises(RuntimeError):
        method(torch.zeros(1, length, dtype=torch.long), torch.tensor([start]))
    assert_follows(method, model, [3, 1])


def stock_runner(path, *weights):
    return TextLLMRunner(str(path), str(path.with_suffix(".tokenizer.json")), *map(str, weights))


def reply(runner, prompt, count, num_bos=1):
    """As the manual's example calls it."""
    pieces = []
    config = GenerationConfig(echo=False, max_new_tokens=count, temperature=0.0, num_bos=num_bos)
    runner.generate(prompt, config, pieces.append)
    return pieces


@pytest.fixture(scope="module")
def worded(tmp_path_factory):
    """A model whose every token is whole text, which the runner's Python callback needs."""
    folder = tmp_path_factory.mktemp("worded")
    model, tokenizer = saved(folder, "LlamaForCausalLM", **SMALL), models.tokenizer()
    model.lm_head.weight[[n for n in range(VOCABULARY) if not tokenizer.decode([n]).isalpha()]] = 0
    model.save_pretrained(folder)
    tokenizer.add_tokens(["<beyond the model's vocabulary>"])
    tokenizer.save_pretrained(folder)
    return model, hf.load(str(folder), max_length=LENGTH)


@pytest.mark.parametrize("prompt", [PROMPT, "xyz" * 90], ids=["short", "three chunks"])
@pytest.mark.parametrize("separate", [False, True], ids=["one file", "ptd"])
def test_stock_runner_gives_transformers_tokens(worded, prompt, separate, tmp_path):
    model, source = worded
    weights = [tmp_path / "model.ptd"] * separate
    path = compile_to(source, tmp_path / "model.pte", *weights)
    want = [models.tokenizer().decode([token]) for token in greedy(model, prompt, 12)]
    assert reply(stock_runner(path, *weights), prompt, 12) == want
    assert "".join(generate(path, prompt, max_new_tokens=12)) == "".join(want)


@pytest.fixture(scope="module")
def llama_2(tmp_path_factory):
    """A model that needs a BOS and says only letters, its tokenizer of Llama 2's kind, and the path of its file."""
    folder = tmp_path_factory.mktemp("llama_2")
    letters = [*string.ascii_lowercase, *(f"▁{letter}" for letter in string.ascii_lowercase)]
    pieces = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters]
    tokenizer = transformers.LlamaTokenizer(
        vocab={piece: at for at, piece in enumerate(pieces)},
        merges=[("▁", letter) for letter in string.ascii_lowercase],
        chat_template=models.CHAT_TEMPLATE,
    )
    tokenizer.add_bos_token = True
    model = saved(folder, "LlamaForCausalLM", **SMALL | {"vocab_size": len(pieces)})
    model.lm_head.weight[: -len(letters)] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        return model, tokenizer, compile_to(hf.load(str(folder), max_length=LENGTH), folder / "model.pte")


def greedy_pieces(model, tokenizer, text, **options):
    prompt = tokenizer(text, return_tensors="pt", **options).input_ids
    assert prompt[0, 0] == tokenizer.bos_token_id
    tokens = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :].tolist()
    return [piece.replace("▁", " ") for piece in tokenizer.convert_ids_to_tokens(tokens)]


def test_stock_runner_needs_num_bos_and_a_reset_for_each_text(llama_2):
    model, tokenizer, path = llama_2
    runner, want = stock_runner(path), greedy_pieces(model, tokenizer, "a fox")
    assert " " in "".join(want)
    assert reply(runner, "a fox", 12) == want
    assert reply(runner, "a fox", 12) != want
    runner.reset()
    assert reply(runner, "a fox", 12, num_bos=0) != want
    runner.reset()
    assert reply(runner, "a fox", 12) == want
    assert "".join(generate(path, "a fox", max_new_tokens=12)) == "".join(want)


def test_a_chat_template_brings_its_own_bos(llama_2):
    model, tokenizer, path = llama_2
    text = "<s>user: hi</s>reply:"
    want = greedy_pieces(model, tokenizer, text, add_special_tokens=False)
    assert reply(stock_runner(path), text, 12, num_bos=0) == want
    assert "".join(generate(path, "hi", chat=True, max_new_tokens=12)) == "".join(want)


def test_without_bos_and_eos_every_method_returns_what_java_and_swift_take(tmp_path):
    saved(tmp_path, "LlamaForCausalLM", **SMALL | {"bos_token_id": None, "eos_token_id": None})
    tokenizer = models.tokenizer()
    tokenizer.bos_token = tokenizer.eos_token = None
    tokenizer.save_pretrained(tmp_path)
    path = compile_to(hf.load(str(tmp_path), max_length=16), tmp_path / "model.pte")
    loaded = Loaded(ptec.load(path))
    assert loaded.run(metadata.CHAT_TEMPLATE) == [models.CHAT_TEMPLATE, "", ""]
    assert {type(value) for name in metadata.read(path) for value in loaded.run(name)} == {int, bool, str}


def test_every_token_of_the_tokenizer_has_a_logit(worded):
    [logits] = Loaded(compiled(worded[1].methods))(torch.tensor([[5]]), torch.tensor([0]))
    assert logits.shape == (1, VOCABULARY + 1)
    assert logits[0, -1] == -torch.inf


def test_metadata(llama):
    constants = metadata.read(llama[2])
    assert constants["get_max_seq_len"] == [128]
    assert constants["get_max_context_len"] == [LENGTH]
    assert (constants["get_bos_id"], constants["get_eos_ids"]) == ([0], [1])
    assert constants["use_kv_cache"] == constants["enable_dynamic_shape"] == [True]


def test_streamed_text_joins_characters_that_span_tokens(llama):
    model, _, path = llama
    want = models.tokenizer().decode(greedy(model, PROMPT, 60), skip_special_tokens=True)
    assert "".join(generate(path, PROMPT, max_new_tokens=60)).rstrip("\ufffd") == want.rstrip("\ufffd")


def test_chat_applies_the_template(worded, tmp_path):
    model, source = worded
    reply = generate(compile_to(source, tmp_path / "model.pte"), "{{ hi }}", chat=True, max_new_tokens=8)
    assert "".join(reply) == models.tokenizer().decode(greedy(model, "<s>user: {{ hi }}</s>reply:", 8))


def test_generation_stops_at_an_end_token_or_a_full_cache(llama):
    model = LanguageModel(llama[2])
    model.constants[metadata.EOS] = []
    tokens = list(model.continuation([7] * (LENGTH - 5)))
    assert len(tokens) == 6
    model.constants[metadata.EOS] = [VOCABULARY, tokens[3]]
    assert list(model.continuation([7] * (LENGTH - 5))) == tokens[: tokens.index(tokens[3])]


def test_sampling_is_seeded(llama):
    def text(**options):
        return "".join(generate(llama[2], PROMPT, max_new_tokens=20, **options))

    assert text(temperature=1.0, seed=1) == text(temperature=1.0, seed=1) != text(temperature=1.0, seed=2)
    assert text(temperature=1e-300) == text()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("xyz" * LENGTH, {}, "holds only 300"),
        ("\udcff", {}, "UTF-8"),
        (PROMPT, {"temperature": float("nan")}, "temperature"),
        (PROMPT, {"max_new_tokens": -1}, "max-new-tokens"),
        (PROMPT, {"tokenizer": "nowhere.json"}, "it is missing"),
        (PROMPT, {"tokenizer": __file__}, "as a tokenizer"),
    ],
    ids=["long", "bytes", "temperature", "count", "no tokenizer", "bad tokenizer"],
)
def test_bad_requests_are_refused(llama, prompt, options, message):
    with pytest.raises(PtecError, match=message):
        generate(llama[2], prompt, **options)


def test_other_programs_are_refused(tmp_path):
    ptec.compile(torch.nn.ReLU(), (torch.ones(2),)).save(path := tmp_path / "relu.pte")
    with pytest.raises(PtecError, match="not a language model"):
        generate(path, PROMPT)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("RwkvForCausalLM", {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2}),
        ("Gemma3ForCausalLM", {**WINDOWED, "use_bidirectional_attention": True}),
    ],
)
def test_models_that_a_cache_would_change_are_refused(architecture, settings, tmp_path):
    saved(tmp_path, architecture, **settings)
    with pytest.raises(PtecError, match="cache of keys and values.*ptec.compile"):
        hf.load(str(tmp_path))


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [("LlamaForCausalLM", "8da4w"), ("GPT2LMHeadModel", "int8"), ("MixtralForCausalLM", "8da4w")],
)
def test_quantized_file_matches_torchao(architecture, recipe, tmp_path):
    model = saved(tmp_path, architecture, **SMALL | {"num_attention_heads": 2})
    source = hf.load(str(tmp_path), max_length=64)
    runner = LanguageModel(path := compile_to(source, tmp_path / "model.pte", quantize=recipe))
    pairs = zip(source._trials(RECIPES[recipe]), source._trials(None), strict=True)
    for (_, (tokens, start), [want]), (_, _, [exact]) in pairs:
        # A value halfway between two codes may round either way, so the measure is the error of quantizing itself.
        assert (runner.logits(tokens[0].tolist(), start.item()) - want).norm() < 0.3 * (want - exact).norm()
    assert path.stat().st_size < 0.5 * 4 * model.num_parameters()
