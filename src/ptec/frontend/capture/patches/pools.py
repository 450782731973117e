"""Pooling in which PyTorch would fix a dynamic size: over a window as large as that, and any `max_pool1d`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional

from ptec.frontend.capture.patches.overrides import Override, overriding

_NEUTRAL = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False, "divisor_override": None}


def _over_everything(count: int, reduce: Any) -> Override:
    def is_whole(input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **options: Any) -> bool:
        window = list(kernel_size) if isinstance(kernel_size, list | tuple) else [kernel_size] * count
        if rest or not any(isinstance(size, torch.SymInt) for size in window):
            return False
        is_plain = all(options.get(name, neutral) == neutral for name, neutral in _NEUTRAL.items())
        return is_plain and statically_known_true(sym_eq(window, list(input.shape[-count:])))

    return Override(is_whole, lambda input, *_, **__: reduce(input, list(range(-count, 0)), keepdim=True))


def _is_dynamic(input: Tensor, *rest: Any, return_indices: bool = False, **_: Any) -> bool:
    return not return_indices and isinstance(input.shape[-1], torch.SymInt)


def _as_one_row(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **_: Any,
) -> Tensor:
    def pair(first: int, given: Any) -> list[Any]:
        return [first, *given] if isinstance(given, list | tuple) else [first, given]

    step = kernel_size if stride in (None, [], ()) else stride
    options = pair(1, kernel_size), pair(1, step), pair(0, padding), pair(1, dilation)
    return torch.max_pool2d(input.unsqueeze(-2), *options, ceil_mode).squeeze(-2)


@contextmanager
def dynamic_pools() -> Iterator[None]:
    whole = {
        getattr(functional, f"{kind}_pool{count}d"): _over_everything(count, reduce)
        for kind, reduce in (("max", torch.amax), ("avg", torch.mean))
        for count in (1, 2, 3)
    }
    by_rows = dict.fromkeys((functional.max_pool1d, torch.max_pool1d), Override(_is_dynamic, _as_one_row))
    with overriding(by_rows), overriding(whole):  # The later one is asked first.
        yield
