"""Attention over a cache of keys and values, plugged into transformers' attention and mask interfaces.

Each head has its own buffer of [positions, width]. The filled part is then the start of the buffer, which costs nothing
to slice and is already laid out as the matrix products want it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_IMPLEMENTATION = "ptec_cached"


class _Visibility(NamedTuple):
    """Goes through the model in place of a mask, which cannot be made before the cache is known."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # Of batch, head, query position and key position.
    window: int | None


class _View(NamedTuple):
    """One step's use of the buffers, shared by layers of the same kind."""

    rows: int
    written: Tensor
    filled: Any
    bias: Tensor


class Cache(torch.nn.Module):
    """The buffers, each made when it is first asked for. So the model must run once before it is exported."""

    def __init__(self, max_length: int, chunk_length: int) -> None:
        super().__init__()
        self.max_length, self.chunk_length = max_length, chunk_length

    def rows(self, window: int | None) -> int:
        """A layer with a sliding window keeps, in a ring, only what the first token of a chunk can still see."""
        return min(self.max_length, window + self.chunk_length - 1) if window else self.max_length

    def buffer(self, name: str, rows: int, width: int) -> Tensor:
        if not hasattr(self, name):
            # NumPy's zeros take no memory until they are written, and a cache may be as large as the weights.
            self.register_buffer(name, torch.from_numpy(np.zeros((rows, width), np.float32)))
        buffer: Tensor = getattr(self, name)
        return buffer

    def clear(self, rows: int) -> None:
        for buffer in self.buffers():
            buffer[:rows] = 0


def _size(size: Tensor, most: int) -> Any:
    number = size.item()
    torch._check(number >= 1)
    torch._check(number <= most)
    return number


class Step:
    """One call of the model, on `length` tokens from the position `start`."""

    def __init__(self, cache: Cache, start: Tensor, length: int) -> None:
        self.positions = torch.arange(length) + start
        self.layers = 0
        self._cache, self._length, self._end = cache, length, start + length
        self._views: dict[tuple[_Visibility, int], _View] = {}
        torch._check(start.item() >= 0)
        self._filled = _size(self._end, cache.max_length)

    def _view(self, visibility: _Visibility, group: int) -> _View:
        rows = self._cache.rows(visibility.window)
        if rows == self._cache.max_length:
            written, filled = self.positions, self._filled
            held = torch.arange(filled)
        else:
            written, filled = self.positions % rows, _size(self._end.clamp(max=rows), rows)
            held = self._end - 1 - (self._end - 1 - torch.arange(filled)) % rows
        first = self.positions.new_zeros(())
        bias = torch.where(visibility.allows(first, first, self.positions[:, None], held), 0.0, -torch.inf)
        return _View(rows, written, filled, bias[:, None].expand(-1, group, -1).flatten(0, 1))

    def _remember(self, name: str, new: Tensor, view: _View) -> Tensor:
        buffer = self._cache.buffer(name, view.rows, new.shape[-1])
        return buffer.index_copy_(0, view.written, new).narrow(0, 0, view.filled)[None]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, visibility: _Visibility, scale: float, cap: float | None
    ) -> Tensor:
        """Takes [1, heads, tokens, width] and gives [1, tokens, heads, width]."""
        layer, self.layers = self.layers, self.layers + 1
        heads, group = key.shape[1], query.shape[1] // key.shape[1]
        if (visibility, group) not in self._views:
            self._views[visibility, group] = self._view(visibility, group)
        view = self._views[visibility, group]
        queries, keys, values = (
            x.transpose(1, 2).reshape(self._length, -1).chunk(heads, 1)
            for x in (query * (scale / (cap or 1)), key, value)
        )
        results = []
        for head, q in enumerate(queries):
            k = self._remember(f"keys_{layer}_{head}", keys[head], view)
            v = self._remember(f"values_{layer}_{head}", values[head], view)
            # Queries that share their keys are rows of one product, so that the cache is read once.
            scores = q.reshape(1, -1, k.shape[2]) @ k.mT
            weights = ((scores.tanh() * cap if cap else scores) + view.bias).softmax(-1)
            results.append((weights @ v).reshape(self._length, -1))
        return torch.cat(results, 1).reshape(1, self._length, -1, value.shape[3])


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Visibility:
    return _Visibility(mask_function, local_size)


def _attention(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Visibility,
    *,
    ptec_step: Step,
    **rest: Any,
) -> tuple[Tensor, None]:
    if rest.get("s_aux") is not None:
        raise NotImplementedError("attention sinks")
    scale = rest.get("scaling") or query.shape[-1] ** -0.5
    return ptec_step.attend(query, key, value, attention_mask, scale, rest.get("softcap")), None


@contextmanager
def cached_attention(model: Any) -> Iterator[None]:
    """Within this, the model takes a `Step` as its argument `ptec_step`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    model.set_attn_implementation(_IMPLEMENTATION)
    try:
        yield
    finally:
        model.set_attn_implementation("eager")
