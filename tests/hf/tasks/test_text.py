"""Tasks that take text, from a folder to what `ptec run` prints, against transformers."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from ptec import PtecError, hf, load
from ptec.errors import PtecWarning
from ptec.hf import hub, metadata
from tests.cli.support import ptec  # noqa: F401
from tests.hf import models
from tests.hf.models import TEXT_ENCODER, VOCABULARY
from tests.hf.tasks.support import built, saved, word_tokenizer
from tests.support import Loaded, assert_same, compiled

TOKENIZER = word_tokenizer(VOCABULARY)


def bert(head, **settings):
    TOKENIZER.save_pretrained("tiny")
    return models.saved("tiny", f"Bert{head}", **TEXT_ENCODER, **settings)


def encoded(*texts):
    return TOKENIZER(*texts, return_tensors="pt")


def write(path, contents):
    Path("tiny", path).parent.mkdir(exist_ok=True)
    Path("tiny", path).write_text(json.dumps(contents))


def modules(*kinds):
    listed = enumerate(("Transformer", *kinds))
    write(
        "modules.json",
        [{"path": f"{at}_{x}" if at else "", "type": f"sentence_transformers.models.{x}"} for at, x in listed],
    )


def test_a_reranker_scores_each_passage(ptec):  # noqa: F811
    model = bert("ForSequenceClassification", id2label={0: "fits"})
    _, run = built(ptec, "--max-batch", "11", check=True)
    results = run("--prompt", "who ran?", "--context", "the fox", "--context", "a dog ran far")["results"]
    for result, passage in zip(results, ("the fox", "a dog ran far"), strict=True):
        [found] = result["labels"]
        want = model(**encoded("who ran?", passage)).logits.sigmoid().item()
        assert (found["label"], found["score"]) == ("fits", pytest.approx(want, abs=1e-5))
    assert load("m.pte").run(*[torch.ones(11, 3, dtype=torch.long)] * 3)[0].shape == (11, 1)
    ptec("run", "m.pte", "--prompt", "fox " * 39, ok=False).assert_fails_with("41 tokens", "--max-length")
    ptec("run", "m.pte", "--audio", "a.wav", ok=False).assert_fails_with("needs --prompt")
    ptec("run", "m.pte", "--prompt", "a", "--chat", ok=False).assert_fails_with("--chat does not go with")


def test_tokens_are_joined_into_labelled_spans(ptec):  # noqa: F811
    model = bert("ForTokenClassification", id2label={0: "O", 1: "B-BEAST", 2: "I-BEAST"})
    # Only a token's own embedding decides: "fox" begins a span, and "dog" goes on with one.
    for name, weight in model.named_parameters():
        weight.copy_(torch.ones(()) if "LayerNorm.weight" in name else torch.zeros(()))
    table = model.bert.embeddings.word_embeddings.weight
    table[:, 0] = table[TOKENIZER.vocab["fox"], 1] = table[TOKENIZER.vocab["dog"], 2] = 1
    model.classifier.weight[:, :3] = torch.diag(torch.tensor([1.0, 2, 2]))
    model.save_pretrained("tiny")
    [result] = built(ptec)[1]("--prompt", "The Foxes dog ran, fox fox")["results"]
    spans = [(span["label"], span["text"], span["start"]) for span in result["spans"]]
    assert spans == [("BEAST", "Foxes dog", 4), ("BEAST", "fox", 19), ("BEAST", "fox", 23)]


def test_an_answer_is_the_best_span_of_the_passage(ptec):  # noqa: F811
    words = ["the", "fox", "ran", "far", "a", "dog"]
    want = bert("ForQuestionAnswering")(**encoded("who ?", " ".join(words)))
    spans = {(a, b): want.start_logits[0, 4 + a] + want.end_logits[0, 4 + b] for b in range(6) for a in range(b + 1)}
    first, last = max(spans, key=spans.get)
    [result] = built(ptec)[1]("--prompt", "who ?", "--context", " ".join(words))["results"]
    assert result["answer"]["text"] == " ".join(words[first : last + 1])
    ptec("run", "m.pte", "--prompt", "who?", ok=False).assert_fails_with("--context")


def test_a_mask_is_filled(ptec):  # noqa: F811
    want = bert("ForMaskedLM")(**encoded("the [MASK] ran")).logits[0, 2].topk(5).indices.tolist()
    [result] = built(ptec, "--task", "fill-mask")[1]("--prompt", "the [MASK] ran")["results"]
    assert [choice["id"] for choice in result["masks"][0]] == want
    ptec("run", "m.pte", "--prompt", "the fox", ok=False).assert_fails_with("Put [MASK]")


def test_embeddings_follow_the_modules(ptec):  # noqa: F811
    model, dense = bert("Model"), torch.nn.Linear(64, 5).requires_grad_(False)
    cutting = tokenizers.Tokenizer.from_file("tiny/tokenizer.json")
    cutting.enable_truncation(4)
    cutting.enable_padding(length=4)
    cutting.save("tiny/tokenizer.json")
    modules("Pooling", "Dense", "Normalize")
    write("1_Pooling/config.json", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True})
    write("2_Dense/config.json", {"in_features": 64, "out_features": 5, "activation_function": "torch.nn.Tanh"})
    write("config_sentence_transformers.json", {"prompts": {"query": "who "}, "default_prompt_name": "query"})
    save_file({f"linear.{name}": x for name, x in dense.state_dict().items()}, "tiny/2_Dense/model.safetensors")
    assert "--task embeddings" in ptec("compile", "hf:tiny", "-o", "m.pte").err
    ended, run = built(ptec, "--task", "embeddings", check=True)
    assert "--task embeddings" not in ended.err
    texts = "the fox ran far", "a dog"
    results = run("--prompt", texts[0], "--prompt", texts[1], "-o", "vectors.npy")["results"]
    for text, result, row in zip(texts, results, np.load("vectors.npy"), strict=True):
        [hidden] = model(**encoded(f"who {text}")).last_hidden_state
        want = torch.nn.functional.normalize(dense(torch.cat([hidden[0], hidden.mean(0)])).tanh(), dim=0)
        assert_same([torch.tensor(result["embedding"]), torch.tensor(row)], [want, want])
    assert tokenizers.Tokenizer.from_file("m.tokenizer.json").encode(texts[0]).ids == TOKENIZER(texts[0]).input_ids
    config = json.loads(Path("m.tokenizer_config.json").read_text())
    assert (config["model_max_length"], config["pad_token"]) == (40, "[PAD]")
    modules("Pooling", "CNN")
    ptec("compile", "hf:tiny", "-o", "m.pte", "--task", "embeddings", ok=False).assert_fails_with("unknown kind")


def test_a_decoder_is_pooled_at_its_last_token_on_either_side_of_the_padding(ptec):  # noqa: F811
    model, tokens = saved("qwen3 vectors", num_hidden_layers=1), torch.randint(3, VOCABULARY, (2, 5))
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
    method = Loaded(compiled(hf.load("tiny", task="embeddings").methods))
    assert_same(method(tokens, mask), [model(tokens, mask).last_hidden_state[[0, 1], [2, 4]]])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("t5", {"repetition_penalty": 3.0}),
        ("bart", {"forced_bos_token_id": 9, "no_repeat_ngram_size": 2, "min_length": 6}),
    ],
)
def test_text_to_text_says_what_generate_says(family, settings, ptec):  # noqa: F811
    model = saved(family, TOKENIZER)
    model.generation_config.update(**settings)
    model.save_pretrained("tiny")
    _, run = built(ptec, "--max-length", "24")
    for prompt in ("the fox ran far", "who ?"):
        [tokens] = model.generate(encoded(prompt).input_ids, max_new_tokens=10)
        want = TOKENIZER.decode([x for x in tokens[1:] if x != model.config.eos_token_id], skip_special_tokens=True)
        assert len(set(want.split())) > 2
        assert run("--prompt", prompt, "--max-new-tokens", "10") == {"text": want}


def test_the_keys_of_an_input_are_computed_at_position_0_and_then_only_read(ptec):  # noqa: F811
    model = saved("bart")
    method = Loaded(compiled(hf.load("tiny").methods))
    for length in (12, 3):
        source, tokens = torch.randint(3, VOCABULARY, (1, length)), torch.tensor([[1, 7, 8]])
        [states], want = method.run("encoder", source), model(source, decoder_input_ids=tokens).logits
        for at, given in enumerate((states, states * torch.nan, states * 0)):
            got = method.run("text_decoder", tokens[:, at : at + 1].clone(), given, torch.tensor([at]))
            assert_same(got, [want[:, at : at + 1]])


def test_a_decoder_that_uses_the_input_in_another_way_is_refused(ptec, monkeypatch):  # noqa: F811
    saved("bart")
    attention = transformers.models.bart.modeling_bart.BartAttention
    plain = attention.forward

    def doubled(self, hidden_states, key_value_states=None, **rest):
        return plain(self, hidden_states, None if key_value_states is None else 2 * key_value_states, **rest)

    monkeypatch.setattr(attention, "forward", doubled)
    ptec("compile", "hf:tiny", "-o", "m.pte", ok=False).assert_fails_with("not those of a linear layer")


def test_an_adapter_is_merged_with_its_base_and_brings_its_head(ptec):  # noqa: F811
    bert("ForPreTraining")
    base = transformers.AutoModelForSequenceClassification.from_pretrained("tiny", num_labels=3)
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    adapted.save_pretrained("adapter")
    ptec("compile", "hf:adapter", "-o", "m.pte")
    found = json.loads(ptec("run", "m.pte", "--json", "--prompt", "the fox").out)["results"][0]["labels"]
    want = adapted(**encoded("the fox")).logits[0].tolist()
    assert {x["label"]: x["logit"] for x in found} == pytest.approx(
        {f"LABEL_{at}": want[at] for at in range(3)}, abs=1e-5
    )
    models.saved("tiny", "BertForPreTraining", **TEXT_ENCODER | {"num_hidden_layers": 2})
    ptec("compile", "hf:adapter", "-o", "m.pte", ok=False).assert_fails_with("does not fit")
    Path("tiny").rename("moved")
    settings = json.loads((path := Path("adapter/adapter_config.json")).read_text())
    path.write_text(json.dumps(settings | {"base_model_name_or_path": "./tiny"}))
    ptec("compile", "hf:adapter", "-o", "m.pte", ok=False).assert_fails_with("the base of adapter", "missing")


def test_a_file_without_the_later_constants_still_matches(ptec):  # noqa: F811
    bert("ForSequenceClassification")
    source = hf.load("tiny")
    source.constants = {metadata.TOKENIZER_DIGEST: source.constants[metadata.TOKENIZER_DIGEST]}
    models.compile_to(source, "m.pte")
    assert "m.pte matches" in ptec("check", "m.pte", "hf:tiny").out


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"layer_replication": [[0, 2], [1, 2]]},
    ],
)
def test_an_adapter_changes_only_its_own_use_of_a_shared_weight(settings, ptec):  # noqa: F811
    models.saved("tiny", "LlamaForCausalLM", **models.DECODER, tie_word_embeddings=True)
    base, tokens = transformers.AutoModelForCausalLM.from_pretrained("tiny"), torch.tensor([[5, 9, 200]])
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings)).eval()
    adapted.requires_grad_(False).save_pretrained("adapter")
    merged = hub.Checkpoint("adapter", trust_remote_code=False).model("AutoModelForCausalLM")
    assert_same([merged(tokens, use_cache=False).logits], [adapted(tokens, use_cache=False).logits])


def test_a_decoder_with_a_head_is_padded_as_its_configuration_says(ptec):  # noqa: F811
    settings = models.DECODER | {"num_hidden_layers": 1, "pad_token_id": 7}
    model = models.saved("tiny", "LlamaForSequenceClassification", **settings)
    TOKENIZER.save_pretrained("tiny")
    with pytest.warns(PtecWarning, match="tokenizer"):
        source = hf.load("tiny", max_length=8)
    tokens = torch.tensor([[5, 6, 8], [5, 6, source.constants[metadata.PAD]]])
    [got] = Loaded(compiled(source.methods))(tokens, torch.tensor([[1, 1, 1], [1, 1, 0]]))
    assert_same([got[1:]], [model(tokens[1:, :2]).logits])


def test_a_decoder_without_a_padding_token_takes_one_text(ptec):  # noqa: F811
    models.saved("tiny", "GPT2ForSequenceClassification", vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2)
    assert hf.load("tiny", max_length=8).constants[metadata.MAX_BATCH] == 1
    with pytest.raises(PtecError, match="one text at a time.*pad_token_id"):
        hf.load("tiny", max_batch=2)


def test_a_model_that_reads_its_padding_is_warned_of(ptec):  # noqa: F811
    models.saved("tiny", "ConvBertModel", **TEXT_ENCODER, embedding_size=32)
    with pytest.warns(PtecWarning, match="Padding changes the results.*same length"):
        hf.load("tiny")


def test_token_types_are_given_only_if_the_tokenizer_gives_them(ptec):  # noqa: F811
    model = bert("ForSequenceClassification", id2label={0: "fits"})
    plain = transformers.PreTrainedTokenizerFast(tokenizer_object=TOKENIZER.backend_tokenizer)
    plain.save_pretrained("tiny")
    [result] = built(ptec)[1]("--prompt", "who ran?", "--context", "the fox")["results"]
    want = model(**plain("who ran?", "the fox", return_tensors="pt")).logits.item()
    assert result["labels"][0]["logit"] == pytest.approx(want, abs=1e-5)
