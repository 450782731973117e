"""What a decoder keeps from token to token, in the form of one of transformers' caches.

Runners give each method memory of its own, so the encoder cannot leave the keys and values of its output for the
decoder. The decoder computes them at position 0, and only reads them after that.
"""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput


def logits(model: Any, tokens: Tensor, encoded: Tensor, cache: Any = None) -> Tensor:
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    outputs = BaseModelOutput(last_hidden_state=encoded)
    outputs.attention_mask = None  # Some encoders pass on the mask of their shortened input.
    result: Tensor = model(
        decoder_input_ids=tokens,
        encoder_outputs=outputs,
        use_cache=cache is not None,
        return_dict=True,
        **{keyword: cache},
    ).logits
    return result


class _Projection(NamedTuple):
    """The linear layer that makes one layer's keys or values from the encoder's output."""

    name: str
    heads: int
    width: int


def _by_head(rows: Tensor, heads: int, width: int) -> Tensor:
    return rows.reshape(rows.shape[0], heads, width).transpose(0, 1)


def _probe(model: Any, token: Tensor, encoded: Tensor) -> tuple[Any, dict[str, Tensor]]:
    """transformers' own cache after one step, and the result of each linear layer that took the encoder's output."""
    projected: dict[str, Tensor] = {}
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}

    def note(layer: Any, inputs: Any, result: Tensor) -> None:
        if inputs[0].shape == encoded.shape and inputs[0].equal(encoded):
            projected[names[layer]] = result[0]

    hooks = [layer.register_forward_hook(note) for layer in names]
    try:
        logits(model, token, encoded, cache := EncoderDecoderCache(DynamicCache(), DynamicCache()))
    finally:
        for hook in hooks:
            hook.remove()
    return cache, projected


def _projection(kept: Tensor, projected: dict[str, Tensor]) -> _Projection:
    _, heads, _, width = kept.shape
    for name, rows in projected.items():
        if rows.numel() == kept.numel() and _by_head(rows, heads, width).equal(kept[0]):
            del projected[name]
            return _Projection(name, heads, width)
    raise NotImplementedError("its keys of the encoder's output are not those of a linear layer")


class _Growing(DynamicLayer):  # type: ignore[misc]
    """A layer's own keys and values during one step."""

    def __init__(self, buffers: list[Tensor], position: Tensor, start: Any) -> None:
        super().__init__()
        self._buffers, self._position, self._start = buffers, position, start

    def get_seq_length(self) -> Any:
        return self._start

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        pairs = zip(self._buffers, (keys, values), strict=True)
        return tuple(kept.index_copy_(2, self._position, new).narrow(2, 0, self._start + 1) for kept, new in pairs)


class _Fixed(DynamicLayer):  # type: ignore[misc]
    """A layer's keys and values of the encoder's output."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True


class State(nn.Module):
    def __init__(self, model: Any, token: Tensor, encoded: Tensor, max_length: int, max_encoded: int) -> None:
        """`token` and `encoded` are examples, with which the model shows what it keeps."""
        super().__init__()
        cache, projected = _probe(model, token, encoded)
        self.max_length, self.projections = max_length, []
        for kept in (x for layer in cache.self_attention_cache.layers for x in (layer.keys, layer.values)):
            self._add("own", 1, kept.shape[1], max_length, kept.shape[3])
        for kept in (x for layer in cache.cross_attention_cache.layers for x in (layer.keys, layer.values)):
            self.projections.append(projection := _projection(kept, projected))
            # Heads lie end to end, so that a shorter input fills the start, which costs nothing to slice.
            self._add("cross", projection.heads * max_encoded, projection.width)

    def _kept(self, kind: str) -> list[Tensor]:
        return [buffer for name, buffer in self.named_buffers() if name.startswith(kind)]

    def _add(self, kind: str, *shape: int) -> None:
        self.register_buffer(f"{kind}_{len(self._kept(kind))}", torch.from_numpy(np.zeros(shape, np.float32)))

    def _cross(self, model: Any, encoded: Tensor, position: Tensor) -> list[Tensor]:
        length = encoded.shape[1]
        count: Any = ((position == 0) * length).item()  # Of the rows to project now: all of them, or none.
        torch._check(count >= 0)
        torch._check(count <= length)
        fresh, results = encoded[0].narrow(0, 0, count), []
        for (name, heads, width), kept in zip(self.projections, self._kept("cross"), strict=True):
            rows = _by_head(model.get_submodule(name)(fresh), heads, width).reshape(heads * count, width)
            kept.index_copy_(0, torch.arange(heads * count), rows)
            results.append(kept.narrow(0, 0, heads * length).view(1, heads, length, width))
        return results

    def cache(self, model: Any, encoded: Tensor, position: Tensor) -> Any:
        """For the step that takes the token at `position`."""
        start = position.item()
        torch._check(start >= 0)
        torch._check(start < self.max_length)
        own, cross = self._kept("own"), self._cross(model, encoded, position)
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        cache.self_attention_cache.layers = [
            _Growing(own[at : at + 2], position, start) for at in range(0, len(own), 2)
        ]
        cache.cross_attention_cache.layers = [_Fixed(*cross[at : at + 2]) for at in range(0, len(cross), 2)]
        cache.is_updated = dict.fromkeys(range(len(cross) // 2), True)
        return cache
