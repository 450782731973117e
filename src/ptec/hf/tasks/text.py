"""Text encoders, bare or with a head."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptec.api.model import Model
from ptec.errors import PtecWarning, ShapeError
from ptec.hf import fetching, hub, metadata, tokenizer
from ptec.hf.tasks.encoder import Call, Encoder, axes, label_constants, token_ids
from ptec.hf.tasks.task import Options, Task, length_of

DEFAULT_LENGTH = 512
MOST_TEXTS = 8
OPTIONS = ("max_length", "max_batch")
_HEADS = {"ForSequenceClassification": "sequence", "ForQuestionAnswering": "answer", "ForTokenClassification": "tokens"}
_BARE = ("Model", "ForMaskedLM", "ForPreTraining")  # A masked language model is published to be used without its head.


class _TextEncoder(Encoder):
    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> list[Tensor]:
        return self.run(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)


class _ClassifierAtEnd(Encoder):
    """BART and T5 classify the last end token. transformers finds it by a selection whose size depends on the data."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        shifted = (
            {"decoder_input_ids": self.model._shift_right(input_ids)} if hasattr(self.model, "_shift_right") else {}
        )
        hidden = self.model.base_model(input_ids, attention_mask=attention_mask, use_cache=False, **shifted)[0]
        is_end = input_ids == self.model.config.eos_token_id
        torch._assert_async(is_end.any(1).all(), "Each text must have an end token")
        return [self.model.classification_head(at_last(hidden, is_end))]

    def wanted(self, *call: Tensor) -> list[Tensor]:
        return self.run(input_ids=call[0], attention_mask=call[1])


def at_last(hidden: Tensor, marked: Tensor) -> Tensor:
    """Each text's state at the last token that is marked."""
    last = (marked * torch.arange(marked.shape[1])).argmax(1)
    return hidden[torch.arange(hidden.shape[0]), last]


