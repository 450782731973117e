"""What XNNPACK takes from the heap for a method at its largest sizes, estimated from the blobs of its delegates.

The figures are for a 64-bit Arm core, with one workspace for all delegates and the weight cache on, as on a phone.
"""

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from ptec import flatbuffer
from ptec.analysis.workspace import Step, packed_matrices, workspace_bytes
from ptec.flatbuffer import MalformedError
from ptec.pte import xnnpack
from ptec.pte.delegates import XNNPACK, unwrapped
from ptec.pte.model import Data, Method

_KINDS = {tag: kind for kind, tag in xnnpack.NODE_TAGS.items()}
_BITS = {"fp16": 16, "qint8": 8, "quint8": 8, "qcint8": 8, "qdint8": 8, "qcint4": 4, "qbint4": 4}
_BITS_BY_NUMBER = {xnnpack.DATATYPES[name]: bits for name, bits in _BITS.items()}
_OPERANDS = ("input", "other", "filter", "bias", *(f"input{index}" for index in range(5)))
_ARITHMETIC = ("Add", "Subtract", "Multiply", "Div")
_IN_PLACE = {
    *_ARITHMETIC, "Minimum", "Maximum", "PReLU", "Softmax", "Sigmoid", "Clamp", "Floor", "Ceiling", "Convert", "Abs",
    "SquareRoot", "ReciprocalSquareRoot", "Square", "Negate", "Hardswish", "LeakyReLU", "ELU", "Log", "Gelu", "Tanh",
    "Exp", "Sin", "Cos", "Copy", "StaticReshape",
}  # fmt: skip
_DEPTHWISE_TAPS = (3, 4, 9, 25)
_PANEL = 8  # Output channels that are packed together.
_POINTER = 8
_NODE_BYTES, _VALUE_BYTES, _DELEGATE_BYTES = 2400, 200, 1500  # Of its own objects.

_Fields = dict[str, Any]


class Heap(NamedTuple):
    workspace: int = 0
    packed_weights: int = 0
    operators: int = 0  # Mostly the tables of pointers through which convolutions and pools read their windows.


class _Tensor(NamedTuple):
    dims: tuple[int, ...] = ()
    bits: int = 32
    is_external: bool = True
    constant: Hashable = None  # Its name, or else its place in the blob.
    scales: int = 0  # If it has one for each group.

    @property
    def bytes(self) -> int:
        return math.prod(self.dims) * self.bits // 8

    def dim(self, axis: int) -> int:
        return self.dims[axis] if -len(self.dims) <= axis < len(self.dims) else 1


