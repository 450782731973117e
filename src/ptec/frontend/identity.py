"""Which tensor of which module each stored tensor of an exported program is.

Export knows only names, which change with the module that is exported, and a `.pt2` file keeps no addresses. So
`ptec.export` marks each tensor in the graph's custom metadata, which a `.pt2` file does keep.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

_KEY = "ptec_tensors"
_RUN = uuid.uuid4().hex
_TOKENS: Any = WeakIdKeyDictionary()  # Not `id`, which is used again once its object is gone.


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

    def extent(self) -> range:
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return range(self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize)

    def overlaps(self, other: Place) -> bool:
        if self.storage != other.storage:
            return False
        ours, theirs = self.extent(), other.extent()
        return max(ours.start, theirs.start) < min(ours.stop, theirs.stop)


class Mark(NamedTuple):
    process: str = ""  # Only marks of one process tell that two tensors differ. Empty if nothing is known.
    tensor: str = ""
    slot: str = ""  # For a buffer: its module and attribute, which outlast an assignment.
    is_assigned: bool = False
    ties: tuple[str, ...] = ()  # The tensors that share its memory on only one side of that assignment.


def has_memory(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or is_traceable_wrapper_subclass(tensor):
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or is_fake(tensor))


def stored_tensors(program: ExportedProgram) -> dict[str, Any]:
    return {**program.constants, **program.state_dict}


def _token(holder: object) -> str:
    if holder not in _TOKENS:
        _TOKENS[holder] = uuid.uuid4().hex
    token: str = _TOKENS[holder]
    return token


def mark_of(tensor: torch.Tensor) -> Mark:
    _, *position = Place.of(tensor)
    return Mark(f"{_RUN}-{os.getpid()}", f"{_token(tensor.untyped_storage())}{position}")


def slot_of(module: torch.nn.Module, attribute: str) -> str:
    return f"{_token(module)}.{attribute}"


def _live_marks(program: ExportedProgram) -> dict[str, Mark]:
    return {name: mark_of(tensor) for name, tensor in stored_tensors(program).items() if has_memory(tensor)}


def record(program: ExportedProgram, buffers: Mapping[str, Mark]) -> None:
    meta = program.graph_module.meta
    marks = {name: mark._asdict() for name, mark in (_live_marks(program) | dict(buffers)).items()}
    meta["custom"] = {**meta.get("custom", {}), _KEY: marks}


def is_marked(program: ExportedProgram) -> bool:
    return _KEY in program.graph_module.meta.get("custom", {})


def marks(program: ExportedProgram) -> dict[str, Mark]:
    """By the tensor's name. There are none for a program from PyTorch's own export that went through a file."""
    meta = program.graph_module.meta
    if is_marked(program):
        recorded = meta["custom"][_KEY].items()
        return {name: Mark(*(mark[field] for field in Mark._fields)) for name, mark in recorded}
    is_loaded = "treespec_namedtuple_fields" in meta  # Only PyTorch's loader sets this.
    return {} if is_loaded else _live_marks(program)
