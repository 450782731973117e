"""A whole tokenizer for the C++ one, with the texts on which the two still differ."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ptec.hf.runner_tokenizer import metaspace, stages
from ptec.hf.runner_tokenizer.stages import NoEquivalentError, Step

_UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")
_SPACE = "▁"


class Restated(NamedTuple):
    text: str
    replaced: str  # JSON, from which `restore` makes the original again.
    differences: list[str]  # Each names a kind of text that gets other ids.


def restate(backend: Any) -> Restated:
    """`backend` is a tokenizer of the tokenizers library. Raises NoEquivalentError if C++ has nothing like it."""
    original = json.loads(backend.to_str())
    _check_model(original["model"])
    tokenizer = original | {"truncation": None, "padding": None}  # transformers clears them for a plain call too.
    differences = _restate_splitting(tokenizer)
    for stage, restated in ("post_processor", stages.post_processor), ("decoder", stages.decoder):
        steps = [new for step in stages.steps_of(original, stage) for new in restated(step)]
        tokenizer[stage] = stages.joined(stage, steps)
    _release_runs_of_spaces(tokenizer)
    differences += _added_token_differences(tokenizer["added_tokens"], backend)
    differences += _model_differences(original, backend)

    replaced = {key: original[key] for key in (*stages.STAGES, "added_tokens") if original[key] != tokenizer[key]}
    if tokenizer["model"] is not original["model"]:
        replaced["model"] = {"ignore_merges": original["model"]["ignore_merges"]}
    return Restated(_dumped(tokenizer), json.dumps(replaced), differences)


def restore(text: str | bytes, replaced: str) -> str:
    tokenizer, parts = json.loads(text), json.loads(replaced)
    model = tokenizer["model"] | parts.get("model", {})
    return _dumped(tokenizer | parts | {"model": model})


def _dumped(tokenizer: dict[str, Any]) -> str:
    return json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))


def _check_model(model: dict[str, Any]) -> None:
    if model["type"] != "BPE":
        raise NoEquivalentError(f"the {model['type']} model")
    for option in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model[option]:
            raise NoEquivalentError(f"BPE's {option}")


def _restate_splitting(tokenizer: dict[str, Any]) -> list[str]:
    """Replaces the normalizer and the pre-tokenizer, and gives the differences that this leaves."""
    differences: list[str] = []
    normalizers: list[Step] = []
    for step in stages.steps_of(tokenizer, "normalizer"):
        if step["type"] in _UNICODE_FORMS:  # C++ has only an NFC, which strips the accents from letters.
            differences.append(f"text that is not in Unicode's form {step['type']} (normalize it in the app)")
        else:
            normalizers += stages.normalizer(step)
    if not normalizers:  # Or the tokenizers library would look for these after the normalizers that we add.
        tokenizer["added_tokens"] = [token | {"normalized": False} for token in tokenizer["added_tokens"]]

    steps = stages.steps_of(tokenizer, "pre_tokenizer")
    pre_tokenizers: list[Step] = []
    if steps and steps[0]["type"] == "Metaspace":
        first = steps.pop(0)
        if first["prepend_scheme"] == "first":
            if not normalizers and not steps and metaspace.can_inline(tokenizer["added_tokens"], first):
                normalizers, cut = metaspace.inline_added_tokens(tokenizer)
                pre_tokenizers.append(cut)
            else:
                differences.append("text that follows a special token with no space between")
        normalizers += metaspace.normalizers(first)
        pre_tokenizers += metaspace.pre_tokenizers(first)
    pre_tokenizers += [new for step in steps for new in stages.pre_tokenizer(step)]

    tokenizer["normalizer"] = stages.joined("normalizer", normalizers)
    tokenizer["pre_tokenizer"] = stages.joined("pre_tokenizer", pre_tokenizers)
    return differences


def _release_runs_of_spaces(tokenizer: dict[str, Any]) -> None:
    """C++ never merges into an added token. Gemma's runs of spaces are such, but only merging can make them."""
    if stages.replace(" ", _SPACE) not in stages.steps_of(tokenizer, "normalizer"):
        return
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["added_tokens"] = [
        token
        for token in tokenizer["added_tokens"]
        if token["content"].strip(_SPACE) or token["content"] not in vocabulary
    ]


def _normalized(backend: Any, text: str) -> str:
    return str(backend.normalizer.normalize_str(text)) if backend.normalizer else text


def _added_token_differences(tokens: list[dict[str, Any]], backend: Any) -> list[str]:
    """C++ looks for an added token's very text, and ignores its options."""
    normalized = {token.content for token in backend.get_added_tokens_decoder().values() if token.normalized}
    for token in tokens:
        text = token["content"]
        is_rewritten = text in normalized and _normalized(backend, text) != text
        if is_rewritten or token["lstrip"] or token["rstrip"] or token["single_word"]:
            return [f"text around some added tokens, such as {text!r}"]
    return []


def _model_differences(original: dict[str, Any], backend: Any) -> Iterator[str]:
    model = original["model"]
    is_byte_level = any(step["type"] == "ByteLevel" for step in stages.steps_of(original, "pre_tokenizer"))
    added = {token["content"] for token in original["added_tokens"]}
    marks_each_unknown = model["unk_token"] in added and not model["fuse_unk"]
    if not (is_byte_level or model["byte_fallback"] or marks_each_unknown):
        yield "characters that are not in the vocabulary"
    if not model["ignore_merges"] and (word := next(_unmerged_words(model, added, backend), None)):
        yield f"some words that are in the vocabulary but that no merges make, such as {word!r}"


def _unmerged_words(model: dict[str, Any], added: set[str], backend: Any) -> Iterator[str]:
    """C++ takes a piece that is in the vocabulary whole, without trying the merges."""
    tokenize = backend.model.tokenize
    for token, id in model["vocab"].items():
        if token in added or len(tokenize(token)) == 1:
            continue
        word = backend.decode([id])
        text = _normalized(backend, word)
        pieces = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, None)]
        if token in (piece for piece, _ in pieces):
            yield word