class _Subgraph:
    def __init__(self, blob: Data, budget: flatbuffer.Budget) -> None:
        graph = flatbuffer.parse(xnnpack.GRAPH, unwrapped(blob, budget)[0], budget=budget)
        names = [constant["key"] for constant in graph["constants"] or ()]
        self._tensors = dict(self._read_tensors(graph["values"] or (), names, blob.digest))
        entries = [entry for entry in graph["nodes"] or () if entry["node"] and entry["node"][0] in _KINDS]
        nodes = [(_KINDS[entry["node"][0]], entry["node"][1], entry["clamp"]) for entry in entries]
        nodes = [node for node in nodes if "output" in node[1]]
        self._sizes: dict[Hashable, int] = {id: x.bytes for id, x in self._tensors.items() if not x.is_external}
        steps = [step for node in nodes for step in self._steps(*node)]
        self.workspace = workspace_bytes(steps, self._sizes, budget)
        self.packed = dict(self._packed(kind, fields) for kind, fields, _ in nodes if self._is_packed(fields))
        objects = _DELEGATE_BYTES + _NODE_BYTES * len(steps) + _VALUE_BYTES * len(self._tensors)
        self.operators = objects + sum(_POINTER * self._pointers(kind, fields) for kind, fields, _ in nodes)

    @staticmethod
    def _read_tensors(values: Any, names: list[str | None], digest: str) -> Iterator[tuple[int, _Tensor]]:
        for member in (entry["value"][1] for entry in values if entry["value"]):
            tensor = member.get("tensor") or member
            dims, index = tuple(tensor.get("dims") or ()), tensor.get("constant", 0)
            if len(dims) > xnnpack.MAX_RANK:
                raise MalformedError("a tensor has too many axes")
            name = (names[index] if index < len(names) else None) or (digest, index)
            group = member["quantization"][1].get("group_size") if member.get("quantization") else None
            scales = math.prod(dims) // max(1, group) if group else 0
            bits, is_external = _BITS_BY_NUMBER.get(tensor.get("datatype", 0), 32), bool(tensor.get("flags") or index)
            yield tensor.get("id", 0), _Tensor(dims, bits, is_external, name if index else None, scales)

    def _tensor(self, fields: _Fields, role: str) -> _Tensor:
        return self._tensors.get(fields.get(role, xnnpack.NO_ID), _Tensor())

    def _right_operand(self, fields: _Fields) -> _Tensor:
        return self._tensor(fields, "filter" if "filter" in fields else "other")

    def _is_packed(self, fields: _Fields) -> bool:
        return "filter" in fields and self._right_operand(fields).constant is not None

    def _steps(self, kind: str, fields: _Fields, clamp: _Fields | None) -> Iterator[Step]:
        count = int(kind[-1]) if kind.startswith("Concatenate") else len(_OPERANDS)
        inputs, output = [fields[role] for role in _OPERANDS if role in fields][:count], fields["output"]
        right, scratch = self._right_operand(fields), 0
        if kind in ("BatchMatrixMultiply", "FullyConnected") and right.constant is None:
            depth, columns = right.dim(-2), right.dim(-1)
            if kind == "FullyConnected" or fields["flags"] & xnnpack.TRANSPOSE_B:
                depth, columns = columns, depth
            scratch = packed_matrices(math.prod(right.dims[:-2]), depth, columns)
        if clamp and kind in _ARITHMETIC:  # XNNPACK makes a node of it again.
            self._sizes[unclamped := (output,)] = self._tensor(fields, "output").bytes
            yield Step(inputs, unclamped, True)
            inputs = [unclamped]
        yield Step(inputs, output, kind in _IN_PLACE, scratch)

    def _packed(self, kind: str, fields: _Fields) -> tuple[Hashable, int]:
        filter, groups = self._right_operand(fields), max(1, fields.get("groups", 1))
        channels = max(1, filter.dim(-1 if kind == "DepthwiseConv2d" else 0))
        depth = math.prod(filter.dims) // channels
        if kind == "DepthwiseConv2d" and (taps := self._depthwise_taps(fields)):
            depth, groups = taps, 1
        padded = groups * (channels // groups + -(channels // groups) % _PANEL)
        bits, beside = (32, 4) if filter.bits >= 16 else (filter.bits, 12)  # A bias, and for codes a scale and a sum.
        key = filter.constant, self._tensor(fields, "bias").constant
        return key, padded * (depth * bits // 8 + beside) + 2 * filter.scales

    @staticmethod
    def _depthwise_taps(fields: _Fields) -> int:
        """Of the kernel that takes this depthwise convolution, or 0 if it runs as a grouped one."""
        fitting = [taps for taps in _DEPTHWISE_TAPS if taps >= fields["height"] * fields["width"]]
        return fitting[0] if fitting and fields["group_outputs"] == 1 else 0

    def _pointers(self, kind: str, fields: _Fields) -> int:
        output = self._tensor(fields, "output")
        rows, columns = output.dim(1), output.dim(2)
        if kind == "StaticResizeBilinear2D":
            return 5 * rows * columns
        if "stride_width" not in fields:
            return 0
        height, width = fields["height"], fields["width"]
        strides = max(1, fields["stride_height"] * fields["stride_width"])
        if kind.endswith("Pooling2d") or (kind == "DepthwiseConv2d" and self._depthwise_taps(fields)):
            # Neighbouring windows share their pointers, and so do all rows of an average.
            step = width if fields["dilation_width"] > 1 else min(width, fields["stride_width"])
            return int((1 if kind == "AvgPooling2d" else rows) * height * (width + columns * step))
        if kind == "ConvTranspose2d":
            return int(rows * columns * height * width // strides)
        return 0 if height * width * strides == 1 else int(rows * columns * height * width)


class Heaps:
    """Reads each distinct blob of one file once. One that cannot be read counts for nothing: `verify` reports it."""

    def __init__(self) -> None:
        self._known: dict[str, _Subgraph | None] = {}
        self._budget = flatbuffer.Budget()

    def _subgraph(self, blob: Data) -> _Subgraph | None:
        if blob.digest not in self._known:
            try:
                self._known[blob.digest] = _Subgraph(blob, self._budget)
            except MalformedError:
                self._known[blob.digest] = None
        return self._known[blob.digest]

    def of(self, method: Method) -> Heap:
        blobs = [delegate.blob for delegate in method.delegates if delegate.backend == XNNPACK]
        subgraphs = list(filter(None, map(self._subgraph, blobs)))
        packed = {key: size for subgraph in set(subgraphs) for key, size in subgraph.packed.items()}
        workspace = max((subgraph.workspace for subgraph in subgraphs), default=0)
        return Heap(workspace, sum(packed.values()), sum(subgraph.operators for subgraph in subgraphs))
