"""Text encoders, bare or with a head."""

from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from ptec.api.model import Model
from ptec.hf import hub, tokenizer
from ptec.hf.tasks.encoder import Encoder
from ptec.hf.tasks.task import Options, Task, length_of

_DEFAULT_LENGTH = 512
_MOST_TEXTS = 8
_PAIR_HEADS = ("ForSequenceClassification", "ForQuestionAnswering")
_HEADS = (*_PAIR_HEADS, "ForTokenClassification")
_BARE = ("Model", "ForMaskedLM", "ForPreTraining")  # A masked language model is published to be used without its head.


class _TextEncoder(Encoder):
    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> list[Tensor]:
        return self.run(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)


def _auto_class(config: Any, architecture: str) -> str | None:
    head = next((head for head in _HEADS if architecture.endswith(head)), "")
    if getattr(config, "is_encoder_decoder", False) or not (head or architecture.endswith(_BARE)):
        return None
    registry = hub.require("transformers.models.auto.modeling_auto")
    text_models = {*registry.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *registry.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    auto_class = f"AutoModel{head}"
    is_remote = auto_class in getattr(config, "auto_map", {})
    return auto_class if is_remote or config.model_type in text_models else None


def _exported(model: Any, max_length: int) -> Model:
    config, random = model.config.get_text_config(), torch.Generator().manual_seed(0)
    takes_pairs = type(model).__name__.endswith(_PAIR_HEADS) and getattr(config, "type_vocab_size", 0) > 1

    def call(batch: int, length: int) -> tuple[Tensor, ...]:
        tokens = torch.randint(config.vocab_size, (batch, length), generator=random)
        kept = torch.linspace(length, (length + 1) // 2, batch).long()[:, None]
        mask, second = (torch.arange(length) < kept).long(), (torch.arange(length) > kept // 2).long()
        return (tokens, mask, second) if takes_pairs else (tokens, mask)

    calls = [call(2, min(9, max_length)), call(1, 1), call(_MOST_TEXTS, min(37, max_length)), call(1, max_length)]
    dims = {0: Dim("batch", min=1, max=_MOST_TEXTS), 1: Dim("tokens", min=1, max=max_length)}
    return _TextEncoder(model).exported(calls, (dims,) * len(calls[0]))


def _build(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original = checkpoint.model(auto_class)
    length = length_of(checkpoint.name, original, options.max_length, _DEFAULT_LENGTH)
    loaded = checkpoint.tokenizer()
    model = _exported(original, length)
    tokenizer.attach(model, checkpoint.name, loaded, has_runner=False)
    return model


TASK = Task("text", _auto_class, _build, "Model")
