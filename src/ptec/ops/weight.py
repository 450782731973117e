"""Constant tensors as lazy handles, so that a large weight is transformed only while it is hashed or written."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from ptec.dtypes import DType
from ptec.errors import PtecError, UnsupportedError
from ptec.ir import TensorType
from ptec.pte.model import Data

_KEPT_BYTES = 1 << 16  # A result up to this size is computed at once, and kept.


def to_torch(dtype: DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.name)
    return result


def from_torch(dtype: torch.dtype) -> DType:
    try:
        return DType[str(dtype).removeprefix("torch.")]
    except KeyError:
        raise UnsupportedError(f"ExecuTorch has no {dtype} tensors") from None


class Weight:
    """A constant: one of the model's tensors, or a function of other constants."""

    def __init__(self, type: TensorType, compute: Callable[..., torch.Tensor], sources: Sequence[Weight] = ()) -> None:
        self.type = type
        self._compute = compute
        self._sources = tuple(sources)
        # Of the tensors that it is computed from: their types, and whether one is a parameter of the model.
        self.stored_as: frozenset[DType] = frozenset().union(*(source.stored_as for source in sources))
        self.is_learned: bool = any(source.is_learned for source in sources)
        if type.max_bytes <= _KEPT_BYTES:
            kept = self.tensor().clone(memory_format=torch.contiguous_format)
            self._compute, self._sources = lambda: kept, ()

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str = "A constant") -> Weight:
        """Refers to `tensor` without copying it."""
        is_learned, tensor = isinstance(tensor, torch.nn.Parameter), tensor.detach()
        version = None if tensor.is_inference() else tensor._version

        def read() -> torch.Tensor:
            if version is not None and tensor._version != version:
                raise PtecError(f"{name} was changed after compiling. Save the program first, or compile it again.")
            return tensor.cpu()

        weight = cls(TensorType(from_torch(tensor.dtype), tuple(tensor.shape)), read)
        weight.stored_as, weight.is_learned = frozenset([weight.type.dtype]), is_learned
        return weight

    def __repr__(self) -> str:
        return f"{self.type.dtype}({self.scalar})" if not self.type.shape else f"<{self.type}>"

    def tensor(self) -> torch.Tensor:
        return self._evaluate({})

    def _evaluate(self, shared: dict[Weight, torch.Tensor]) -> torch.Tensor:
        # Results are remembered only below a fork, so that a plain chain frees each step as it goes.
        if self in shared:
            return shared[self]
        with torch.no_grad():
            result = self._compute(*(source._evaluate(shared) for source in self._sources))
        if sum(bool(source._sources) for source in self._sources) > 1:
            shared[self] = result
        return result

    @cached_property
    def scalar(self) -> bool | int | float | None:
        """The one element, if there is only one."""
        return self.tensor().item() if all(dim == 1 for dim in self.type.shape) else None

    def _bytes(self) -> memoryview:
        if not self.type.max_bytes:
            return memoryview(b"")
        # Not `contiguous`, which lets an axis of one element keep any stride.
        flat = self.tensor().resolve_neg().reshape(-1).contiguous()
        return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data

    @cached_property
    def data(self) -> Data:
        return Data(self.type.max_bytes, hashlib.sha256(self._bytes()).hexdigest(), self._bytes)

    @cached_property
    def identity(self) -> object:
        """Equal only for weights that are equal. Large ones are not read to find out."""
        return (self.type, self.data.digest) if self.type.max_bytes <= 1024 else self
