"""Sparing export the work that it repeats for each layer of a deep model. The graph is the same with and without."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor


def _is_plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the operands are fake and certain to fit. Any others are left to PyTorch."""
    operands = [x, weight] if bias is None else [x, weight, bias]
    if not all(isinstance(t, FakeTensor) and t.dtype == x.dtype and not t.requires_grad for t in operands):
        return False
    if not all(isinstance(size, int) for t in operands for size in (t.shape[-1:] if t is x else t.shape)):
        return False
    return weight.dim() == 2 and x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])


@contextmanager
def _whole_linear_layers() -> Iterator[None]:
    """PyTorch finds the shape of a linear layer's result by tracing a transpose, two reshapes and a product."""
    op, key = torch.ops.aten.linear.default, torch._C.DispatchKey.CompositeImplicitAutograd

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if _is_plain(x, weight, bias) and not proxy_tensor.get_proxy_mode():
            return x.new_empty((*x.shape[:-1], weight.shape[0]))
        return op._op_dk(key, x, weight, bias)

    try:
        with mock.patch.dict(op.py_kernels, {key: linear}):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


@contextmanager
def shortcuts() -> Iterator[None]:
    """Nodes get no `tensor_meta`, which repeats their `val`, and a graph's Python is written only if it is run."""
    no_metadata = mock.patch.object(proxy_tensor, "_extract_tensor_metadata", lambda _: None)
    with _whole_linear_layers(), no_metadata, _use_lazy_graph_module(True):
        yield