def random_texts(config: Any, max_length: int, max_batch: int, end: int | None = None) -> list[Call]:
    """Tokens, masks and the marks of a second text, at the sizes that are tried. With `end`, each text ends in that."""
    random = torch.Generator().manual_seed(0)

    def call(batch: int, length: int) -> Call:
        tokens = torch.randint(config.vocab_size, (batch, length), generator=random)
        kept, positions = torch.linspace(length, (length + 1) // 2, batch).long()[:, None], torch.arange(length)
        if end is not None:
            tokens = torch.where(positions == kept - 1, end, tokens.where(tokens != end, abs(end - 1)))
        return tokens, (positions < kept).long(), (positions > kept // 2).long()

    sizes = (min(2, max_batch), min(9, max_length)), (1, 1), (max_batch, min(37, max_length)), (1, max_length)
    return [call(*size) for size in sizes]


def _ignores_padding(encoder: Encoder, call: Call, pad: int) -> bool:
    """`call` has tokens, their mask, and perhaps their types. Its last text is tried with and without its padding."""
    tokens, mask, *types = (x[-1:] for x in call)
    alone = encoder(*(x[:, : int(mask.sum())] for x in (tokens, mask, *types)))
    padded = encoder(tokens.where(mask == 1, pad), mask, *(x * mask for x in types))
    return all(
        torch.allclose(got[:, : want.shape[1]], want, rtol=0, atol=1e-3 * want.abs().max().item())
        for got, want in zip(padded, alone, strict=True)
    )


def _pad_constant(encoder: Encoder, name: str, loaded: Any, call: Call) -> dict[str, int]:
    """A decoder with a head finds a text's end by its configuration's padding, which may not be the tokenizer's."""
    config = encoder.model.config.get_text_config()
    named = (getattr(holder, "pad_token_id", None) for holder in (loaded, config))
    pads = [pad for pad in dict.fromkeys(named) if pad is not None and 0 <= pad < config.vocab_size]
    for pad in pads:
        if _ignores_padding(encoder, call, pad):
            return {metadata.PAD: pad}
    if pads:
        advice = "Put only texts of the same length in one call."
        warnings.warn(f"Padding changes the results of {name}, despite the mask. {advice}", PtecWarning, stacklevel=2)
    return {}


def exported(encoder: Encoder, name: str, loaded: Any, calls: list[Call]) -> Model:
    """`encoder` takes batches of tokens, and tensors of the same shape, up to the sizes in `calls`."""
    max_batch, max_length = (max(call[0].shape[axis] for call in calls) for axis in (0, 1))
    min_length = min(call[0].shape[1] for call in calls)
    model = encoder.exported(calls, (axes(batch=(1, max_batch), tokens=(min_length, max_length)),) * len(calls[0]))
    model.constants |= {
        metadata.CHUNK_LENGTH: max_length,
        metadata.MAX_BATCH: max_batch,
        **tokenizer.special_ids(loaded),
    }
    if max_batch > 1 and len(calls[0]) > 1:
        model.constants |= _pad_constant(encoder, name, loaded, calls[0])
    tokenizer.attach(model, name, loaded, has_runner=False)

    def calls_for(path: Path) -> Iterator[tuple[str, Call]]:
        for ids in token_ids(loaded, path, max_length):
            ids = torch.nn.functional.pad(ids, (0, max(0, min_length - ids.shape[1])), value=loaded.pad_token_id)
            yield encoder.method, (ids, torch.ones_like(ids), torch.zeros_like(ids))[: len(calls[0])]

    model._calls_for = calls_for
    return model


def is_text_model(config: Any, auto_class: str) -> bool:
    registry = hub.require("transformers.models.auto.modeling_auto")
    text_models = {*registry.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *registry.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    return auto_class in getattr(config, "auto_map", {}) or config.model_type in text_models


def _auto_class(config: Any, architecture: str) -> str | None:
    head = next((head for head in _HEADS if architecture.endswith(head)), "")
    if getattr(config, "is_encoder_decoder", False):
        return f"AutoModel{head}" if _HEADS.get(head) == "sequence" else None
    is_encoder = head or architecture.endswith(_BARE)
    return f"AutoModel{head}" if is_encoder and is_text_model(config, f"AutoModel{head}") else None


def _most_texts(name: str, model: Any, asked: int | None) -> int:
    """A decoder with a head needs a padding token to find where each text of a batch ends."""
    if getattr(model.config.get_text_config(), "pad_token_id", 0) is None:
        try:
            model(input_ids=torch.ones(2, 2, dtype=torch.long))
        except ValueError as error:
            if (asked or 1) == 1:
                return 1
            advice = "Set pad_token_id in its config.json, or leave out --max-batch."
            raise ShapeError(f"{name} takes one text at a time. {advice}") from error
    return asked or MOST_TEXTS


def _build(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original = checkpoint.model(auto_class)
    config, head = original.config.get_text_config(), _HEADS.get(auto_class.removeprefix("AutoModel"), "none")
    length = length_of(checkpoint.name, original, options.max_length, DEFAULT_LENGTH)
    has_decoder = getattr(original.config, "is_encoder_decoder", False)
    batch, loaded = _most_texts(checkpoint.name, original, options.max_batch), checkpoint.any_tokenizer()
    calls = random_texts(config, length, batch, config.eos_token_id if has_decoder else None)
    if head not in ("sequence", "answer") or getattr(config, "type_vocab_size", 0) < 2:
        calls = [call[:2] for call in calls]
    encoder = _ClassifierAtEnd(original) if has_decoder else _TextEncoder(original)
    model = exported(encoder, checkpoint.name, loaded, calls)
    model.constants[metadata.HEAD] = head
    if len(calls[0]) == 3 and loaded is not None and "token_type_ids" not in loaded.model_input_names:
        model.constants[metadata.USES_TOKEN_TYPES] = False
    if head in ("sequence", "tokens"):
        model.constants |= label_constants(original.config)
        model._scores = "labels"
    return model


def _build_fill_mask(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original = checkpoint.model(auto_class)
    length = length_of(checkpoint.name, original, options.max_length, DEFAULT_LENGTH)
    calls = random_texts(original.config, length, options.max_batch or MOST_TEXTS)
    model = exported(_TextEncoder(original), checkpoint.name, checkpoint.any_tokenizer(), [call[:2] for call in calls])
    model._scores = "tokens"
    return model


def _remark(checkpoint: hub.Checkpoint) -> str | None:
    try:
        is_pooled = checkpoint.file("modules.json") and not checkpoint.config.architectures[0].endswith(tuple(_HEADS))
    except fetching.NoAnswerError:  # The program does not depend on it.
        return None
    advice = "For one vector a text, pooled as its modules.json says, pass --task embeddings."
    return f"{checkpoint.name} is compiled to give a vector for each token. {advice}" if is_pooled else None


TASK = Task("text", _auto_class, _build, "Model", OPTIONS, remark=_remark)
FILL_MASK = Task(
    "fill-mask",
    lambda _config, architecture: "AutoModelForMaskedLM" if architecture.endswith("ForMaskedLM") else None,
    _build_fill_mask,
    "ForMaskedLM",
    OPTIONS,
    only_if_named=True,
)
