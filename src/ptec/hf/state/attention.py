"""Attention over a cache of keys and values, plugged into transformers' attention and mask interfaces."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ptec.hf.state.step import CURRENT, Step, bounded

_IMPLEMENTATION = "ptec_cached"
_LARGEST_CODE = 127
# Arguments so named may first matter on a longer text than the proof has, as a choice of the best 2,048 keys does.
_CHANGE_SCORES = ("bias", "indices")


@dataclass(frozen=True)
class _Visibility:
    """Goes through the model in place of a mask, which cannot be made before the cache is known."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # Of batch, head, query position and key position.
    window: int | None

    def __getitem__(self, _: Any) -> "_Visibility":
        """A model may keep only its last queries, once no later layer makes keys. Their number says as much."""
        return self


class _View(NamedTuple):
    """One step's use of the buffers, shared by layers of the same kind."""

    rows: int
    written: Tensor
    bias: Tensor


class _Stored(NamedTuple):
    """Keys or values, with a buffer for each head."""

    heads: list[Tensor]
    scales: list[Tensor]
    source: Tensor  # Held so that its `id` stays its own.


def _view(step: Step, visibility: _Visibility) -> _View:
    rows = step.cache.rows(visibility.window)
    if rows == step.cache.max_length:
        written, held = step.positions, torch.arange(step.filled)
    else:
        written, last = step.positions % rows, step.end - 1
        held = last - (last - torch.arange(bounded(step.end.clamp(max=rows), rows))) % rows
    first = step.positions.new_zeros(1, 1)
    allowed = visibility.allows(first, first, step.positions[:, None], held)
    return _View(rows, written, torch.where(allowed, 0.0, -torch.inf))


def _write(step: Step, name: str, new: Tensor, view: _View, dtype: str) -> list[Tensor]:
    _, count, _, width = new.shape
    heads = [step.cache.buffer(f"{name}_{head}", view.rows, width, dtype=dtype) for head in range(count)]
    torch.ops.ptec.remember_(heads, view.written, new)
    return heads


def _store(step: Step, name: str, source: Tensor, view: _View) -> _Stored:
    kind = step.cache.kind
    if kind != "int8":
        return _Stored(_write(step, name, source, view, kind), [], source)
    scales = source.abs().amax(-1, keepdim=True).clamp(min=1e-30) / _LARGEST_CODE
    heads = _write(step, name, (source / scales).round(), view, kind)
    return _Stored(heads, _write(step, f"{name}_scales", scales, view, "float32"), source)


def _stored(step: Step, kind: str, source: Tensor, view: _View) -> _Stored:
    """A layer that is handed the keys of an earlier one reads that layer's buffers."""
    identity = id(source), view.rows
    if identity not in step.shared:
        step.shared[identity] = _store(step, step.next_name(kind), source, view)
    stored: _Stored = step.shared[identity]
    return stored


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Visibility:
    return _Visibility(mask_function, local_size)


def _attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Visibility, **rest: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and gives [1, tokens, heads, width]."""
    step = CURRENT.get()
    if step is None or not isinstance(attention_mask, _Visibility):
        raise NotImplementedError("it makes its own attention mask")
    if unheeded := [name for name, x in rest.items() if isinstance(x, Tensor) and name.endswith(_CHANGE_SCORES)]:
        raise NotImplementedError(f"its attention takes {unheeded[0]}")
    if attention_mask not in step.shared:
        step.shared[attention_mask] = _view(step, attention_mask)
    view = step.shared[attention_mask]
    keys, values = _stored(step, "keys", key, view), _stored(step, "values", value, view)
    scale, cap = rest.get("scaling") or query.shape[-1] ** -0.5, rest.get("softcap")
    bias = view.bias if statically_known_true(query.shape[2] == key.shape[2]) else view.bias[-query.shape[2] :]
    operands = keys.heads, values.heads, keys.scales, values.scales, bias, rest.get("s_aux"), scale, cap
    return step.mixed(torch.ops.ptec.attend(query, *operands), axis=1), None


@contextmanager
def cached_attention(model: Any) -> Iterator[None]:
    """Within this, the model must be called while a `Step` is running."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    model.set_attn_implementation(_IMPLEMENTATION)
    try:
        yield
    finally:
        model.set_attn_implementation("eager")
