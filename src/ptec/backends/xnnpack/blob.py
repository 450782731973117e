"""Assembling one XNNPACK subgraph, and encoding it."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptec.backends.xnnpack import halves, schema
from ptec.dtypes import DType
from ptec.flatbuffer import serialize
from ptec.ir import Value
from ptec.ops.calls import Payload
from ptec.ops.quantized import Grid
from ptec.pte.model import Data, Delegate, JoinedData
from ptec.pte.segments import ALIGNMENT, OVERREAD
from ptec.shapes import Shape, upper

# XNNPACK is only given bfloat16 to move about, for which any type of its size will do.
_DATATYPES = {DType.float32: "fp32", DType.float16: "fp16", DType.bfloat16: "fp16"}
_HEADER = struct.Struct("<4x4sHIIIQ")
_HEADER_ROOM = 32


class Quantization(NamedTuple):
    """How to read a constant."""

    datatype: str
    scales: Value  # A vector with one for each channel, or a matrix with one for each group.
    channel_axis: int
    shape: Shape  # In codes, of which a byte may hold two.


class Blob:
    """Argument i of the delegate is external value i: first the outputs are numbered, then inputs as they turn up.

    Only weights that XNNPACK packs are named data. With its weight cache on, as on phones, the runtime frees all
    named data after loading, so any other constant is passed as an input.

    That cache may crash on float16, so such weights are named as float32. A second form of the blob holds all of its
    weights itself, which keeps them from the cache and lets them stay float16.
    """

    def __init__(self, outputs: Sequence[Value]) -> None:
        self.inputs: list[Value] = []
        self._outputs = list(outputs)
        self._ids: dict[Any, int] = {}
        self._tensors: list[dict[str, Any]] = []
        self._quantizations: list[Any] = []
        self._nodes: list[dict[str, Any]] = []
        self._named: dict[str, Data] = {}
        self._halves: dict[str, Data] = {}

    def _define(self, key: Any, datatype: str, shape: Shape, quantization: Any = None, **fields: int) -> int:
        self._ids[key] = len(self._tensors)
        self._tensors.append({
            "datatype": schema.DATATYPES[datatype],
            "rank": len(shape),
            "dims": [max(1, upper(dim)) for dim in shape],
            "constant": 0,
            "external_id": schema.NO_ID,
            "flags": 0,
            "id": self._ids[key],
            **fields,
        })  # fmt: skip
        self._quantizations.append(quantization)
        return self._ids[key]

    def _activation(self, key: Any, value: Value, grid: Grid | None, flags: int) -> int:
        if not grid:
            return self._define((key, grid), _DATATYPES[value.dtype], value.shape, flags=flags)
        quantization = schema.PER_TENSOR, {"scale": grid.scale, "zero_point": grid.zero}
        return self._define((key, grid), f"q{grid.dtype}", value.shape, quantization, flags=flags)

    def operand(self, value: Value, grid: Grid | None = None) -> int:
        """Floats, or else codes on `grid`."""
        key = value.weight.identity if value.is_constant else value
        if (key, grid) not in self._ids:
            self._activation(key, value, grid, schema.IS_INPUT)
            self.inputs.append(value)
        return self._ids[key, grid]

    def result(self, value: Value, grid: Grid | None = None) -> int:
        self._ids[value] = self._activation(value, value, grid, schema.IS_OUTPUT if value in self._outputs else 0)
        return self._ids[value]

    def alias(self, value: Value, tensor: int) -> None:
        self._ids[value, None] = tensor

    def dynamic(self, like: Value, shared_axes: int) -> int:
        """A tensor of codes whose grid XNNPACK chooses at each call: one for all of its last `shared_axes`."""
        return self._define(object(), "qdint8", like.shape, (schema.PER_TOKEN, {"nonbatch_rank": shared_axes}))

    def _name(self, weight: Value, use: object) -> str:
        """The weight cache finds packed weights by name alone, so the name covers the shape and the use too."""
        data = weight.weight.data
        wide = halves.widened(data) if weight.dtype is DType.float16 else data
        name = hashlib.sha256(f"{wide.digest} {weight.type} {use}".encode()).hexdigest()[:32]
        self._named.setdefault(name, wide)
        if wide is not data:
            self._halves[name] = data
        return name

    def _constant(self, name: str) -> int:
        return list(self._named).index(name) + 1

    def packed(self, weight: Value, use: object, quantization: Quantization | None = None) -> int:
        name = self._name(weight, use)
        if name in self._ids:
            return self._ids[name]
        if not quantization:
            return self._define(name, "fp32", weight.shape, constant=self._constant(name))
        datatype, scales, axis, shape = quantization
        fields = {"scales": [], "axis": axis, "scale_count": scales.numel}
        fields["scale_constant"] = self._constant(self._name(scales, "scales"))
        kind = schema.PER_CHANNEL
        if scales.rank == 2:
            kind, fields["group_size"] = schema.PER_GROUP, shape[1] // scales.shape[1]
        return self._define(name, datatype, shape, (kind, fields), constant=self._constant(name))

    def add(self, kind: str, clamp: tuple[float, float] | None = None, **fields: Any) -> None:
        limits = clamp and {"lo": clamp[0], "hi": clamp[1]}
        self._nodes.append(
            {"node": (schema.NODE_TAGS[kind], fields), "debug_handle": len(self._nodes), "clamp": limits}
        )

    def finish(self) -> Payload:
        inputs = [tensor for tensor in self._tensors if tensor["flags"] == schema.IS_INPUT]
        outputs = [self._tensors[self._ids[value]] for value in self._outputs]
        for position, tensor in enumerate(inputs + outputs):
            tensor["external_id"] = position
        ends = {
            "external_count": len(inputs) + len(outputs),
            "input_ids": [tensor["id"] for tensor in inputs],
            "output_ids": [tensor["id"] for tensor in outputs],
        }
        constants = [{"size": data.size, "key": name} for name, data in self._named.items()]
        blob = _encoded(self._graph(self._tensors, constants) | ends)
        return Payload(Delegate(schema.BACKEND, blob, inline=self._inline(ends)), self._named)

    def _graph(self, tensors: list[dict[str, Any]], constants: list[dict[str, Any]]) -> dict[str, Any]:
        values = [
            {"value": (schema.QUANTIZED, {"tensor": tensor, "quantization": how}) if how else (schema.PLAIN, tensor)}
            for tensor, how in zip(tensors, self._quantizations, strict=True)
        ]
        return {"version": "0", "nodes": self._nodes, "values": values, "constants": [{}, *constants]}

    def _inline(self, ends: dict[str, Any]) -> Data | None:
        if not self._halves:
            return None
        weights = self._named | self._halves
        offsets: dict[str, int] = {}
        end = 0
        # The largest comes last, where the writer can let a tied embedding share it.
        for name in sorted(weights, key=lambda name: weights[name].size):
            offsets[name] = _aligned(end + OVERREAD) if offsets else 0
            end = offsets[name] + weights[name].size
        narrow = {self._ids[name] for name in self._halves}
        tensors = [x | {"datatype": schema.DATATYPES["fp16"]} if x["id"] in narrow else x for x in self._tensors]
        constants = [{"offset": offsets[name], "size": data.size} for name, data in weights.items()]
        head = _encoded(self._graph(tensors, constants) | ends, weight_bytes=end)
        return JoinedData.of((0, head), *((head.size + offset, weights[name]) for name, offset in offsets.items()))


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def _encoded(graph: dict[str, Any], weight_bytes: int = 0) -> Data:
    """A blob, up to where its weights start."""
    flatbuffer = serialize(schema.GRAPH, graph, b"XN01")
    end = _HEADER_ROOM + len(flatbuffer)
    size = _aligned(end) if weight_bytes else end
    header = _HEADER.pack(b"XH00", _HEADER.size, _HEADER_ROOM, len(flatbuffer), size, weight_bytes)
    encoded = (header.ljust(_HEADER_ROOM, b"\0") + flatbuffer).ljust(size, b"\0")
    return Data(size, hashlib.sha256(encoded).hexdigest(), lambda: encoded)
