"""The facts about a program that every kind of report shows."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from ptec import target
from ptec.analysis import app_memory
from ptec.analysis.occupancy import occupancy
from ptec.analysis.structure import structure_faults
from ptec.analysis.xnnpack_memory import Heap, Heaps
from ptec.errors import BadFileError
from ptec.flatbuffer import Budget, MalformedError
from ptec.notes import BufferNote, MethodNotes
from ptec.pte import external, weight_cache, writer
from ptec.pte.delegates import Interfaces
from ptec.pte.model import Data, DelegateCall, EValue, Executable, KernelCall, Method, Tensor
from ptec.pte.text import printable

Notes = Mapping[str, MethodNotes]
Json = dict[str, Any]

_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Survey:
    description: Json
    buffers: list[list[BufferNote]]  # For each method.


def describe(executable: Executable, notes: Notes | None = None, *, name: str = "the program") -> Json:
    """Plain data that `json` can write. `name` is the file's, for errors."""
    return survey(executable, notes or {}, name).description


def survey(executable: Executable, notes: Notes, name: str) -> Survey:
    interfaces, heaps, budget = Interfaces(), Heaps(), Budget()
    methods, buffers = [], []
    for method in executable.methods:
        known = notes.get(method.name)
        try:
            if fault := next(structure_faults(method), None):
                raise MalformedError(fault.message)
            buffers.append(known.buffers if known and known.buffers else occupancy(method, interfaces, budget))
        except MalformedError as error:
            cause = printable(f"in {method.name}, {error}")
            raise BadFileError(f"Cannot inspect {name}: it is corrupted ({cause}). Run `ptec verify` on it.") from None
        methods.append(_method(method, known or MethodNotes(), buffers[-1], heaps.of(method)))
    size = executable.stored.size if executable.stored else writer.file_size(executable)
    description = {
        "size": size,
        "contents": _contents(
            executable if executable.stored else weight_cache.as_stored(executable), size, interfaces
        ),
        "external_weights": len(external.keys(executable, interfaces)),
        "methods": methods,
        "kernels": _kernels(executable),
        "backends": _backends(executable),
    }
    return Survey(description, buffers)


def _tensors(executable: Executable) -> Iterator[Tensor]:
    return (value for method in executable.methods for value in method.values if isinstance(value, Tensor))


def _contents(executable: Executable, size: int, interfaces: Interfaces) -> dict[str, int]:
    """Bytes by purpose. What is stored once for two purposes counts for the first."""
    groups: dict[str, list[Data]] = {
        "constants": [tensor.data for tensor in _tensors(executable) if tensor.data and not tensor.allocation],
        "initial_state": [tensor.data for tensor in _tensors(executable) if tensor.data and tensor.allocation],
        "delegate_weights": list(executable.named_data.values()),
        "delegate_graphs": [delegate.blob for method in executable.methods for delegate in method.delegates],
    }
    first_use: dict[str, tuple[str, int]] = {}
    for purpose, group in groups.items():
        for data in group:
            first_use.setdefault(data.digest, (purpose, data.size))
    contents = dict.fromkeys(groups, 0)
    for purpose, data_size in first_use.values():
        contents[purpose] += data_size
    delegates = {delegate.blob.digest: delegate for method in executable.methods for delegate in method.delegates}
    inline = sum(interface.inline_bytes for interface in map(interfaces.of, delegates.values()) if interface)
    contents["delegate_graphs"] -= inline
    uncounted = max(size - sum(contents.values()), 0)
    contents["delegate_weights"] += min(inline, uncounted)  # A constant may lie among the weights in a blob.
    return {**contents, "structure_and_padding": max(size - sum(contents.values()), 0)}


def _kernels(executable: Executable) -> list[Json]:
    calls = Counter(
        call.operator for method in executable.methods for call in method.instructions if isinstance(call, KernelCall)
    )
    found = {name: target.find(name) for name in sorted(calls)}
    return [
        {"name": name, "calls": calls[name], "library": kernel and kernel.library, "since": kernel and kernel.since}
        for name, kernel in found.items()
    ]


def _backends(executable: Executable) -> list[Json]:
    counts = Counter(delegate.backend for method in executable.methods for delegate in method.delegates)
    return [{"name": name, "delegates": count} for name, count in sorted(counts.items())]


def _method(method: Method, notes: MethodNotes, buffers: list[BufferNote], heap: Heap) -> Json:
    memory = _memory(method)
    kinds = Counter(map(type, method.instructions))
    fallbacks = Counter((item.operation, item.reason, str(item.origin)) for item in notes.fallbacks)
    by_arena: dict[int, list[BufferNote]] = {}
    for buffer in buffers:
        by_arena.setdefault(buffer.arena, []).append(buffer)
    return {
        "name": method.name,
        "inputs": _interface(method, method.inputs, notes.inputs),
        "outputs": _interface(method, method.outputs, notes.outputs),
        "instructions": len(method.instructions),
        "kernel_calls": kinds[KernelCall],
        "delegate_calls": kinds[DelegateCall],
        "arenas": [
            _arena(number, size, by_arena.get(number, []), notes) for number, size in enumerate(method.arenas, 1)
        ],
        "memory": memory,
        "xnnpack": heap._asdict(),
        "working_memory": memory["total"] + sum(heap),
        "tilings": [
            {"first": str(x.first), "last": str(x.last), "strips": x.strips, "extra_work": x.extra_work}
            for x in notes.tilings
        ],
        "fallbacks": [
            {"operation": operation, "reason": reason, "origin": origin, "count": count}
            for (operation, reason, origin), count in fallbacks.items()
        ],
    }


def _memory(method: Method) -> dict[str, int]:
    """All that the app gives to the method, in bytes."""
    parts = {
        "arenas": sum(method.arenas),
        "method_allocator": app_memory.method_allocator(method),
        "temporary_allocator": app_memory.temporary_allocator(method),
        "unplanned": app_memory.unplanned(method),
    }
    return {**parts, "total": sum(parts.values())}


def _interface(method: Method, indices: list[int], labels: list[str]) -> list[Json]:
    described = {index: _value(method.values[index]) for index in set(indices)}
    return [
        {**described[index], "label": labels[position] if len(labels) == len(indices) else None}
        for position, index in enumerate(indices)
    ]


def _value(value: EValue) -> Json:
    if isinstance(value, Tensor):
        return {
            "type": "Tensor",
            "text": str(value),
            "dtype": str(value.dtype),
            "sizes": list(value.sizes),
            "dynamic": value.dynamic,
            "dim_order": list(value.dim_order or range(len(value.sizes))),
        }
    kind = "None" if value is None else type(value).__name__
    text = f"{kind} {value!r}"[:_LONGEST_VALUE] if isinstance(value, int | float | str) else kind
    return {"type": kind, "text": text}


def _arena(number: int, size: int, buffers: list[BufferNote], notes: MethodNotes) -> Json:
    changes: Counter[int] = Counter({0: 0})
    for buffer in buffers:
        changes[buffer.start] += buffer.size
        changes[buffer.end] -= buffer.size
    times = sorted(changes)
    live = list(accumulate(changes[time] for time in times))
    bound = notes.lower_bounds[number - 1] if number <= len(notes.lower_bounds) else max(live)
    return {"id": number, "size": size, "lower_bound": bound, "peak_instruction": times[live.index(max(live))]}
