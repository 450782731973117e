"""Labels, answers and vectors for texts."""

import io
import itertools
import textwrap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ptec import files
from ptec.errors import PtecError
from ptec.hf import metadata
from ptec.hf.uses import labels
from ptec.hf.uses.compiled import Compiled
from ptec.hf.uses.use import Answer, Request, Use

_LONGEST_ANSWER = 15  # In tokens, as in transformers' pipeline.
_SHOWN_NUMBERS = 4

_Result = tuple[dict[str, Any], str]  # For a script, and for a person.


def _answer(results: list[_Result]) -> Answer:
    """Several results each go under their text."""
    data = [result for result, _ in results]
    if len(results) == 1:
        return Answer([results[0][1]], {"results": data})
    titles = (textwrap.shorten(" | ".join(filter(None, (x["prompt"], x.get("context")))), 116) for x in data)
    blocks = (f"{title}\n{textwrap.indent(text, '  ')}" for title, (_, text) in zip(titles, results, strict=True))
    return Answer(["\n".join(blocks)], {"results": data})


def _offsets(encoding: Any) -> list[tuple[int, int]]:
    if not hasattr(encoding, "offsets"):
        raise PtecError(
            "This model's tokenizer does not say where its tokens are in the text. Name one with --tokenizer."
        )
    return list(encoding.offsets)


def _sequence(file: Compiled, prompt: str, context: str | None) -> _Result:
    found = labels.ranked(file, file.call_on_text(file.encode(prompt, context))[0])
    return {"labels": found}, labels.table(found[: labels.SHOWN], "label")


def _tokens(file: Compiled, prompt: str, _context: None) -> _Result:
    """Each word has the label of its first token. B-X and the I-X after it make one span, and O makes none."""
    encoding = file.encode(prompt)
    offsets, best = _offsets(encoding), labels.scores(file, file.call_on_text(encoding)[0]).max(1)
    spans: list[dict[str, Any]] = []
    last = None
    for word, group in itertools.groupby(range(len(offsets)), lambda at: encoding.word_ids[at]):
        tokens = list(group)
        name = file.constants[metadata.LABELS][best.indices[tokens[0]]] if word is not None else "O"
        tag, kind = (name[0], name[2:]) if name[:2] in ("B-", "I-", "E-", "L-", "S-", "U-") else ("B", name)
        if name != "O":
            if tag in "BSU" or kind != last:
                spans.append({"label": kind, "scores": [], "start": offsets[tokens[0]][0]})
            spans[-1]["end"] = offsets[tokens[-1]][1]
            spans[-1]["scores"].append(float(best.values[tokens[0]]))
        last = kind
    for span in spans:
        span |= _excerpt(prompt, span["start"], span["end"]) | {"score": float(np.mean(span.pop("scores")))}
    return {"spans": spans}, labels.table(spans, "label", "text") or "Nothing is labelled."


def _excerpt(text: str, start: int, end: int) -> dict[str, Any]:
    """Some tokenizers count the space before a word."""
    words = text[start:end].lstrip()
    return {"text": words, "start": end - len(words), "end": end}


def _question(file: Compiled, prompt: str, context: str | None) -> _Result:
    if not context:
        raise PtecError(f"{file.request.file} answers a question from a passage. Give the passage with --context.")
    encoding = file.encode(prompt, context)
    offsets, inside = _offsets(encoding), torch.tensor([part == 1 for part in encoding.sequence_ids])
    counted = inside | (torch.arange(len(inside)) == 0)  # The first token stands for "no answer".
    starts, ends = (
        labels.require_numbers(x).where(counted, -torch.inf).softmax(0) * inside for x in file.call_on_text(encoding)
    )
    chances = starts.outer(ends).triu().tril(_LONGEST_ANSWER - 1)
    first, last = divmod(int(chances.argmax()), len(inside))
    span = _excerpt(context, offsets[first][0], offsets[last][1]) | {"score": float(chances.max())}
    return {"answer": span}, labels.table([span], "text")


def _preview(values: Tensor) -> str:
    numbers = " ".join(f"{number:.4f}" for number in values.flatten()[:_SHOWN_NUMBERS].tolist())
    return f"float32{list(values.shape)}  {numbers} ..."


def _states(file: Compiled, prompt: str, _context: None) -> _Result:
    [states] = file.call_on_text(file.encode(prompt))
    return {"states": states.tolist()}, _preview(states)


def _masks(file: Compiled, prompt: str, _context: None) -> _Result:
    encoding, mask = file.encode(prompt), file.constant(metadata.MASK)
    if mask not in encoding.ids:
        name = "the mask token" if mask is None else file.tokenizer.id_to_token(mask)
        raise PtecError(f"The prompt has nothing to fill. Put {name} where a word is missing.")
    [logits] = file.call_on_text(encoding)
    best = labels.scores(file, logits[torch.tensor(encoding.ids) == mask]).topk(labels.SHOWN)
    masks = [
        [
            {"label": file.tokenizer.decode([token]).strip(), "id": token, "score": score}
            for score, token in zip(*row, strict=True)
        ]
        for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]
    return {"masks": masks}, "\n\n".join(labels.table(choices, "label") for choices in masks)


_HEADS: dict[str, Any] = {"sequence": _sequence, "tokens": _tokens, "answer": _question, "none": _states}


def _each(file: Compiled, use: Any) -> Answer:
    """Each prompt goes with each context."""
    results = []
    for prompt, context in itertools.product(file.request.prompt, file.request.context or [None]):
        result, text = use(file, prompt, context)
        results.append(({"prompt": prompt, **({} if context is None else {"context": context}), **result}, text))
    return _answer(results)


def _by_head(request: Request) -> Answer:
    file = Compiled(request)
    head = file.constant(metadata.HEAD)
    if request.context and head not in ("sequence", "answer"):
        raise PtecError(f"--context does not go with {request.file}, which takes no pairs of texts.")
    return _each(file, _HEADS[head])


def _embedded(request: Request) -> Answer:
    file = Compiled(request)
    file.require_output(".npy")
    encodings = [file.encode(file.constant(metadata.PROMPT, "") + prompt) for prompt in request.prompt]
    vectors = torch.stack([labels.require_numbers(file.call_on_text(encoding)[0]) for encoding in encodings])
    if request.output:
        np.save(contents := io.BytesIO(), vectors.numpy())
        with files.atomic_write(request.output) as output:
            output.write(contents.getvalue())
    cosines = torch.cosine_similarity(vectors, vectors[:1]).tolist()
    results = []
    for at, (prompt, vector) in enumerate(zip(request.prompt, vectors, strict=True)):
        likeness = f"\ncosine with the first: {cosines[at]:.4f}" if at else ""
        results.append(({"prompt": prompt, "embedding": vector.tolist()}, _preview(vector) + likeness))
    return _answer(results)


BY_HEAD = Use(_by_head, needs=("prompt",), takes=("context",))
FILL_MASK = Use(lambda request: _each(Compiled(request), _masks), needs=("prompt",))
EMBEDDINGS = Use(_embedded, needs=("prompt",), takes=("output",))
