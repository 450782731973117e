"""A causal model that keeps state from call to call, and the proof that this changes no result."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from ptec import frontend
from ptec.api.model import Trial
from ptec.errors import PtecWarning, ShapeError
from ptec.frontend.capture.patches.shortcuts import shortcuts
from ptec.hf import hub, metadata
from ptec.hf.state.attention import cached_attention
from ptec.hf.state.recurrent import carried_recurrences
from ptec.hf.state.step import Probe, Step
from ptec.hf.state.storage import Cache
from ptec.hf.tasks.task import refusal

DEFAULT_LENGTH = 2048
_PROOF_TOLERANCE = 1e-3
_TOLERANCES = {"float16": 0.01, "int8": 0.1}  # Against transformers, which rounds no keys or values.


class Decoder(torch.nn.Module):
    """Takes a chunk of the text and its position, and gives the logits of its last token."""

    def __init__(self, model: Any, max_length: int, chunk_length: int, tokenizer: Any) -> None:
        super().__init__()
        self.model = model
        self.cache = Cache(max_length, chunk_length)
        self.tokenizer_size = 0 if tokenizer is None else len(tokenizer)
        _fix_frequencies(model)

    def arguments(self, chunk: Tensor, _step: Step) -> dict[str, Tensor]:
        """What the model is given for a chunk."""
        return {"input_ids": chunk}

    def padded(self, logits: Tensor) -> Tensor:
        """The runner reads a logit for each of the tokenizer's tokens, even those that the model does not have."""
        lacking = self.tokenizer_size - logits.shape[-1]
        return torch.nn.functional.pad(logits, (0, lacking), value=-torch.inf) if lacking > 0 else logits

    def logits(self, chunk: Tensor, step: Step) -> Tensor:
        with step.running():
            result = self.model(
                **self.arguments(chunk, step),
                position_ids=step.positions[None],
                # Or transformers searches the positions for packed sequences.
                attention_mask=torch.ones(chunk.shape[:2], dtype=torch.bool),
                use_cache=False,
                logits_to_keep=1,
                return_dict=True,
            )
        return self.padded(result.logits[:, -1])

    def forward(self, tokens: Tensor, start_pos: Tensor) -> Tensor:
        return self.logits(tokens, Step(self.cache, start_pos, tokens.shape[1]))

    @contextmanager
    def keeping_state(self) -> Iterator[None]:
        """It can be called only within this. Outside, `model` is as transformers made it."""
        with cached_attention(self.model), carried_recurrences(self.model):
            yield

    def exported(self, example: Tensor) -> ExportedProgram:
        self.cache.clear()
        length = Dim("tokens", min=1, max=self.cache.chunk_length)
        with self.keeping_state(), shortcuts():
            return frontend.export(self, (example, torch.tensor([0])), dynamic_shapes=({1: length}, None))


def _fix_frequencies(model: Any) -> None:
    """Dynamic rotary embeddings branch on the position, but change only past the length that we allow."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            module.rope_type = "default"


def _has_unknown_state(decoder: Decoder, chunk: Tensor) -> bool:
    """Whether a token reaches a later one past the layers that we know, however faintly."""
    probe = Probe(decoder.cache, torch.tensor([0]), chunk.shape[1])
    table = decoder.model.get_input_embeddings()
    with table.register_forward_hook(lambda _table, _ids, rows: probe.mixed(rows, axis=-2)):
        return bool(decoder.logits(chunk, probe).isnan().any())


def _refuse_scaling_by_count(name: str, decoder: Decoder) -> None:
    """Such a layer counts its tokens by transformers' own cache, which first shows far past where the proof looks."""
    for layer in decoder.model.modules():
        if getattr(layer, "attn_temperature_tuning", False) and decoder.cache.max_length >= layer.floor_scale:
            raise ShapeError(
                f"{name} scales its later queries in a way that a cache would change. "
                f"Give a --max-length of at most {layer.floor_scale - 1}."
            )


def _follows(decoder: Decoder, trials: Sequence[Trial], tolerance: float) -> bool:
    pairs = [(decoder(*call), want) for _, call, [want] in trials]
    return all(
        torch.allclose(got, want, rtol=0, atol=tolerance * want.nan_to_num(0, 0, 0).abs().max().item())
        for got, want in pairs
    )


def prove_state(name: str, decoder: Decoder, trials: Sequence[Trial]) -> None:
    """Refuses a model that carries more from token to token than we keep, or that looks ahead."""
    _refuse_scaling_by_count(name, decoder)
    try:
        with decoder.keeping_state():
            is_same = _follows(decoder, trials, _PROOF_TOLERANCE)
            is_unknown = _has_unknown_state(decoder, trials[0].inputs[0])
    except Exception as error:  # The model's own code may do anything with the mask.
        raise refusal(name, f"does not work with a cache of keys and values ({hub.first_line(error)})") from error
    if is_unknown:
        raise refusal(name, "mixes its tokens by neither a cache of keys and values nor a known recurrence")
    if not is_same:
        raise refusal(name, "gives other results with a cache of keys and values than without")


def narrow_cache(name: str, decoder: Decoder, trials: Sequence[Trial], kind: str) -> None:
    """A model whose keys have a few huge channels loses the others to int8, and may overflow float16."""
    if kind == decoder.cache.kind:
        return
    decoder.cache = Cache(decoder.cache.max_length, decoder.cache.chunk_length, kind)
    with decoder.keeping_state():
        is_close = _follows(decoder, trials, _TOLERANCES[kind])
    if not is_close:
        warnings.warn(
            f"A cache of {kind} changes the logits of {name} by over {_TOLERANCES[kind]:.0%} of the largest. "
            "Give a wider --cache.",
            PtecWarning,
            stacklevel=2,
        )


def rounding_of(cache: str) -> tuple[float, str] | None:
    return (_TOLERANCES[cache], f"keys and values are rounded to {cache}") if cache in _TOLERANCES else None


def _token_ids(kind: str, *holders: Any) -> list[int]:
    found = (getattr(holder, f"{kind}_token_id", None) for holder in holders)
    ids = itertools.chain.from_iterable(x if isinstance(x, list | tuple) else [x] for x in found if x is not None)
    return list(dict.fromkeys(ids))


def constant_methods(decoder: Decoder, tokenizer: Any) -> dict[str, Any]:
    config = decoder.model.config.get_text_config()
    holders = (getattr(decoder.model, "generation_config", None), config, tokenizer)
    methods: dict[str, Any] = {
        metadata.CHUNK_LENGTH: decoder.cache.chunk_length,
        metadata.MAX_LENGTH: decoder.cache.max_length,
        metadata.VOCABULARY: max(config.vocab_size, decoder.tokenizer_size),
        metadata.CACHED: True,
        metadata.DYNAMIC: True,
        metadata.CACHE: decoder.cache.kind,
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
