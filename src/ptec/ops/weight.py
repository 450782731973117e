"""Constant tensors as lazy handles, so that a large weight is transformed only while it is hashed or written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from blake3 import blake3

from ptec.dtypes import DType
from ptec.errors import PtecError, UnsupportedError
from ptec.ir import TensorType
from ptec.pte.model import Data

_KEPT_BYTES = 1 << 16  # A result up to this size is computed at once, and kept.
_LONGEST_CHAIN = 32  # A result this many steps from a kept one is kept too, so that no use repeats more steps.


def to_torch(dtype: DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.name)
    return result


def from_torch(dtype: torch.dtype) -> DType:
    try:
        return DType[str(dtype).removeprefix("torch.")]
    except KeyError:
        raise UnsupportedError(f"ExecuTorch has no {dtype} tensors") from None


def _changed(name: str) -> PtecError:
    return PtecError(f"{name} was changed after compiling. Save the program first, or compile it again.")


def _digest(contents: memoryview) -> str:
    """SHA-256 would take most of a large model's compile time, on a processor with no instructions for it."""
    return blake3(contents).hexdigest()


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Weight:
    """A constant: one of the model's tensors, or a function of other constants."""

    def __init__(self, type: TensorType, compute: Callable[..., torch.Tensor], sources: Sequence[Weight] = ()) -> None:
        self.type = type
        self._compute = compute
        self._sources = tuple(sources)
        # Of the tensors that it is computed from: their types, and whether one is a parameter of the model.
        self.stored_as: frozenset[DType] = frozenset().union(*(source.stored_as for source in sources))
        self.is_learned: bool = any(source.is_learned for source in sources)
        self._name = ""  # Of the model's tensor, for as long as it is read from there.
        self._steps: int = max((source._steps + 1 for source in sources), default=0) % _LONGEST_CHAIN
        if type.max_bytes <= _KEPT_BYTES:
            self._keep(self.tensor())

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """Lets go of the sources, so that a long chain holds only the results that something else still needs."""
        kept = tensor.clone(memory_format=torch.contiguous_format)
        self._compute, self._sources, self._steps = lambda: kept, (), 0
        return kept

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str = "A constant") -> Weight:
        """Refers to `tensor` without copying it."""
        is_learned, tensor = isinstance(tensor, torch.nn.Parameter), tensor.detach()
        version = None if tensor.is_inference() else tensor._version

        def read() -> torch.Tensor:
            if version is not None and tensor._version != version:
                raise _changed(name)
            return tensor.cpu()

        weight = cls(TensorType(from_torch(tensor.dtype), tuple(tensor.shape)), read)
        weight.stored_as, weight.is_learned = frozenset([weight.type.dtype]), is_learned
        if weight.type.max_bytes > _KEPT_BYTES:
            weight._name = name
        return weight

    def __repr__(self) -> str:
        return f"{self.type.dtype}({self.scalar})" if not self.type.shape else f"<{self.type}>"

    def _ancestry(self) -> list[Weight]:
        """It and all that it is computed from, each after its sources."""
        ordered: list[Weight] = []
        seen = {self}
        pending = [(self, iter(self._sources))]
        while pending:
            weight, sources = pending[-1]
            source = next(sources, None)
            if source is None:
                ordered.append(weight)
                pending.pop()
            elif source not in seen:
                seen.add(source)
                pending.append((source, iter(source._sources)))
        return ordered

    def tensor(self) -> torch.Tensor:
        pending = self._ancestry()[::-1]
        uses = Counter(source for weight in pending for source in weight._sources)
        results: dict[Weight, torch.Tensor] = {}
        while pending:
            weight = pending.pop()
            sources = weight._sources
            with torch.no_grad():
                results[weight] = weight._compute(*(results[source] for source in sources))
            for source in sources:
                uses[source] -= 1
                if not uses[source]:
                    del results[source], uses[source]
            if sources and not weight._steps:
                results[weight] = weight._keep(results[weight])
        return results[self]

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

    def _unchanged_bytes(self, digest: str, threads: int) -> memoryview:
        """Only the contents tell of a write through `.data` or NumPy, which leaves a tensor's version as it was."""
        contents = self._bytes()
        if _digest(contents) == digest:
            return contents
        if threads != torch.get_num_threads():  # PyTorch's rounding depends on how it splits the work.
            with on_threads(threads):
                contents = self._bytes()
            if _digest(contents) == digest:
                return contents
        names = dict.fromkeys(weight._name for weight in self._ancestry() if weight._name)
        raise _changed(" or ".join(names) or "A constant")

    @cached_property
    def data(self) -> Data:
        digest = _digest(self._bytes())
        return Data(self.type.max_bytes, digest, partial(self._unchanged_bytes, digest, torch.get_num_threads()))

    @cached_property
    def identity(self) -> object:
        """Equal only for weights that are equal. Large ones are not read to find out."""
        return (self.type, self.data.digest) if self.type.max_bytes <= 1024 else self
