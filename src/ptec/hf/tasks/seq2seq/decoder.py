"""The method `text_decoder`, as ExecuTorch's speech runner calls it."""

import copy
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ptec import frontend
from ptec.api.model import Model, Trial
from ptec.hf import hub, metadata, reference
from ptec.hf.tasks.encoder import Call, axes
from ptec.hf.tasks.seq2seq import state
from ptec.hf.tasks.seq2seq.steering import steering
from ptec.hf.tasks.task import refusal

METHOD = "text_decoder"
_PROOF_STEPS = 3
_TRIED_STEPS = 20  # For the first input. T5 groups the distances from 16 on.
# They depend on all the tokens so far, so the decoder's caller applies them.
_CALLERS_SETTINGS = (
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "repetition_penalty",
    "bad_words_ids",
    "forced_eos_token_id",
)


class Decoder(nn.Module):
    def __init__(self, model: Any, encoded: Tensor, max_length: int, max_encoded: int) -> None:
        super().__init__()
        settings, token = model.generation_config, torch.tensor([[0]])
        starts = (
            settings.decoder_start_token_id,
            getattr(model.config, "decoder_start_token_id", None),
            settings.bos_token_id,
        )
        self.model, self.start = model, next((start for start in starts if start is not None), 0)
        self.ends = [end] if isinstance(end := settings.eos_token_id, int) else list(end or ())
        self.size = state.logits(model, token, encoded).shape[-1]
        self.state = state.State(model, token, encoded, max_length, max_encoded)
        self.steering = steering(settings, self.size)

    def forward(self, token: Tensor, encoded: Tensor, position: Tensor) -> Tensor:
        logits = state.logits(self.model, token, encoded, self.state.cache(self.model, encoded, position))
        steered: Tensor = self.steering(logits, token, position)
        return steered

    def trials(self, encoded: Tensor, steps: int) -> Iterator[Trial]:
        """A random text. The reference is transformers' own pass over all of it, with no cache."""
        random = torch.Generator().manual_seed(encoded.shape[1])
        tokens = torch.randint(self.size, (1, min(steps, self.state.max_length)), generator=random)
        tokens[0, 0] = self.start
        if (padding := getattr(self.model.config, "pad_token_id", None)) is not None:  # Some give it no position.
            tokens[0, 1:][tokens[0, 1:] == padding] = abs(padding - 1)
        logits = state.logits(self.model, tokens, encoded)
        for at in range(tokens.shape[1]):
            token, position = tokens[:, at : at + 1].clone(), torch.tensor([at])
            yield Trial(METHOD, (token, encoded, position), [self.steering(logits[:, at : at + 1], token, position)])

    def greedy_calls(self, encoded: Tensor) -> Iterator[tuple[str, Call]]:
        # With state of its own, since the exported program shares these buffers, and a file stores no zeros.
        own, token = copy.deepcopy(self, {id(self.model): self.model}), self.start
        for at in range(self.state.max_length):
            call = torch.tensor([[token]]), encoded, torch.tensor([at])
            token = int(own(*call).argmax())
            yield METHOD, call
            if token in self.ends:
                return


def proved(name: str, model: Any, examples: list[Tensor], max_length: int, max_encoded: int) -> Decoder:
    """Refuses a model that gives other results with its state than without, for one input after another."""
    model.set_attn_implementation("eager")  # One query gains nothing from another.
    try:
        decoder = Decoder(model, examples[0], max_length, max_encoded).eval()
        trials = [trial for encoded in examples for trial in decoder.trials(encoded, _PROOF_STEPS)]
        pairs = [(decoder(*call), want) for _, call, [want] in trials]
    except Exception as error:  # The model's own code may do anything with the cache.
        raise refusal(name, f"does not work with a cache of keys and values ({hub.first_line(error)})") from error
    for got, want in pairs:
        if not torch.allclose(got, want, rtol=0, atol=1e-3 * want.nan_to_num(0, 0, 0).abs().max().item()):
            raise refusal(name, "gives other results with a cache of keys and values than without")
    return decoder


def exported(decoder: Decoder, examples: list[Tensor], lengths: tuple[int, int]) -> Model:
    """`examples` are outputs of the encoder, whose least and largest lengths are `lengths`."""
    for buffer in decoder.state.buffers():
        buffer.zero_()
    example = torch.tensor([[decoder.start]]), examples[0], torch.tensor([0])
    dims = None, axes(batch=(1, 1), encoded=lengths), None
    settings = {name: getattr(decoder.model.generation_config, name, None) for name in _CALLERS_SETTINGS}
    constants = {
        metadata.DECODER_START: decoder.start,
        metadata.MAX_LENGTH: decoder.state.max_length,
        metadata.VOCABULARY: decoder.size,
        metadata.GENERATION: json.dumps({name: value for name, value in settings.items() if value}),
        **({metadata.EOS: decoder.ends} if decoder.ends else {}),
    }
    untimed = getattr(decoder.model.generation_config, "no_timestamps_token_id", None)
    if untimed is not None and untimed + 1 < decoder.size and decoder.ends:
        constants[metadata.NO_TIMESTAMPS] = untimed
    model = Model({METHOD: frontend.export(decoder, example, dynamic_shapes=dims)}, constants)

    def trials(recipe: Any) -> Iterator[Trial]:
        eager = reference.quantized(decoder, recipe)
        for at, encoded in enumerate(examples):
            yield from eager.trials(encoded, _PROOF_STEPS if at else _TRIED_STEPS)

    model._trials = trials
    return model
