"""Tiny models with random weights, saved as transformers saves them."""

import tokenizers
import torch
import transformers

import ptec
from tests.support import assert_same

VOCABULARY = 320
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_ENCODER = {**ENCODER, "vocab_size": VOCABULARY, "max_position_embeddings": 40, "initializer_range": 0.15}
CHAT_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}reply:"


def tokenizer(text="the quick brown fox jumps over the lazy dog, and then some more of them"):
    """Byte-level, and filled up to the models' vocabulary."""
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator([text], VOCABULARY, 1, show_progress=False, special_tokens=["<s>", "</s>", "<pad>"])
    inner.add_tokens([f"<{n}>" for n in range(inner.get_vocab_size(), VOCABULARY)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def saved(folder, architecture, **settings):
    """The model, after saving it in `folder`."""
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    model.set_attn_implementation("eager")
    return model


def saved_with_words(folder, architecture, **settings):
    """Its every token is whole text, which the runner's Python callback needs."""
    model = saved(folder, architecture, **settings, tie_word_embeddings=False)
    words = tokenizer()
    model.lm_head.weight.normal_()[[n for n in range(VOCABULARY) if not words.decode([n]).isalpha()]] = 0
    for weight in model.parameters():
        if not weight.any():  # Gemma's projector starts as zeros.
            weight.normal_(0, 0.3)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model


def compile_to(source, path, weights=None, **options):
    ptec.compile(source, **options).save(path, weights=weights)
    return path


def assert_follows(method, model, lengths):
    tokens = torch.randint(VOCABULARY, (1, sum(lengths)), generator=torch.Generator().manual_seed(len(lengths)))
    want, start = model(tokens).logits, 0
    for chunk in tokens.split(lengths, dim=1):
        assert_same(method(chunk, torch.tensor([start])), [want[:, start + chunk.shape[1] - 1]])
        start += chunk.shape[1]
