"""Causal language models, in the form that ExecuTorch's TextLLMRunner calls."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ptec.api.model import Model, Trial
from ptec.hf import hub, reference, tokenizer
from ptec.hf.state.storage import checked_kind
from ptec.hf.tasks import texts
from ptec.hf.tasks.decoder import DEFAULT_LENGTH, Decoder, constant_methods, narrow_cache, prove_state, rounding_of
from ptec.hf.tasks.task import Options, Task, length_of

CHUNK_LENGTH = 128  # A longer chunk of the prompt is no faster, and needs more memory.
_PROOF_CHUNKS = (3, 1, 8)


def _trials(decoder: Decoder, *lengths: int) -> Iterator[Trial]:
    """Chunks of one random text. The reference is transformers' own pass over all of it, with no cache."""
    ends = sorted({min(end, decoder.cache.max_length) for end in itertools.accumulate(lengths)})
    vocabulary = decoder.model.config.get_text_config().vocab_size
    tokens = torch.randint(vocabulary, (1, ends[-1]), generator=torch.Generator().manual_seed(0))
    logits = decoder.model(input_ids=tokens, use_cache=False, return_dict=True).logits
    for start, end in itertools.pairwise([0, *ends]):
        inputs = tokens[:, start:end].clone(), torch.tensor([start])
        yield Trial("forward", inputs, [decoder.padded(logits[:, end - 1].clone())])


def _auto_class(config: Any, architecture: str) -> str | None:
    if getattr(config, "is_encoder_decoder", False):
        return None
    known = hub.require("transformers.models.auto.modeling_auto").MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    usual = known.get(config.model_type)
    has_text_part = usual and architecture.endswith("ForConditionalGeneration")  # It can also see images.
    is_causal = has_text_part or architecture == usual or architecture.endswith(("ForCausalLM", "LMHeadModel"))
    return "AutoModelForCausalLM" if is_causal else None


def _build(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    cache = checked_kind(options.cache)
    original = checkpoint.model(auto_class)
    length = length_of(checkpoint.name, original, options.max_length, DEFAULT_LENGTH)
    loaded, chunk = checkpoint.tokenizer(), min(CHUNK_LENGTH, length)
    decoder = Decoder(original, length, chunk, loaded).eval()
    proof = list(_trials(decoder, *_PROOF_CHUNKS))
    prove_state(checkpoint.name, decoder, proof)
    narrow_cache(checkpoint.name, decoder, proof, cache)
    program = decoder.exported(torch.zeros(1, min(chunk, 5), dtype=torch.long))
    model = Model(program, constant_methods(decoder, loaded))
    model._trials = lambda recipe: _trials(reference.quantized(decoder, recipe), 1, 1, chunk, 1, 37, 1)
    model._rounding = rounding_of(cache)
    texts.attach(model, original, loaded, chunk, length)
    tokenizer.attach(model, checkpoint.name, loaded, has_runner=True)
    return model


TASK = Task("language", _auto_class, _build, "ForCausalLM", options=("max_length", "cache"))
