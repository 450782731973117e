"""PyTorch's functions that make a tensor of numbers, and would fix a dynamic size among them."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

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


_OVERRIDES = {
    torch.as_tensor: Override(lambda data, *_, **__: holds_symbols(data), _as_tensor),
    Tensor.new_tensor: Override(lambda _, data, **__: holds_symbols(data), _new_tensor),
    torch.linspace: Override(_is_dynamic_linspace, _linspace),
}


def sizes_as_values() -> AbstractContextManager[Any]:
    return overriding(_OVERRIDES)
