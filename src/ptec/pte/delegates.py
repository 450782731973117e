"""What a delegate's blob tells about how it is called. Only XNNPACK's can be read."""

import struct
from typing import NamedTuple

from ptec import flatbuffer
from ptec.flatbuffer import MalformedError, Table, Union
from ptec.pte.model import Delegate

XNNPACK = "XnnpackBackend"

_HEADER = struct.Struct("<4x4s2xII")  # Magic, and the flatbuffer's start and size.
_INPUT, _OUTPUT = 1, 2
_TENSOR = Table(datatype=None, num_dims=None, dims=None, constant_buffer_idx=None, external_id="u32", flags="u32")
_GRAPH = Table(
    version=None,
    xnodes=None,
    xvalues=[Table(value=Union(_TENSOR, Table(tensor=_TENSOR)))],
    num_externs=None,
    input_ids=None,
    output_ids=None,
    constant_buffer=None,
    mem_buffer_sizes=None,
    constant_data=[Table(offset=None, size=None, named_key="string")],
)


class Interface(NamedTuple):
    inputs: frozenset[int] = frozenset()  # Positions among a call's arguments.
    outputs: frozenset[int] = frozenset()
    keys: frozenset[str] = frozenset()  # The named data that it looks up.
    fault: str = ""  # Why the blob cannot be read.


class Interfaces:
    """Reads each distinct blob of one file once."""

    def __init__(self) -> None:
        self._known: dict[str, Interface] = {}
        self._budget = flatbuffer.Budget()

    def of(self, delegate: Delegate) -> Interface | None:
        if delegate.backend != XNNPACK:
            return None
        blob = delegate.blob
        if blob.digest not in self._known:
            try:
                self._budget.spend(blob.size >> 12)  # Segments may overlap, so the file's size does not bound this.
                self._known[blob.digest] = self._read(memoryview(blob.read()).cast("B"))
            except MalformedError as error:
                self._known[blob.digest] = Interface(fault=str(error))
        return self._known[blob.digest]

    def _read(self, blob: memoryview) -> Interface:
        if len(blob) >= _HEADER.size and (header := _HEADER.unpack_from(blob))[0] == b"XH00":
            blob = blob[header[1] :][: header[2]]
        if bytes(blob[4:8]) not in (b"XN00", b"XN01"):
            raise MalformedError("it is not an XNNPACK graph")
        graph = flatbuffer.parse(_GRAPH, blob, budget=self._budget)
        members = [entry["value"][1] for entry in graph["xvalues"] or () if entry["value"]]
        tensors = [member.get("tensor") or member for member in members]
        inputs, outputs = (
            frozenset(tensor["external_id"] for tensor in tensors if tensor.get("flags", 0) & flag)
            for flag in (_INPUT, _OUTPUT)
        )
        keys = frozenset(filter(None, (entry["named_key"] for entry in graph["constant_data"] or ())))
        return Interface(inputs, outputs, keys)
