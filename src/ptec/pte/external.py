"""Moves a program's weights into a `.ptd` file, which the runtime loads beside the `.pte`."""

import mmap
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ptec import flatbuffer
from ptec.errors import BadFileError
from ptec.pte import schema, weight_cache
from ptec.pte.delegates import Interfaces
from ptec.pte.model import Data, EValue, Executable, Tensor
from ptec.pte.segments import Segments, with_header
from ptec.pte.writer import tensor_layout


class Weight(NamedTuple):
    data: Data
    tensor: Tensor | None = None  # A delegate's data has no shape.


Weights = dict[str, Weight]


def split(executable: Executable) -> tuple[Executable, Weights]:
    """A copy without constants or named data, and those by key. Initial state and constant outputs stay."""
    weights = {key: Weight(data) for key, data in executable.named_data.items()}

    def move_out(value: EValue) -> EValue:
        if not isinstance(value, Tensor) or value.allocation or value.external or not (value.data and value.data.size):
            return value
        # The runtime checks a key's type and shape, so two views of the same bytes need a key each.
        order = "" if value.dim_order is None else list(value.dim_order)
        key = f"{value.data.digest}:{value.dtype}{list(value.sizes)}{order}".replace(" ", "")
        weights.setdefault(key, Weight(value.data, value))
        return replace(value, data=None, name=key, external=True)

    methods = []
    for method in executable.methods:
        # The runtime takes an external output for one that the caller must give memory to, and loses its contents.
        kept = {*method.outputs}
        values = [value if index in kept else move_out(value) for index, value in enumerate(method.values)]
        methods.append(replace(method, values=values))
    return Executable(methods, alignment=executable.alignment), weights


def keys(executable: Executable, interfaces: Interfaces) -> set[str | None]:
    """What the program expects to find in a `.ptd` file."""
    methods = executable.methods
    found = {interfaces.of(delegate) for method in methods for delegate in method.delegates}
    named = {key for interface in found if interface for key in interface.keys if key not in executable.named_data}
    return named | {x.name for method in methods for x in method.values if isinstance(x, Tensor) and x.external}


class Entry(NamedTuple):
    """Where a `.ptd` file has the bytes of one name."""

    offset: int
    is_tensor: bool


def _entries(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        header = contents[schema.HEADER_OFFSET : schema.HEADER_OFFSET + schema.PTD_HEADER.size]
        *_, start, size = schema.PTD_HEADER.unpack(header.ljust(schema.PTD_HEADER.size, b"\xff"))
        if size and start + size > len(contents):
            raise flatbuffer.MalformedError
        table = flatbuffer.parse(schema.FLAT_TENSOR, contents)
    segments, named = table["segments"] or (), table["named_data"] or ()
    if any(entry["key"] is None or entry["segment_index"] >= len(segments) for entry in named):
        raise flatbuffer.MalformedError
    return {x["key"]: Entry(segments[x["segment_index"]]["offset"], bool(x["tensor_layout"])) for x in named}


def read(path: Path) -> dict[str, Entry]:
    """The names in a `.ptd` file. Its weights are left on disk."""
    try:
        return _entries(path)
    except flatbuffer.MalformedError:
        raise BadFileError(f"Cannot read {path}: it is cut short or corrupted. Copy it again.") from None


def write(weights: Weights, file: BinaryIO, alignment: int = 1) -> None:
    """Write a `.ptd` file, holding one weight in memory at a time."""
    segments = Segments(alignment)
    own = weight_cache.separated({key: data for key, (data, tensor) in weights.items() if not tensor})
    entries = [
        {
            "key": key,
            "segment_index": segments.add(own.get(key, data)),
            "tensor_layout": tensor_layout(tensor) if tensor else None,
        }
        for key, (data, tensor) in weights.items()
    ]
    header = schema.PTD_HEADER
    contents = {"segments": segments.table(), "named_data": entries}
    body = flatbuffer.serialize(schema.FLAT_TENSOR, contents, schema.PTD_IDENTIFIER, reserve=header.size)
    start = schema.HEADER_OFFSET + header.size
    base = segments.aligned(len(body))
    fields = (schema.PTD_HEADER_MAGIC, header.size, start, len(body) - start, base, segments.size)
    file.write(with_header(body, header.pack(*fields), segments))
    segments.write(file)
