"""Which stored tensors are state, and which of them several methods share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from ptec.errors import PtecError
from ptec.ir import Function, State


class Place(NamedTuple):
    """Where a tensor lies in memory."""

    storage: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Place:
        storage = tensor.untyped_storage()._cdata
        return cls(storage, int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.dtype)

    def _extent(self) -> range:
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return range(self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize)

    def overlaps(self, other: Place) -> bool:
        if self.storage != other.storage:
            return False
        ours, theirs = self._extent(), other._extent()
        return max(ours.start, theirs.start) < min(ours.stop, theirs.stop)


def _plainly_written(program: ExportedProgram) -> set[str]:
    """Writes through views are found only by importing."""
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs if spec.target}
    names = {spec.target for spec in program.graph_signature.output_specs if spec.kind is OutputKind.BUFFER_MUTATION}
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema and node.args and schema.arguments[0].is_write and torch.Tag.inplace_view not in node.target.tags:
            names.add(targets.get(getattr(node.args[0], "name", "")))
    return {name for name in names if name}


def _start_alike(a: State, b: State) -> bool:
    return bool(a.type == b.type and a.initial.data.digest == b.initial.data.digest)


class SharedState:
    """Methods share a buffer if it is the same tensor in both, or has the same name, as it does once loaded."""

    def __init__(self, programs: Iterable[ExportedProgram]) -> None:
        self.written = {name for program in programs for name in _plainly_written(program)}
        self._names: dict[Place, str] = {}

    def name_of(self, place: Place, name: str) -> str:
        return self._names.setdefault(place, name)

    def is_settled(self, functions: list[Function]) -> bool:
        """False if some state was taken for a constant, and folded, so that the import must be repeated."""
        first: dict[str, tuple[Function, State]] = {}
        for function in functions:
            for state in function.states.values():
                other, known = first.setdefault(state.name, (function, state))
                if known is not state and not _start_alike(known, state):
                    raise PtecError(
                        f"The methods {other.name} and {function.name} have different buffers that are both named "
                        f"{state.name}. Methods share state by name, so rename one."
                    )
        is_settled = first.keys() <= self.written
        self.written |= first.keys()
        return is_settled
