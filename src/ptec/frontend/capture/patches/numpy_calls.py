"""The ways into NumPy and out of it, for tensors and dynamic sizes.

NumPy hands most calls to its operands. Those that make an array from numbers do not, and are replaced.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, reduce, wraps
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._dynamo import trace_rules
from torch._dynamo.variables.misc import get_np_to_tnp_map
from torch._subclasses.fake_tensor import is_fake
from torch.export import _trace
from torch.utils import _pytree as pytree

from ptec.frontend.capture.arrays import (
    TracedArray,
    apply_ufunc,
    holds_symbols,
    is_float64,
    is_traced,
    tensor_of,
    torch_type,
)
from ptec.frontend.capture.patches.overrides import Override, overriding
from ptec.frontend.capture.patches.size_values import evenly_spaced
from ptec.frontend.symbolic import SYMBOLIC


def _shape(shape: Any) -> list[Any]:
    return [shape] if isinstance(shape, int | torch.SymInt) else list(shape)


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> TracedArray:
    return TracedArray(tensor_of(fill_value, dtype).expand(_shape(shape)).clone())


def _arange(*limits: Any, dtype: Any = None, **named: Any) -> TracedArray:
    given = dict(zip(("start", "stop", "step")[len(limits) == 1 and "stop" not in named :], limits, strict=False))
    given = {"start": 0, "step": 1} | given | named
    start, stop, step = (
        x.item() if isinstance(x, np.generic) else x for x in map(given.__getitem__, ("start", "stop", "step"))
    )
    is_whole = all(isinstance(x, int | torch.SymInt) for x in (start, stop, step))
    span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    count = (span + stride - 1) // stride if is_whole else math.ceil(span / stride)
    places = torch.arange(torch.sym_max(count, 0), dtype=torch.int64 if is_whole else torch.float64)
    return TracedArray(tensor_of(places * step + start, dtype))


def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> TracedArray:
    points = evenly_spaced(tensor_of(start), tensor_of(stop), num if endpoint else num + 1).narrow(0, 0, num)
    return TracedArray(tensor_of(points.floor() if np.issubdtype(dtype, np.integer) else points, dtype))


def _eye(rows: Any, columns: Any = None, k: Any = 0, dtype: Any = float, *, test: Any = torch.eq) -> TracedArray:
    mask = test(torch.arange(rows)[:, None] + k, torch.arange(rows if columns is None else columns))
    return TracedArray(mask.to(torch_type(dtype)))


def _array(data: Any, dtype: Any = None, *, copy: bool | None = True) -> TracedArray:
    tensor = tensor_of(data, dtype)
    return TracedArray(tensor.clone() if copy else tensor)


def _has_symbols(*args: Any, **kwargs: Any) -> bool:
    return is_traced([*args, *kwargs.values()])


def _needs_tensor(data: Any = None, dtype: Any = None, *_: Any, **__: Any) -> bool:
    """Sizes alone stay an array of objects, from which they can be taken as sizes again."""
    if holds_symbols(data):
        return dtype is not None and dtype is not object
    return is_traced(data) or is_fake(data)


def _is_list_of_sizes(data: Any = None, *args: Any, **kwargs: Any) -> bool:
    is_flat = isinstance(data, list | tuple) and all(isinstance(x, int | torch.SymInt) for x in data)
    return is_flat and holds_symbols(data) and not args and not kwargs


def _is_one_number(data: Any = None, *args: Any, **kwargs: Any) -> bool:
    return isinstance(data, SYMBOLIC) and not args and not kwargs


def _are_three_numbers(*args: Any, **kwargs: Any) -> bool:
    are_numbers = all(isinstance(x, (*SYMBOLIC, int, float)) for x in args)
    return len(args) == 3 and are_numbers and holds_symbols(args) and not kwargs


_IN_NUMPY = {
    "arange": Override(_has_symbols, _arange),
    "linspace": Override(_has_symbols, _linspace),
    "full": Override(_has_symbols, _full),
    "zeros": Override(_has_symbols, lambda shape, dtype=float: _full(shape, 0, dtype)),
    "ones": Override(_has_symbols, lambda shape, dtype=float: _full(shape, 1, dtype)),
    "eye": Override(_has_symbols, _eye),
    "tri": Override(_has_symbols, partial(_eye, test=torch.ge)),
    "array": Override(_needs_tensor, _array),
    "asarray": Override(_needs_tensor, partial(_array, copy=None)),
    "ascontiguousarray": Override(_needs_tensor, lambda *args, **kwargs: _contiguous(tensor_of(*args, **kwargs))),
    **dict.fromkeys(("max", "amax"), Override(_is_list_of_sizes, partial(reduce, torch.sym_max))),
    **dict.fromkeys(("min", "amin"), Override(_is_list_of_sizes, partial(reduce, torch.sym_min))),
    "clip": Override(_are_three_numbers, lambda x, lo, hi: np.minimum(np.maximum(x, lo), hi)),
    **dict.fromkeys(("round", "around"), Override(_is_one_number, lambda x: x if _is_int(x) else np.rint(x))),
}


def _contiguous(tensor: Tensor) -> TracedArray:
    return TracedArray(torch.atleast_1d(tensor).contiguous())


def _is_int(x: Any) -> bool:
    return isinstance(x, torch.SymInt)


def _is_numpys(data: Any = None, *_: Any, **__: Any) -> bool:
    """Whether PyTorch, which takes lists of sizes as they are, would not know `data` or its type."""
    if isinstance(data, np.ndarray):
        return is_traced(data)
    return any(type(leaf) is TracedArray or is_float64(leaf) for leaf in pytree.tree_leaves(data))


def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    return tensor_of(data).to(device=device, dtype=dtype)


_IN_TORCH = {
    Tensor.numpy: Override(lambda x, **_: is_fake(x), lambda x, **_: TracedArray(x.detach())),
    torch.as_tensor: Override(_is_numpys, _as_tensor),
    torch.tensor: Override(_is_numpys, lambda *args, **kwargs: _as_tensor(*args, **kwargs).clone()),
}


def _replacing(module: Any, name: str, override: Override) -> AbstractContextManager[Any]:
    original = getattr(module, name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        is_ours = not torch.compiler.is_dynamo_compiling() and override.applies(*args, **kwargs)
        return (override.function if is_ours else original)(*args, **kwargs)

    return mock.patch.object(module, name, choose)


def _astype(number: Any, dtype: Any) -> Any:
    if np.issubdtype(dtype, np.signedinteger):
        return torch.sym_int(number)
    return TracedArray(tensor_of(number, dtype))


@contextmanager
def _tracing_numpy() -> Iterator[None]:
    # Dynamo lists the functions that it knows at its first use, and must not list ours.
    trace_rules.get_torch_obj_rule_map()
    trace_rules.is_numpy(np.zeros)
    get_np_to_tnp_map()
    with ExitStack() as stack:
        stack.enter_context(overriding(_IN_TORCH))
        stack.enter_context(_replacing(torch, "from_numpy", Override(is_traced, tensor_of)))
        for name, override in _IN_NUMPY.items():
            stack.enter_context(_replacing(np, name, override))
        for kind in (torch.SymInt, torch.SymFloat):
            stack.enter_context(mock.patch.multiple(kind, create=True, __array_ufunc__=apply_ufunc, astype=_astype))
        yield


def numpy_as_torch() -> AbstractContextManager[Any]:
    """Strict mode has its own way with NumPy."""
    original = _trace._non_strict_export

    @wraps(original)
    def export(*args: Any, **kwargs: Any) -> Any:
        with _tracing_numpy():
            return original(*args, **kwargs)

    return mock.patch.object(_trace, "_non_strict_export", export)
