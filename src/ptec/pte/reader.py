"""Reads any `.pte` file into an `Executable`. Weights stay on disk until they are asked for.

What cannot be represented is refused here. What can be, but is wrong, is left for `verify`.
"""

import io
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ptec import files, flatbuffer
from ptec.dtypes import DType
from ptec.errors import BadFileError
from ptec.flatbuffer import MalformedError, Span
from ptec.pte import schema
from ptec.pte.model import Allocation, Data, Delegate, EValue, Executable, Instruction, Method, StoredData, Tensor

MAX_FLATBUFFER = 2**31 - 1  # The format's own limit.
MAX_NAME = 4096

_VALUE_TYPES = list(schema.VALUES)
_INSTRUCTION_TYPES = list(schema.INSTRUCTIONS)
_DTYPES = {dtype.value: dtype for dtype in DType}
_Fields = dict[str, Any]
_Fetch = Callable[[int, int], bytes | memoryview]
_Item = TypeVar("_Item")


def read(path: files.StrPath) -> Executable:
    name = os.fspath(path)
    _expect_program(name, files.describe(path))
    try:
        source = _OpenFile(name)
        with mmap.mmap(source.file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return _decode(name, contents, source.fetch)
    except OSError as error:
        raise BadFileError(f"Cannot read {name}: {error.strerror or error}.") from error


def from_bytes(contents: bytes, name: str = "the given data") -> Executable:
    _expect_program(name, files.describe_contents(io.BytesIO(contents)))
    return _decode(name, contents, lambda offset, size: memoryview(contents)[offset : offset + size])


def _expect_program(name: str, kind: str) -> None:
    if kind != files.PTE:
        advice = " Turn it into one with `ptec compile`." if kind == files.PT2 else ""
        raise BadFileError(f"Cannot read {name} as a .pte file: it is {kind}.{advice}")


class _OpenFile:
    """Keeps a file open while any of its `Data` lives. A mapping would crash the process if the file were cut."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.file = open(name, "rb")  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._lock = threading.Lock()
        self._version = self._current_version()

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def fetch(self, offset: int, size: int) -> bytes:
        try:
            with self._lock:
                self.file.seek(offset)
                contents = self.file.read(size)
            unchanged = self._current_version() == self._version
        except OSError as error:
            raise BadFileError(f"Cannot read {self._name}: {error.strerror or error}.") from error
        if not unchanged:
            raise BadFileError(f"Cannot read {self._name}: it has changed since it was loaded. Load it again.")
        return contents


def _decode(name: str, contents: flatbuffer.Buffer, fetch: _Fetch) -> Executable:
    identifier = bytes(contents[4:8])
    if identifier != schema.PTE_IDENTIFIER:
        raise BadFileError(
            f"Cannot read {name}: its format is {identifier.decode()}, but ExecuTorch 1 runs only "
            f"{schema.PTE_IDENTIFIER.decode()}. Compile the model again."
        )
    try:
        end, base = _read_header(contents)
        program = flatbuffer.parse(schema.PROGRAM, contents, end)
        return _Decoder(program, base, len(contents), fetch).executable()
    except MalformedError as error:
        raise BadFileError(
            f"Cannot read {name}: it is cut short or corrupted ({error}). Copy it again, or compile the model again."
        ) from None


def _read_header(contents: flatbuffer.Buffer) -> tuple[int, int]:
    """Where the flatbuffer ends and the segments start. A file with no segments need not have a header."""
    head = bytes(contents[schema.HEADER_OFFSET : schema.HEADER_OFFSET + schema.PTE_HEADER.size])
    magic, length, end, base, size = schema.PTE_HEADER.unpack(head.ljust(schema.PTE_HEADER.size, b"\0"))
    if magic != schema.PTE_HEADER_MAGIC:
        end, base, size = len(contents), 0, 0
    elif length < schema.PTE_HEADER.size - 8 or 0 < base < end:
        raise MalformedError("its header is not valid")
    elif length < schema.PTE_HEADER.size:
        size = 0  # Older headers stop before this field.
    if (expected := max(end, base + size)) > len(contents):
        raise MalformedError(f"it has {len(contents):,} bytes of the {expected:,} that its header declares")
    if end > MAX_FLATBUFFER:
        raise MalformedError("the part before its weights is over the format's limit of 2 GB")
    return end, base


def _at(items: Sequence[_Item] | None, index: int, what: str) -> _Item:
    if not items or not 0 <= index < len(items):
        raise MalformedError(f"it refers to {what} {index}, but has {len(items or ())}")
    return items[index]


def _required(fields: _Fields, name: str) -> Any:
    if fields[name] is None:
        raise MalformedError(f"the required field {name!r} is absent")
    return fields[name]


def _name(fields: _Fields, field: str) -> str:
    name: str = _required(fields, field)
    if len(name) > MAX_NAME:
        raise MalformedError(f"a name is longer than {MAX_NAME} characters")
    return name


def _member(types: list[type], union: tuple[int, _Fields], what: str) -> tuple[type, _Fields]:
    tag, fields = union
    if tag > len(types):
        raise MalformedError(f"{what} is of the unknown kind {tag}")
    for name in fields if types[tag - 1] is not Tensor else ():
        _required(fields, name)
    return types[tag - 1], fields


class _Decoder:
    def __init__(self, program: _Fields, base: int, file_size: int, fetch: _Fetch) -> None:
        self._program = program
        self._fetch = fetch
        self._file_size = self._unspent = file_size
        self._segments = [Span(base + segment["offset"], segment["size"]) for segment in program["segments"] or ()]
        for index, segment in enumerate(self._segments):
            if segment.size and (not base or segment.offset + segment.size > file_size):
                raise MalformedError(f"segment {index} lies outside the file")

    def executable(self) -> Executable:
        named = {
            _name(entry, "key"): self._data(_at(self._segments, entry["segment_index"], "segment"))
            for entry in self._program["named_data"] or ()
        }
        methods = [self._method(plan) for plan in _required(self._program, "execution_plan")]
        return Executable(methods, named, stored=self._data(Span(0, self._file_size)))

    def _data(self, span: Span) -> Data:
        fetch = self._fetch  # Holding `self` would keep the decoded tables alive.
        digest = f"{span.offset}+{span.size}"
        return StoredData(span.size, digest, lambda: fetch(*span) if span.size else b"", span.offset, fetch)

    def _method(self, plan: _Fields) -> Method:
        operators = [
            _name(operator, "name") + ("." + _name(operator, "overload") if operator["overload"] else "")
            for operator in plan["operators"] or ()
        ]
        instructions: list[Instruction] = []
        if not plan["chains"]:
            raise MalformedError("a method has no list of instructions")
        for chain in plan["chains"]:
            instructions += _chain(_required(chain, "instructions"), operators, len(instructions))
        trees = plan["container_meta_type"] or {}
        return Method(
            name=_name(plan, "name"),
            values=[self._value(value["val"]) for value in _required(plan, "values")],
            inputs=list(plan["inputs"] or ()),
            outputs=list(plan["outputs"] or ()),
            instructions=instructions,
            delegates=[self._delegate(delegate) for delegate in _required(plan, "delegates")],
            arenas=list(plan["non_const_buffer_sizes"] or ())[1:],
            input_tree=trees.get("encoded_inp_str") or "",
            output_tree=trees.get("encoded_out_str") or "",
        )

    def _value(self, union: tuple[int, _Fields] | None) -> EValue:
        if union is None:
            raise MalformedError("a value has no contents")
        kind, fields = _member(_VALUE_TYPES, union, "a value")
        if kind is Tensor:
            return self._tensor(fields)
        value: EValue = kind(*fields.values())
        return value

    def _tensor(self, fields: _Fields) -> Tensor:
        sizes, order = _required(fields, "sizes"), _required(fields, "dim_order")
        if fields["scalar_type"] not in _DTYPES:
            raise MalformedError(f"a tensor has the unknown element type {fields['scalar_type']}")
        if len(sizes) > schema.MAX_RANK or len(order) != len(sizes) or min(sizes, default=0) < 0:
            raise MalformedError(f"a tensor's sizes are not valid, or are more than {schema.MAX_RANK}")
        if fields["storage_offset"]:
            raise MalformedError("a tensor has a storage offset")
        tensor = Tensor(
            _DTYPES[fields["scalar_type"]],
            sizes,
            dynamic=fields["shape_dynamism"] != schema.STATIC,
            unbounded=fields["shape_dynamism"] == schema.DYNAMIC_UNBOUND,
            dim_order=None if order == tuple(range(len(order))) else order,
        )
        if place := fields["allocation_info"]:
            offset = place["memory_offset_high"] << 32 | place["memory_offset_low"]
            tensor.allocation = Allocation(place["memory_id"], offset)
        if extra := fields["extra_tensor_info"]:
            tensor.external = extra["location"] == schema.EXTERNAL
            if tensor.external or extra["fully_qualified_name"] is not None:
                tensor.name = _name(extra, "fully_qualified_name")
        if fields["data_buffer_idx"] and not tensor.external:
            room = self._room(fields["data_buffer_idx"], planned=tensor.allocation is not None)
            if tensor.nbytes > room.size:
                raise MalformedError(f"the data of a {tensor} tensor runs past the end of its segment")
            tensor.data = self._data(Span(room.offset, tensor.nbytes))
        return tensor

    def _room(self, index: int, planned: bool) -> Span:
        """From where a tensor's data starts to the end of what holds it."""
        program = self._program
        home = _at(program["mutable_data_segments"], 0, "state segment") if planned else program["constant_segment"]
        if not planned and not (home and home["offsets"]):
            return _at(program["constant_buffer"], index, "constant")["storage"] or Span(0, 0)
        segment = _at(self._segments, home["segment_index"], "segment")
        offset = _at(home["offsets"], index, "constant")
        return Span(segment.offset + offset, segment.size - offset)

    def _delegate(self, fields: _Fields) -> Delegate:
        blob = _required(fields, "processed")
        if blob["location"] == schema.SEGMENT:
            span = _at(self._segments, blob["index"], "segment")
        elif blob["location"] == schema.INLINE:
            span = _required(_at(self._program["backend_delegate_data"], blob["index"], "delegate data"), "data")
        else:
            raise MalformedError(f"a delegate's data is in the unknown place {blob['location']}")
        specs = tuple((_name(spec, "key"), self._copy(spec["value"])) for spec in fields["compile_specs"] or ())
        return Delegate(_name(fields, "id"), self._data(span), specs)

    def _copy(self, span: Span | None) -> bytes:
        if span is None:
            return b""
        self._unspent -= span.size
        if self._unspent < 0:
            raise MalformedError("its delegates' options add up to more than the file")
        return bytes(self._fetch(*span))


def _chain(entries: list[_Fields], operators: list[str], start: int) -> list[Instruction]:
    """Chains run one after another, so they are joined, and jumps are counted from the start of the first."""
    instructions = []
    for entry in entries:
        kind, fields = _member(_INSTRUCTION_TYPES, _required(entry, "instr_args"), "an instruction")
        if "operator" in fields:
            fields["operator"] = _at(operators, fields["operator"], "operator")
        if fields.get("destination", -1) >= 0:
            fields["destination"] += start
        instructions.append(kind(**fields))
    return instructions
