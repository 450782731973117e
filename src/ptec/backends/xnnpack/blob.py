"""Assembling one XNNPACK subgraph, and encoding it."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any

from ptec.backends.xnnpack import schema
from ptec.dtypes import DType
from ptec.flatbuffer import serialize
from ptec.ir import Value
from ptec.ops.calls import Payload
from ptec.pte.model import Data, Delegate

DATATYPES = {DType.float32: "fp32", DType.float16: "fp16"}
_HEADER = struct.Struct("<4x4sHIIIQ")
_HEADER_ROOM = 32


class Blob:
    """Argument i of the delegate is external value i: first the outputs are numbered, then inputs as they turn up.

    Only weights that XNNPACK packs are named data. With its weight cache on, as on phones, the runtime frees all
    named data after loading, so any other constant is passed as an input.
    """

    def __init__(self, outputs: Sequence[Value]) -> None:
        self.inputs: list[Value] = []
        self._outputs = list(outputs)
        self._ids: dict[Any, int] = {}
        self._tensors: list[dict[str, Any]] = []
        self._nodes: list[dict[str, Any]] = []
        self._named: dict[str, Data] = {}

    def _define(self, key: Any, value: Value, flags: int = 0, constant: int = 0) -> int:
        self._ids[key] = len(self._tensors)
        self._tensors.append({
            "datatype": schema.DATATYPES[DATATYPES[value.dtype]],
            "rank": value.rank,
            "dims": [max(1, bound) for bound in value.type.bounds],
            "constant": constant,
            "external_id": schema.NO_ID,
            "flags": flags,
            "id": self._ids[key],
        })  # fmt: skip
        return self._ids[key]

    def operand(self, value: Value) -> int:
        key = value.weight.identity if value.is_constant else value
        if key not in self._ids:
            self._define(key, value, schema.IS_INPUT)
            self.inputs.append(value)
        return self._ids[key]

    def result(self, value: Value) -> int:
        return self._define(value, value, schema.IS_OUTPUT if value in self._outputs else 0)

    def packed(self, weight: Value, use: object) -> int:
        """The weight cache finds packed weights by name alone, so the name covers the shape and the use too."""
        data = weight.weight.data
        name = hashlib.sha256(f"{data.digest} {weight.type} {use}".encode()).hexdigest()[:32]
        if name not in self._named:
            self._named[name] = data
            self._define(name, weight, constant=len(self._named))
        return self._ids[name]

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
        graph = {
            "version": "0",
            "nodes": self._nodes,
            "values": [{"value": (schema.PLAIN, tensor)} for tensor in self._tensors],
            "external_count": len(inputs) + len(outputs),
            "input_ids": [tensor["id"] for tensor in inputs],
            "output_ids": [tensor["id"] for tensor in outputs],
            "constants": [{}, *({"size": data.size, "key": name} for name, data in self._named.items())],
        }
        flatbuffer = serialize(schema.GRAPH, graph, b"XN01")
        header = _HEADER.pack(b"XH00", _HEADER.size, _HEADER_ROOM, len(flatbuffer), _HEADER_ROOM + len(flatbuffer), 0)
        encoded = header.ljust(_HEADER_ROOM, b"\0") + flatbuffer
        data = Data(len(encoded), hashlib.sha256(encoded).hexdigest(), lambda: encoded)
        return Payload(Delegate("XnnpackBackend", data), self._named)
