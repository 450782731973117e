"""Each step of a tokenizer, as steps that the C++ tokenizer reads as the tokenizers library does.

No pattern here may match an empty text: the C++ tokenizer would search for ever.
"""

import re
from typing import Any

Step = dict[str, Any]

_MEMBERS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
STAGES = tuple(_MEMBERS)

_NEVER_IN_UTF8 = (0xC0, 0xC1, *range(0xF5, 0x100))
_ANY = r"[\s\S]"
_PUNCTUATION = r"[\p{P}$+<=>^`|~]"
# Of a regular expression, C++ keeps only the matches, whatever the behaviour. So these match every piece.
_PIECES = {
    "Isolated": "{match}|{any}+?{before_next}",
    "Contiguous": "{match}+|{any}+?{before_next}",
    "MergedWithNext": "(?:{match}|{any}){any}*?{before_next}",
    "MergedWithPrevious": "{any}*?{match}|{any}+",
}


class NoEquivalentError(Exception):
    """Its message names the part that the C++ tokenizer lacks."""


def steps_of(tokenizer: dict[str, Any], stage: str) -> list[Step]:
    def flat(step: Step | None) -> list[Step]:
        if step is None:
            return []
        if step["type"] != "Sequence":
            return [step]
        return [inner for member in step[_MEMBERS[stage]] for inner in flat(member)]

    return flat(tokenizer[stage])


def joined(stage: str, steps: list[Step]) -> Step | None:
    """C++ rejects an empty sequence."""
    if len(steps) > 1:
        return {"type": "Sequence", _MEMBERS[stage]: steps}
    return steps[0] if steps else None


def escaped(text: str) -> str:
    return re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text)


def replace(old: str, new: str, kind: str = "String") -> Step:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def _matches(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}


def split(pattern: str, behavior: str) -> Step:
    if behavior not in _PIECES:
        raise NoEquivalentError(f"a split by a pattern whose matches are {behavior}")
    match = f"(?:{pattern})"
    return _matches(_PIECES[behavior].format(match=match, any=_ANY, before_next=rf"(?={match}|\z)"))


def _split(step: Step) -> Step:
    behavior, literal = step["behavior"], step["pattern"].get("String")
    if literal and not step["invert"] and behavior in ("Isolated", "Removed", "MergedWithPrevious"):
        return step
    pattern = escaped(literal) if literal else step["pattern"]["Regex"]
    if not step["invert"] or behavior == "Isolated":
        return split(pattern, behavior)
    if behavior == "Removed":
        return _matches(pattern)
    raise NoEquivalentError(f"an inverted split whose matches are {behavior}")


def normalizer(step: Step) -> list[Step]:
    if step["type"] in ("Replace", "Prepend"):
        return [step]
    if step["type"] == "Strip":
        ends = {"strip_left": rf"(?<!{_ANY})\s+", "strip_right": rf"\s+(?!{_ANY})"}
        return [replace(pattern, "", "Regex") for end, pattern in ends.items() if step[end]]
    raise NoEquivalentError(f"the normalizer {step['type']}")


def pre_tokenizer(step: Step) -> list[Step]:
    match step["type"]:
        case "ByteLevel" | "Digits":
            return [step]
        case "Split":
            return [_split(step)]
        case "Punctuation":
            return [split(_PUNCTUATION, step["behavior"])]
        case "WhitespaceSplit":
            return [_matches(r"(?:(?!\s)[\s\S])+")]  # A look-ahead selects the engine whose \s knows Unicode.
    raise NoEquivalentError(f"the pre-tokenizer {step['type']}")


def _template(first: list[Any], last: list[Any], between: int) -> Step:
    """Each of the two is a token and its id. `between` is how often the last one parts a pair of texts."""
    start, end = ({"SpecialToken": {"id": token, "type_id": 0}} for token, _ in (first, last))
    one, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, one, end],
        "pair": [start, one, *[end] * between, other, end],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]} for token, id in (first, last)},
    }


def post_processor(step: Step) -> list[Step]:
    if step["type"] in ("TemplateProcessing", "ByteLevel"):
        return [step]
    if step["type"] == "RobertaProcessing":
        return [_template(step["cls"], step["sep"], between=2)]
    raise NoEquivalentError(f"the post-processor {step['type']}")


def decoder(step: Step) -> list[Step]:
    match step["type"]:
        case "ByteLevel" | "Replace" | "Fuse":
            return [step]
        case "ByteFallback":  # C++ passes on any byte, and Java's runner then waits for ever for a whole character.
            return [*(replace(f"<0x{byte:02X}>", "\ufffd") for byte in _NEVER_IN_UTF8), step]
        case "Metaspace":
            return [replace(step["replacement"], " ")]
        case "Strip":
            return []  # The runner decodes each token alone, so every word would lose its space.
    raise NoEquivalentError(f"the decoder {step['type']}")
