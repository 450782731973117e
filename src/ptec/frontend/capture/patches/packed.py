"""Packing and padding sequences in ordinary operators, with the longest length and the total as sizes from data.

PyTorch gives the packed data a wrong shape while it exports, and its padding takes only fixed lengths.
"""

import sys
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.weak import WeakIdKeyDictionary

from ptec.frontend.capture.patches.overrides import Override, overriding

# For each `batch_sizes` that `_pack` made, its first element as a size of the graph.
_BATCHES = WeakIdKeyDictionary()


def check_batch(batch: Any, data: Tensor, batch_sizes: Tensor) -> None:
    """Tells export what is known of the number of sequences, without adding to the graph."""
    if batch_sizes in _BATCHES:
        torch._check(batch == _BATCHES[batch_sizes])
    else:
        torch._check(batch >= 1)
        torch._check(batch <= data.shape[0])


def _batch_of(data: Tensor, batch_sizes: Tensor) -> Any:
    if batch_sizes in _BATCHES:
        return _BATCHES[batch_sizes]
    batch = batch_sizes[0].item()
    check_batch(batch, data, batch_sizes)
    return batch


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    steps, batch = x.shape[:2]
    torch._check(lengths.dim() == 1 and lengths.shape[0] == batch, lambda: "Each sequence needs one length.")
    torch._assert_async(((lengths > 0) & (lengths <= steps)).all(), "each length must be from 1 to the padded length")
    is_alive = torch.arange(steps)[:, None] < lengths
    batch_sizes = is_alive.sum(1)
    is_sorted = (is_alive == (torch.arange(batch) < batch_sizes[:, None])).all()
    torch._assert_async(is_sorted, "the lengths must be in decreasing order, unless enforce_sorted=False")
    longest: Any = lengths[0].item()
    torch._check(longest >= 1)
    torch._check(longest <= steps)
    data, batch_sizes = x[is_alive], batch_sizes.narrow(0, 0, longest)
    torch._check(data.shape[0] >= 1)
    _BATCHES[batch_sizes] = batch
    return data, batch_sizes


def _pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Any, total_length: Any) -> tuple[Tensor, Tensor]:
    columns, longest = torch.arange(_batch_of(data, batch_sizes)), batch_sizes.shape[0]
    if not statically_known_true(total_length == longest) and not statically_known_true(total_length <= 0):
        torch._check(total_length >= longest)
        places = torch.arange(total_length)
        batch_sizes = batch_sizes[places.clamp(max=longest - 1)] * (places < longest)
    is_alive = columns < batch_sizes[:, None]
    rows = ((batch_sizes.cumsum(0) - batch_sizes)[:, None] + columns) * is_alive
    padded = data[rows].masked_fill(~is_alive[(..., *[None] * (data.dim() - 1))], fill)
    return padded.transpose(0, 1) if batch_first else padded, is_alive.sum(0)


def _pad_each(sequences: Sequence[Tensor], batch_first: bool = False, fill: Any = 0.0, side: str = "right") -> Tensor:
    longest: Any = 0
    for sequence in sequences:
        longest = torch.sym_max(longest, sequence.shape[0])
    rows = []
    for sequence in sequences:
        lacking = longest - sequence.shape[0]
        ends = {"right": (0, lacking), "left": (lacking, 0)}[side]
        rows.append(
            nn.functional.pad(sequence.to(sequences[0].dtype), (0, 0) * (sequence.dim() - 1) + ends, value=fill)
        )
    return torch.stack(rows, 0 if batch_first else 1)


def _has_dynamic_size(sequences: Sequence[Tensor], *_: Any) -> bool:
    return any(not isinstance(size, int) for sequence in sequences for size in sequence.shape)


def _is_traced(*args: Any) -> bool:
    return any(map(is_fake, args))


class _Lengths(UserList[Any]):
    """What `tolist` gives of lengths that are about to be packed. Only another use of it fixes their number."""

    def __init__(self, items: Any = ()) -> None:
        self.source = items

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return [x.item() if isinstance(x, Tensor) else x for x in self.source]


def _is_unread(data: Any, *_: Any, **__: Any) -> bool:
    return type(data) is _Lengths and "data" not in vars(data)


def _listing_lazily() -> Any:
    original = FakeTensor.tolist

    def tolist(x: FakeTensor) -> Any:
        is_dynamic = x.dim() == 1 and isinstance(x.shape[0], torch.SymInt)
        is_for_packing = is_dynamic and "pack_padded_sequence" in sys._getframe(1).f_code.co_names
        return _Lengths(x.clone()) if is_for_packing else original(x)

    return mock.patch.object(FakeTensor, "tolist", tolist)


_OVERRIDES = {
    torch.as_tensor: Override(_is_unread, lambda data, *args, **kwargs: torch.as_tensor(data.source, *args, **kwargs)),
    torch._pack_padded_sequence: Override(_is_traced, _pack),
    torch._pad_packed_sequence: Override(_is_traced, _pad),
    torch._C._nn.pad_sequence: Override(_has_dynamic_size, _pad_each),
}


def _without_state_check(original: Callable[..., None]) -> Callable[..., None]:
    """A layer's check of its state reads `int(batch_sizes[0])`. The operator makes the same check."""

    def check_forward_args(layer: nn.RNNBase, x: Tensor, state: Any, batch_sizes: Tensor | None) -> None:
        return original(layer, x, state, None) if batch_sizes is None else layer.check_input(x, batch_sizes)

    return check_forward_args


@contextmanager
def packed_sequences() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(overriding(_OVERRIDES))
        stack.enter_context(_listing_lazily())
        for layer in (nn.RNNBase, nn.LSTM):
            checker = _without_state_check(layer.check_forward_args)
            stack.enter_context(mock.patch.object(layer, "check_forward_args", checker))
        yield
