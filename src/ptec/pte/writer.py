"""Writes an `Executable` as a `.pte` file, holding one piece of data in memory at a time."""

from collections.abc import Iterable
from typing import Any, BinaryIO

from ptec import flatbuffer
from ptec.errors import UnsupportedError
from ptec.pte import schema, weight_cache
from ptec.pte.model import Data, Delegate, EValue, Executable, Instruction, JoinedData, KernelCall, Method, Tensor
from ptec.pte.segments import Segments, with_header

_VALUE_TAGS = {kind: tag for tag, kind in enumerate(schema.VALUES, 1)}
_INSTRUCTION_TAGS = {kind: tag for tag, kind in enumerate(schema.INSTRUCTIONS, 1)}
_Fields = dict[str, Any]


def write(executable: Executable, file: BinaryIO) -> None:
    encoder = _Encoder(executable)
    file.write(encoder.head())
    encoder.segments.write(file)


def file_size(executable: Executable) -> int:
    """How many bytes `write` gives. Reads no data."""
    encoder = _Encoder(executable)
    return len(encoder.head()) + encoder.segments.size


def tensor_layout(tensor: Tensor) -> _Fields:
    if any(size >= 2**31 for size in tensor.sizes):
        raise UnsupportedError(
            f"A tensor has sizes {list(tensor.sizes)}, but the runtime keeps each size in 32 bits. "
            "Give the dynamic dimensions smaller maxima, or split the tensor."
        )
    order = tensor.dim_order or range(len(tensor.sizes))
    return {"scalar_type": tensor.dtype.value, "sizes": tensor.sizes, "dim_order": order}


class _Subsegments:
    """One segment that holds many tensors' data, which they refer to by an index that counts from 1."""

    def __init__(self, segments: Segments, contents: Iterable[Data]) -> None:
        self._segments = segments
        offsets = sorted({segments.place(data) for data in contents})
        self._indices = {offset: index for index, offset in enumerate(offsets, 1)}
        start = min(offsets, default=0)
        self.fields = {
            "segment_index": segments.span(start, segments.size - start if offsets else 0),
            "offsets": [0, *(offset - start for offset in offsets)],
        }

    def index(self, data: Data) -> int:
        return self._indices[self._segments.place(data)]


def _holder_of_a_constant(executable: Executable, constants: list[Data]) -> JoinedData | None:
    """The blob that ends with the largest constant, such as a tied embedding. The constant segment can start in it."""
    digests = {data.digest for data in constants}
    blobs = (delegate.blob for method in executable.methods for delegate in method.delegates)
    holders = [blob for blob in blobs if isinstance(blob, JoinedData) and blob.pieces[-1][1].digest in digests]
    return max(holders, key=lambda blob: blob.pieces[-1][1].size, default=None)


class _Encoder:
    def __init__(self, executable: Executable) -> None:
        self._executable = executable = weight_cache.as_stored(executable)
        self.segments = Segments(executable.alignment)
        stored = [
            (tensor.data, tensor.allocation is not None)
            for method in executable.methods
            for tensor in method.values
            if isinstance(tensor, Tensor) and tensor.data and not tensor.external
        ]
        constants = [data for data, planned in stored if not planned]
        if holder := _holder_of_a_constant(executable, constants):
            self.segments.share_last_piece(holder)
        # The runtime loads the whole constant segment, so constants come first and nothing else lies among them.
        self._constants = _Subsegments(self.segments, constants)
        state = [data for data, planned in stored if planned]
        self._state = _Subsegments(self.segments, state) if state else None

    def head(self) -> bytes:
        """Everything before the segments."""
        program = {
            "execution_plan": [self._method(method) for method in self._executable.methods],
            "constant_buffer": [],
            "backend_delegate_data": [],
            "constant_segment": self._constants.fields,
            "mutable_data_segments": [self._state.fields] if self._state else None,
            "named_data": [
                {"key": key, "segment_index": self.segments.add(data)}
                for key, data in self._executable.named_data.items()
            ],
            "segments": self.segments.table(),  # Last, since the entries above add to it.
        }
        header = schema.PTE_HEADER
        body = flatbuffer.serialize(schema.PROGRAM, program, schema.PTE_IDENTIFIER, reserve=header.size)
        fields = (schema.PTE_HEADER_MAGIC, header.size, len(body), self.segments.aligned(len(body)), self.segments.size)
        return with_header(body, header.pack(*fields), self.segments)

    def _method(self, method: Method) -> _Fields:
        operators: dict[str, int] = {}
        instructions = [{"instr_args": _instruction(instruction, operators)} for instruction in method.instructions]
        return {
            "name": method.name,
            "container_meta_type": {"encoded_inp_str": method.input_tree, "encoded_out_str": method.output_tree},
            "values": [{"val": (_VALUE_TAGS[type(value)], self._value(value))} for value in method.values],
            "inputs": method.inputs,
            "outputs": method.outputs,
            "chains": [{"inputs": method.inputs, "outputs": method.outputs, "instructions": instructions}],
            "operators": [dict(zip(("name", "overload"), name.partition(".")[::2], strict=True)) for name in operators],
            "delegates": [self._delegate(delegate) for delegate in method.delegates],
            "non_const_buffer_sizes": [0, *method.arenas],
        }

    def _value(self, value: EValue) -> _Fields:
        if value is None:
            return {}
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise UnsupportedError(f"The integer {value} does not fit in the runtime's 64 bits. Use a float instead.")
        return {"value": value} if isinstance(value, int | float | str) else {"items": value.items}

    def _tensor(self, tensor: Tensor) -> _Fields:
        fields = tensor_layout(tensor)
        if tensor.dynamic:
            fields["shape_dynamism"] = schema.DYNAMIC_UNBOUND if tensor.unbounded else schema.DYNAMIC_BOUND
        if tensor.allocation:
            high, low = divmod(tensor.allocation.offset, 2**32)
            fields["allocation_info"] = {
                "memory_id": tensor.allocation.arena,
                "memory_offset_low": low,
                "memory_offset_high": high or None,
            }
        if tensor.data and not tensor.external:
            home = self._state if tensor.allocation and self._state else self._constants
            fields["data_buffer_idx"] = home.index(tensor.data)
        if tensor.name is not None:
            location = schema.EXTERNAL if tensor.external else schema.IN_FILE
            fields["extra_tensor_info"] = {"fully_qualified_name": tensor.name, "location": location}
        return fields

    def _delegate(self, delegate: Delegate) -> _Fields:
        return {
            "id": delegate.backend,
            "processed": {"location": schema.SEGMENT, "index": self.segments.add(delegate.blob)},
            "compile_specs": [{"key": key, "value": value} for key, value in delegate.compile_specs],
        }


def _instruction(instruction: Instruction, operators: dict[str, int]) -> tuple[int, _Fields]:
    fields = vars(instruction)
    if isinstance(instruction, KernelCall):
        fields = {**fields, "operator": operators.setdefault(instruction.operator, len(operators))}
    return _INSTRUCTION_TAGS[type(instruction)], fields
