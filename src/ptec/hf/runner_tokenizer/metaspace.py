"""The Metaspace pre-tokenizer, which C++ lacks, as replacements and splits."""

from typing import Any

from ptec.hf.runner_tokenizer.stages import Step, escaped, replace, split

# Unicode keeps these noncharacters for a program's own use, so no text has them.
_START, _CUT = "\ufdd0", "\ufdd1"


def normalizers(metaspace: Step) -> list[Step]:
    """They run on each stretch between added tokens. One that starts with a space gets no second one."""
    space = metaspace["replacement"]
    if metaspace["prepend_scheme"] == "never":
        return [replace(" ", space)]
    return [
        replace(" ", space),
        {"type": "Prepend", "prepend": _START},
        replace(_START + _CUT, _CUT),
        replace(_START + space, space),
        replace(_START, space),
    ]


def pre_tokenizers(metaspace: Step) -> list[Step]:
    return [split(escaped(metaspace["replacement"]), "MergedWithNext")] if metaspace["split"] else []


def can_inline(tokens: list[dict[str, Any]], metaspace: Step) -> bool:
    """Whether replacing the added tokens one after another finds just those that one search for all of them would."""
    texts = [token["content"] for token in tokens]
    together = _CUT.join(texts)
    if metaspace["replacement"] in together or any(map(str.isspace, together)):
        return False
    if any(token["single_word"] for token in tokens):
        return False
    starts = {text[:end] for text in texts for end in range(1, len(text))}
    ends = {text[start:] for text in texts for start in range(1, len(text))}
    return starts.isdisjoint(ends) and all(together.count(text) == 1 for text in texts)


def inline_added_tokens(tokenizer: dict[str, Any]) -> tuple[list[Step], Step]:
    """Moves them into the vocabulary, and gives the normalizers and the pre-tokenizer that then cut them out.

    The normalizers thus see the whole text at once, and only its very start gets a space.
    """
    tokens, model = tokenizer["added_tokens"], tokenizer["model"]
    vocabulary = model["vocab"] | {token["content"]: token["id"] for token in tokens}
    tokenizer["model"] = model | {"vocab": vocabulary, "ignore_merges": True}
    tokenizer["added_tokens"] = []
    cut = {"type": "Split", "pattern": {"String": _CUT}, "behavior": "Removed", "invert": False}
    return list(map(_marking, tokens)), cut


def _marking(token: dict[str, Any]) -> Step:
    spaces = r"[\t-\r\p{Z}]*"
    before, after = (spaces if token[side] else "" for side in ("lstrip", "rstrip"))
    return replace(before + escaped(token["content"]) + after, _CUT + token["content"] + _CUT, "Regex")
