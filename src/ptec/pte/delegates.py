"""What a delegate's blob tells about how it is called. Only XNNPACK's can be read."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ptec import flatbuffer
from ptec.flatbuffer import MalformedError, Table, Union
from ptec.pte.model import Data, Delegate

XNNPACK = "XnnpackBackend"

_HEADER = struct.Struct("<4x4s2xII4xQ")  # Magic, the flatbuffer's start and size, and the size of the weights.
_INPUT, _OUTPUT = 1, 2
_FLOAT16, _DYNAMIC = 2, 9
_BY_CHANNEL = (6, 8)
_TENSOR = Table(
    datatype="i16", num_dims="u32", dims=None, constant_buffer_idx="u32", external_id="u32", flags="u32", id_out="u32"
)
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
_LAYER = {"input": "u32", "filter": "u32", "bias": "u32"}
_CONV = Table(**dict.fromkeys(map(str, range(15))), **_LAYER)
_LAYERS_BY_TAG = {2: Table(**_LAYER), 7: _CONV, 39: _CONV}
_NODES = Table(version=None, xnodes=[Table(node=Union(*(_LAYERS_BY_TAG.get(tag, Table()) for tag in range(1, 256))))])


class Interface(NamedTuple):
    inputs: frozenset[int] = frozenset()  # Positions among a call's arguments.
    outputs: frozenset[int] = frozenset()
    keys: frozenset[str] = frozenset()  # The named data that it looks up.
    fault: str = ""  # Why the blob cannot be read.
    filters: frozenset[str] = frozenset()  # The keys that are neither biases nor scales.
    has_halves: bool = False  # Whether any of its weights is float16.
    inline_bytes: int = 0  # Of weights in the blob itself.
    # The keys of the filter and the bias of each dynamically quantized layer that has a scale for each channel.
    dynamic_layers: frozenset[tuple[str, str | None]] = frozenset()


def unwrapped(blob: Data, budget: flatbuffer.Budget) -> tuple[flatbuffer.Buffer, int]:
    """The flatbuffer in one of XNNPACK's blobs, and how many bytes of weights follow it."""
    start, size, inline_bytes = 0, blob.size, 0
    if blob.size >= _HEADER.size:
        magic, *layout = _HEADER.unpack(blob.head(_HEADER.size))
        if magic == b"XH00":
            start, size, inline_bytes = layout
    end = min(start + size, blob.size)
    budget.spend(end >> 12)  # Segments may overlap, so the file's size does not bound this.
    encoded = blob.head(end)[start:]
    if bytes(encoded[4:8]) not in (b"XN00", b"XN01"):
        raise MalformedError("it is not an XNNPACK graph")
    return encoded, min(inline_bytes, blob.size - end)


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
                self._known[blob.digest] = self._read(blob)
            except MalformedError as error:
                self._known[blob.digest] = Interface(fault=str(error))
        return self._known[blob.digest]

    def _read(self, blob: Data) -> Interface:
        encoded, inline_bytes = unwrapped(blob, self._budget)
        graph = flatbuffer.parse(_GRAPH, encoded, budget=self._budget)
        members = [entry["value"][1] for entry in graph["xvalues"] or () if entry["value"]]
        tensors = [member.get("tensor") or member for member in members]
        inputs, outputs = (
            frozenset(tensor["external_id"] for tensor in tensors if tensor.get("flags", 0) & flag)
            for flag in (_INPUT, _OUTPUT)
        )
        constants = graph["constant_data"] or ()
        keys = {index: entry["named_key"] for index, entry in enumerate(constants) if entry["named_key"]}
        weights = [tensor for tensor in tensors if tensor.get("constant_buffer_idx")]
        filters = {weight["constant_buffer_idx"] for weight in weights if weight["num_dims"] > 1}
        return Interface(
            inputs,
            outputs,
            frozenset(keys.values()),
            filters=frozenset(keys[index] for index in filters if index in keys),
            has_halves=any(weight["datatype"] == _FLOAT16 for weight in weights),
            inline_bytes=inline_bytes,
            dynamic_layers=frozenset(self._dynamic_layers(encoded, tensors, keys)),
        )

    def _dynamic_layers(
        self, encoded: Any, tensors: list[Any], keys: dict[int, str]
    ) -> Iterator[tuple[str, str | None]]:
        types = {tensor.get("id_out"): tensor.get("datatype") for tensor in tensors}
        if _DYNAMIC not in types.values():
            return
        names = {tensor.get("id_out"): keys.get(tensor.get("constant_buffer_idx")) for tensor in tensors}
        for entry in flatbuffer.parse(_NODES, encoded, budget=self._budget)["xnodes"] or ():
            layer = entry["node"][1] if entry["node"] else None
            is_dynamic = layer and types.get(layer["input"]) == _DYNAMIC and types.get(layer["filter"]) in _BY_CHANNEL
            if layer and is_dynamic and (filter := names[layer["filter"]]):
                yield filter, names.get(layer["bias"])
