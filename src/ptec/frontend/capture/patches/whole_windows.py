"""Pooling over all of a dynamic size, as in `max_pool1d(x, x.size(2))`. PyTorch takes only fixed windows."""

from contextlib import AbstractContextManager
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


def pooling_whole_sizes() -> AbstractContextManager[Any]:
    return overriding(
        {
            getattr(functional, f"{kind}_pool{count}d"): _over_everything(count, reduce)
            for kind, reduce in (("max", torch.amax), ("avg", torch.mean))
            for count in (1, 2, 3)
        }
    )
