"""Running a model for real, and leaving it, its tensors and the random generators as they were."""

import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_DEEPEST = 5  # Levels of containers and plain objects within one module.
_LARGEST_ARRAY = 1 << 16
_CHANGEABLE = (dict, list, set, deque, np.ndarray)
_MOST_CALLS = 200_000
# Normalization changes these without declaring it.
_STATISTICS = ("running_mean", "running_var")


class _Journal(TorchDispatchMode):
    """Copies each tensor that is older than the run, before it is first written."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._new: set[int] = set()
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._calls = 0

    def _within(self, body: Callable[..., Any], *args: Any) -> Any:
        with self:
            return body(*args)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._calls += 1
        if self._calls > _MOST_CALLS:
            raise TimeoutError("A loop that depends on data need not end on made-up data.")
        if isinstance(func, HigherOrderOperator):
            return func(*(partial(self._within, x) if callable(x) else x for x in args), **kwargs)
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in func._schema.arguments if a.is_write or a.name in _STATISTICS]
        for key, storage in _storages(written).items():
            if key not in self._new and key not in self._saved:
                self._saved[key] = storage, storage.clone()
        results = func(*args, **kwargs)
        self._new |= _storages(results).keys() - _storages(given).keys()
        return results

    def undo(self) -> None:
        for storage, copy in self._saved.values():
            storage[: copy.nbytes()].copy_(copy)


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    tensors = [x for x in tree_leaves(tree) if type(x) in (torch.Tensor, torch.nn.Parameter)]
    storages = [x.untyped_storage() for x in tensors if x.layout is torch.strided]
    return {storage._cdata: storage for storage in storages}


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, dict):
        return list(holder.values())
    if isinstance(holder, list | tuple | set | deque):
        return list(holder)
    is_code = callable(holder) and not isinstance(holder, torch.nn.Module)
    is_opaque = is_code or isinstance(holder, torch.Tensor | type(torch))
    return [] if is_opaque or not hasattr(holder, "__dict__") else [vars(holder)]


def _reachable(model: torch.nn.Module) -> list[Any]:
    found: dict[int, Any] = {}
    level: list[Any] = list(model.modules())
    for _ in range(_DEEPEST):
        new = {id(x): x for x in level if id(x) not in found}
        found |= new
        level = [inner for holder in new.values() for inner in _contents(holder)]
    return [*found.values(), *(x for x in level if isinstance(x, torch.Tensor))]


def _refill(holder: Any, contents: Any) -> None:
    if isinstance(holder, list):
        holder[:] = contents
    elif isinstance(holder, deque):
        holder.clear()
        holder.extend(contents)
    elif len(holder) != len(contents) or any(map(operator.is_not, _contents(holder), _contents(contents))):
        holder.clear()
        holder.update(contents)


def _reset(tensor: torch.Tensor, data: torch.Tensor, version: int) -> None:
    if not tensor.is_set_to(data):
        tensor.data = data
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def _restorer(held: Any) -> Callable[[], Any] | None:
    if isinstance(held, torch.Generator):
        return partial(held.set_state, held.get_state())
    if type(held) in (torch.Tensor, torch.nn.Parameter):
        is_plain = held.layout is torch.strided and held.is_cpu and not held.is_inference() and not held.is_quantized
        return partial(_reset, held, held.detach(), held._version) if is_plain else None
    if isinstance(held, np.ndarray) and held.flags.writeable and held.size <= _LARGEST_ARRAY:
        return partial(np.copyto, held, held.copy())
    for kind in (dict, list, set, deque):
        if isinstance(held, kind):
            return partial(_refill, held, kind(held))
    return None


@contextmanager
def keeping_attributes(model: torch.nn.Module) -> Iterator[None]:
    """Export restores the attributes of modules, but not those of other objects that they hold."""
    own = {id(vars(module)) for module in model.modules()}
    holders = [held for held in _reachable(model) if isinstance(held, _CHANGEABLE) and id(held) not in own]
    with ExitStack() as stack:
        for restore in filter(None, map(_restorer, holders)):
            stack.callback(restore)
        yield


@contextmanager
def keeping_buffers(model: torch.nn.Module) -> Iterator[None]:
    tables = [(module._buffers, dict(module._buffers)) for module in model.modules()]
    copies = [(buffer, buffer._version, buffer.clone()) for buffer in model.buffers()]
    yield
    for table, before in tables:
        table.update({name: buffer for name, buffer in before.items() if buffer is not None})
    for buffer, version, copy in copies:
        if buffer._version != version:
            buffer.copy_(copy)


@contextmanager
def keeping_generators() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextmanager
def undoing(model: torch.nn.Module) -> Iterator[None]:
    """Every run within starts from the same state, and with the same random numbers."""
    with ExitStack() as stack:
        stack.enter_context(keeping_generators())
        for restore in filter(None, map(_restorer, _reachable(model))):
            stack.callback(restore)
        journal = _Journal()
        stack.callback(journal.undo)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), journal:
            yield
