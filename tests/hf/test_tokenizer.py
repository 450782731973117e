"""The saved tokenizer gives transformers' ids in ExecuTorch's C++ tokenizer, or the user is told where it does not."""

import json
import random
import string

import pytest
import tokenizers
from pytorch_tokenizers import CppHFTokenizer
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

from ptec.hf import runner_tokenizer
from ptec.hf.generation import pieces

WORDS = ["the", "fox", "then", "a", "café", "Über", "中文", "🙂", "it's", "12", "34567", "$", "...", ",", "-", "(x)"]
GAPS = [" ", " ", " ", "", "  ", "     ", "\n", "\n\n", "\t", " \n", "\u00a0", "<s>", "</s>", "[INST]"]
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


def texts(count, seed):
    choose = random.Random(seed).choice
    return ["".join(choose(choose([WORDS, GAPS])) for _ in range(1 + n % 12)) for n in range(count)]


def trained(pre_tokenizer=None, normalizer=None, post_processor=None, added=("[INST]",)):
    """Byte-level if its pre-tokenizer is, and otherwise of SentencePiece's kind."""
    is_byte_level = "ByteLevel" in str(pre_tokenizer)
    made = tokenizers.Tokenizer(models.BPE())
    made.normalizer, made.pre_tokenizer = normalizer, pre_tokenizer
    alphabet = pre.ByteLevel.alphabet() if is_byte_level else [*string.ascii_lowercase, "▁"]
    options = {"vocab_size": 400, "initial_alphabet": alphabet, "special_tokens": ["<unk>", "<s>", "</s>"]}
    corpus = [text for text in texts(300, seed=0) if not {*"<[🙂"} & {*text}]
    made.train_from_iterator(corpus, tokenizers.trainers.BpeTrainer(show_progress=False, **options))
    if is_byte_level:
        made.decoder = decoders.ByteLevel()
    else:
        model = json.loads(made.to_str())["model"]
        fallback = {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
        made.model = models.BPE(model["vocab"] | fallback, list(map(tuple, model["merges"])), byte_fallback=True)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
        made.decoder = decoders.Sequence(steps)
    made.add_special_tokens(list(added))
    made.post_processor = post_processor or processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return made


def in_cpp(text, folder):
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    loaded = CppHFTokenizer()
    loaded.load(str(folder / "tokenizer.json"))
    return loaded


def split_bytes(pattern, behavior, invert=False):
    return trained(pre.Sequence([pre.Split(pattern, behavior, invert), BYTES]))


def assert_same_ids(original, restated, folder):
    theirs, library = in_cpp(restated.text, folder), tokenizers.Tokenizer.from_str(restated.text)
    for text in texts(300, seed=1):
        assert theirs.encode(text, 0, 0) == original.encode(text, add_special_tokens=False).ids, repr(text)
        assert theirs.encode(text, 1, 0) == library.encode(text).ids == original.encode(text).ids, repr(text)


KINDS = {
    "Llama 2": lambda: trained(pre.Metaspace(prepend_scheme="first", split=False)),
    "first, split": lambda: trained(pre.Metaspace(prepend_scheme="first")),
    "always, split": lambda: trained(pre.Metaspace()),
    "never": lambda: trained(pre.Metaspace(prepend_scheme="never", split=False)),
    "tokens that strip": lambda: trained(
        pre.Metaspace(prepend_scheme="first", split=False), added=[AddedToken("[INST]", lstrip=True, rstrip=True)]
    ),
    "Metaspace and digits": lambda: trained(pre.Sequence([pre.Metaspace(), pre.Digits(individual_digits=True)])),
    "Gemma": lambda: trained(pre.Split(" ", "merged_with_previous"), normalizers.Replace(" ", "▁"), added=["▁▁"]),
    "GPT-2": lambda: trained(pre.ByteLevel(add_prefix_space=False), normalizers.Sequence([])),
    "RoBERTa": lambda: trained(pre.ByteLevel(), post_processor=processors.RobertaProcessing(("</s>", 2), ("<s>", 1))),
    "Falcon": lambda: trained(pre.Sequence([pre.Punctuation("contiguous"), pre.ByteLevel(add_prefix_space=False)])),
    "stripped words": lambda: trained(pre.WhitespaceSplit(), normalizers.Strip()),
    "stripped": lambda: trained(BYTES, normalizers.Strip()),
    "Llama 3": lambda: split_bytes(Regex(QWEN), "isolated"),
    "pattern with gaps": lambda: split_bytes(Regex(r"\p{N}{1,3}"), "isolated"),
    "with previous": lambda: split_bytes(Regex(r"[ ,]"), "merged_with_previous"),
    "with next": lambda: split_bytes(".", "merged_with_next"),
    "inverted": lambda: split_bytes(Regex(r"\p{L}+"), "removed", invert=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_cpp_gives_the_same_ids(kind, tmp_path):
    original = KINDS[kind]()
    restated = runner_tokenizer.restate(original)
    assert restated.differences == []
    assert_same_ids(original, restated, tmp_path)


def test_nfc_keeps_its_accents(tmp_path):
    original = trained(pre.Sequence([pre.Split(Regex(QWEN), "isolated"), BYTES]), normalizers.NFC())
    assert in_cpp(original.to_str(), tmp_path).encode("café", 1, 0) != original.encode("café").ids
    restated = runner_tokenizer.restate(original)
    assert_same_ids(original, restated, tmp_path)
    assert ["NFC" in difference for difference in restated.differences] == [True]


@pytest.mark.parametrize("decoder", [None, decoders.Metaspace()], ids=["Strip", "Metaspace"])
def test_a_token_decoded_alone_keeps_its_space(decoder, tmp_path):
    original = KINDS["always, split"]()
    original.decoder = decoder or original.decoder
    assert in_cpp(runner_tokenizer.restate(original).text, tmp_path).decode(original.token_to_id("▁the")) == " the"


def test_a_byte_that_no_text_has_is_decoded_as_in_transformers(tmp_path):
    original = KINDS["Llama 2"]()
    theirs = in_cpp(runner_tokenizer.restate(original).text, tmp_path)
    for byte in 0x41, 0xC1, 0xFF:
        token = original.token_to_id(f"<0x{byte:02X}>")
        assert theirs.decode(token) == original.decode([token])


def without_merges(**options):
    return tokenizers.Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [], **options))


@pytest.mark.parametrize(
    ("make", "text", "difference"),
    [
        (lambda: trained(pre.Metaspace(prepend_scheme="first"), added=["<s>>"]), "<s>a", "follows a special token"),
        (lambda: trained(BYTES, added=[AddedToken("[INST]", lstrip=True)]), "a [INST]", "such as '[INST]'"),
        (lambda: trained(BYTES, normalizers.NFKC()), "ﬁ", "NFKC"),
        (without_merges, "ab", "such as 'ab'"),
        (without_merges, "bca", "not in the vocabulary"),
    ],
)
def test_what_still_differs_is_named_and_can_be_restored(make, text, difference, tmp_path):
    original = make()
    restated = runner_tokenizer.restate(original)
    assert in_cpp(restated.text, tmp_path).encode(text, 1, 0) != original.encode(text).ids
    assert difference in " ".join(restated.differences)
    restored = tokenizers.Tokenizer.from_str(runner_tokenizer.restore(restated.text, restated.replaced))
    assert restored.encode(text).ids == original.encode(text).ids


@pytest.mark.parametrize(
    ("make", "part"),
    [
        (lambda: tokenizers.Tokenizer(models.Unigram()), "Unigram"),
        (lambda: without_merges(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (lambda: trained(BYTES, normalizers.Lowercase()), "Lowercase"),
        (lambda: trained(pre.Sequence([pre.Digits(), pre.Metaspace()])), "Metaspace"),
        (lambda: split_bytes(Regex(" +"), "removed"), "Removed"),
    ],
)
def test_what_cpp_lacks_is_named(make, part):
    with pytest.raises(runner_tokenizer.NoEquivalentError, match=part):
        runner_tokenizer.restate(make())


def test_text_goes_on_after_a_stray_byte():
    codec = KINDS["Llama 2"]()
    tokens = [codec.token_to_id(text) for text in ("<0x0A>", "<0xE2>", "a", "a")]
    assert "".join(pieces(codec, codec.encode("the").ids, tokens)) == "\n\ufffdaa"
