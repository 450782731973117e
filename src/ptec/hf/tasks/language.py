"""Causal language models, in the form that ExecuTorch's TextLLMRunner calls."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from ptec import frontend
from ptec.api.model import Model, Trial
from ptec.hf import hub, metadata, reference, tokenizer
from ptec.hf.state.attention import Cache, Step, cached_attention
from ptec.hf.tasks.task import Options, Task, length_of, refusal

CHUNK_LENGTH = 128  # A longer chunk of the prompt is no faster, and needs more memory.
_DEFAULT_LENGTH = 2048
_PROOF_CHUNKS = (3, 1, 2)


class _Decoder(torch.nn.Module):
    def __init__(self, model: Any, max_length: int, tokenizer_size: int) -> None:
        super().__init__()
        self.model = model
        self.cache = Cache(max_length, min(CHUNK_LENGTH, max_length))
        self.tokenizer_size = tokenizer_size

    def _padded(self, logits: Tensor) -> Tensor:
        """The runner reads a logit for each of the tokenizer's tokens, even those that the model does not have."""
        lacking = self.tokenizer_size - logits.shape[-1]
        return torch.nn.functional.pad(logits, (0, lacking), value=-torch.inf) if lacking > 0 else logits

    def forward(self, tokens: Tensor, start_pos: Tensor) -> Tensor:
        step = Step(self.cache, start_pos, tokens.shape[1])
        result = self.model(
            input_ids=tokens,
            position_ids=step.positions[None],
            attention_mask=torch.ones_like(tokens),  # Or transformers searches the positions for packed sequences.
            use_cache=False,
            logits_to_keep=1,
            return_dict=True,
            ptec_step=step,
        )
        if step.layers < self.model.config.get_text_config().num_hidden_layers:
            raise NotImplementedError("not all of its layers use transformers' attention interface")
        return self._padded(result.logits[:, -1])

    def trials(self, *lengths: int) -> Iterator[Trial]:
        """Chunks of one random text. The reference is transformers' own pass over all of it, with no cache."""
        ends = sorted({min(end, self.cache.max_length) for end in itertools.accumulate(lengths)})
        vocabulary = self.model.config.get_text_config().vocab_size
        tokens = torch.randint(vocabulary, (1, ends[-1]), generator=torch.Generator().manual_seed(0))
        logits = self.model(input_ids=tokens, use_cache=False, return_dict=True).logits
        for start, end in itertools.pairwise([0, *ends]):
            inputs = tokens[:, start:end].clone(), torch.tensor([start])
            yield Trial("forward", inputs, [self._padded(logits[:, end - 1].clone())])


def _prove_cache(name: str, decoder: _Decoder) -> None:
    """Refuses a model that carries more than keys and values from token to token, or that looks ahead."""
    trials = list(decoder.trials(*_PROOF_CHUNKS))
    try:
        with cached_attention(decoder.model):
            pairs = [(decoder(*call), want) for _, call, [want] in trials]
    except Exception as error:  # The model's own code may do anything with the mask.
        raise refusal(name, f"does not work with a cache of keys and values ({hub.first_line(error)})") from error
    decoder.cache.clear(sum(_PROOF_CHUNKS))
    for got, want in pairs:
        if not torch.allclose(got, want, rtol=0, atol=1e-3 * want.nan_to_num(0, 0, 0).abs().max().item()):
            raise refusal(name, "gives other results with a cache of keys and values than without")


def _fix_frequencies(model: Any) -> None:
    """Dynamic rotary embeddings branch on the position, but change only past the length that we allow."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            module.rope_type = "default"


def _token_ids(kind: str, *holders: Any) -> list[int]:
    found = (getattr(holder, f"{kind}_token_id", None) for holder in holders)
    ids = itertools.chain.from_iterable(x if isinstance(x, list | tuple) else [x] for x in found if x is not None)
    return list(dict.fromkeys(ids))


def _constant_methods(decoder: _Decoder, tokenizer: Any) -> dict[str, Any]:
    config = decoder.model.config.get_text_config()
    holders = (getattr(decoder.model, "generation_config", None), config, tokenizer)
    methods: dict[str, Any] = {
        metadata.CHUNK_LENGTH: decoder.cache.chunk_length,
        metadata.MAX_LENGTH: decoder.cache.max_length,
        metadata.VOCABULARY: max(config.vocab_size, decoder.tokenizer_size),
        metadata.CACHED: True,
        metadata.DYNAMIC: True,
    }
    if bos := _token_ids("bos", *holders):
        methods[metadata.BOS] = bos[0]
    if eos := _token_ids("eos", *holders):
        methods[metadata.EOS] = eos
    template = getattr(tokenizer, "chat_template", None)
    if template := template.get("default") if isinstance(template, dict) else template:
        # Swift aborts on a None, and Java throws.
        methods[metadata.CHAT_TEMPLATE] = [template, tokenizer.bos_token or "", tokenizer.eos_token or ""]
    return methods


def _auto_class(config: Any, architecture: str) -> str | None:
    if getattr(config, "is_encoder_decoder", False):
        return None
    # This may have another ending, if it can also see images. We then take the text.
    usual = hub.require("transformers.models.auto.modeling_auto").MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(
        config.model_type
    )
    is_causal = architecture == usual or architecture.endswith(("ForCausalLM", "LMHeadModel"))
    return "AutoModelForCausalLM" if is_causal else None


def _build(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original = checkpoint.model(auto_class)
    length = length_of(checkpoint.name, original, options.max_length, _DEFAULT_LENGTH)
    loaded = checkpoint.tokenizer()
    _fix_frequencies(original)
    decoder = _Decoder(original, length, 0 if loaded is None else len(loaded)).eval()
    _prove_cache(checkpoint.name, decoder)
    chunk = decoder.cache.chunk_length
    example = torch.zeros(1, min(chunk, 5), dtype=torch.long), torch.tensor([0])
    with cached_attention(original):
        program = frontend.export(decoder, example, dynamic_shapes=({1: Dim("tokens", min=1, max=chunk)}, None))
    model = Model(program, _constant_methods(decoder, loaded))
    model._trials = lambda recipe: reference.quantized(decoder, recipe).trials(1, 1, chunk, 1, 37, 1)
    tokenizer.attach(model, checkpoint.name, loaded, has_runner=True)
    return model


TASK = Task("language", _auto_class, _build, "ForCausalLM")
