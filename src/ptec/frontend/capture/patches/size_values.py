"""PyTorch's functions that would fix a dynamic size that they are given, written again in ones that do not."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ptec.frontend.capture.arrays import holds_symbols
from ptec.frontend.capture.patches.overrides import Override, overriding


def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    return torch.tensor(data, dtype=dtype, device=device)


def _new_tensor(x: Tensor, data: Any, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    return torch.tensor(data, dtype=dtype or x.dtype, device=device or x.device)


def evenly_spaced(start: Any, end: Any, steps: Any) -> Tensor:
    """In float64. The last of several points is `end` itself."""
    first, last = (
        x.double() if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.float64) for x in (start, end)
    )
    places = torch.arange(steps)
    points = places * ((last - first) / torch.sym_max(steps - 1, 1)) + first
    return torch.where((places == steps - 1) & (places > 0), last, points)


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return evenly_spaced(start, end, steps).to(device=device, dtype=dtype or torch.get_default_dtype())


def _is_dynamic_linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, out: Any = None, **_: Any) -> bool:
    """Whole numbers depend on how eager rounds."""
    return isinstance(steps, torch.SymInt) and out is None and (dtype is None or dtype.is_floating_point)


def _raised_cosine(level: float) -> Override:
    def window(length: Any, periodic: bool = True, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
        places = torch.arange(length, dtype=torch.float64)
        turns = places / torch.sym_max(length if periodic else length - 1, 1)
        values = level - (1 - level) * torch.cos(2 * math.pi * turns)
        is_alone = places.new_full((), length) == 1
        return values.masked_fill(is_alone, 1).to(device=device, dtype=dtype or torch.get_default_dtype())

    def applies(*args: Any, **options: Any) -> bool:
        return len(args) in (1, 2) and isinstance(args[0], torch.SymInt) and not options.keys() & {"alpha", "beta"}

    return Override(applies, window)


def _one_hot(input: Tensor, num_classes: Any) -> Tensor:
    torch._assert_async(((input >= 0) & (input < num_classes)).all(), "a class is out of range")
    return (input[..., None] == torch.arange(num_classes)).long()


def _affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Tensor:
    def centres(count: Any) -> Tensor:
        distances = 2 * torch.arange(count, dtype=theta.dtype) + 1 - count
        return distances / torch.sym_max(count - 1 if align_corners else count, 1)  # type: ignore[no-any-return]

    torch._check(theta.shape[0] == size[0])
    by_axis = torch.meshgrid(*map(centres, size[2:]), indexing="ij")
    places = torch.stack([*by_axis[::-1], torch.ones_like(by_axis[0])], -1)
    return torch.einsum("...k,nck->n...c", places, theta)


def _take_along(input: Tensor, indices: Tensor, dim: int) -> Tensor:
    """Export takes a dynamic size for one that is not broadcast."""
    shape = [m if isinstance(n, int) and n == 1 else n for m, n in zip(input.shape, indices.shape, strict=True)]
    shape[dim] = indices.shape[dim]
    indices = torch.where(indices < 0, indices + input.shape[dim], indices).expand(shape)
    shape[dim] = input.shape[dim]
    return input.expand(shape).gather(dim, indices)


def _is_dynamic_take(input: Tensor, indices: Tensor, dim: int | None = None, out: Any = None) -> bool:
    return dim is not None and out is None and holds_symbols([*input.shape, *indices.shape])


_OVERRIDES = {
    torch.hann_window: _raised_cosine(0.5),
    torch.hamming_window: _raised_cosine(0.54),
    functional.one_hot: Override(lambda input, num_classes=-1: holds_symbols(num_classes), _one_hot),
    functional.affine_grid: Override(lambda theta, size, align_corners=None: holds_symbols(size), _affine_grid),
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), Override(_is_dynamic_take, _take_along)),
    torch.as_tensor: Override(lambda data, *_, **__: holds_symbols(data), _as_tensor),
    Tensor.new_tensor: Override(lambda _, data, **__: holds_symbols(data), _new_tensor),
    torch.linspace: Override(_is_dynamic_linspace, _linspace),
}


def sizes_as_values() -> AbstractContextManager[Any]:
    return overriding(_OVERRIDES)
