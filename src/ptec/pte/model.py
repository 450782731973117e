"""What a `.pte` file holds, without its encoding: the writer takes this and the reader gives it."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ptec.dtypes import DType


@dataclass(frozen=True, eq=False)
class Data:
    """Bytes that are fetched only when they are written. Data with equal digests is stored once."""

    size: int
    digest: str
    read: Callable[[], bytes | memoryview]

    def head(self, size: int) -> memoryview:
        """Up to `size` bytes from its start."""
        return memoryview(self.read()).cast("B")[:size]


@dataclass(frozen=True, eq=False)
class StoredData(Data):
    """Bytes of a file that was read."""

    offset: int
    fetch: Callable[[int, int], bytes | memoryview]

    def head(self, size: int) -> memoryview:
        return memoryview(self.fetch(self.offset, min(size, self.size)))


@dataclass(frozen=True, eq=False)
class JoinedData(Data):
    """Pieces with zeros between them, which are written one at a time."""

    pieces: tuple[tuple[int, Data], ...]  # Each with its offset. The first is at 0, and the last ends the whole.

    @classmethod
    def of(cls, *pieces: tuple[int, Data]) -> "JoinedData":
        size = pieces[-1][0] + pieces[-1][1].size

        def read() -> memoryview:
            whole = memoryview(bytearray(size))
            for offset, piece in pieces:
                whole[offset : offset + piece.size] = piece.head(piece.size)
            return whole

        layout = repr([(offset, piece.digest) for offset, piece in pieces])
        return cls(size, hashlib.sha256(layout.encode()).hexdigest(), read, pieces)

    def head(self, size: int) -> memoryview:
        first = self.pieces[0][1]
        return first.head(size) if size <= first.size else super().head(size)


class Allocation(NamedTuple):
    arena: int  # Counts from 1.
    offset: int


@dataclass
class Tensor:
    """A constant has only `data`, state has both `data` and `allocation`, and the caller's tensor has neither."""

    dtype: DType
    sizes: tuple[int, ...]  # Upper bounds, if `dynamic`.
    dynamic: bool = False
    dim_order: tuple[int, ...] | None = None  # None is row-major.
    allocation: Allocation | None = None
    data: Data | None = None
    name: str | None = None
    external: bool = False  # The contents are in a `.ptd` file, under `name`.
    unbounded: bool = False  # `sizes` are not bounds. Only a runtime built on ATen takes this.

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize

    def __str__(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.sizes))}]"
        if self.unbounded:
            return f"{text} (unbounded)"
        return f"{text} (upper bound)" if self.dynamic else text


@dataclass
class IntList:
    items: tuple[int, ...]  # Indices of values.


@dataclass
class DoubleList:
    items: tuple[float, ...]


@dataclass
class BoolList:
    items: tuple[bool, ...]


@dataclass
class TensorList:
    items: tuple[int, ...]  # Indices of values.


@dataclass
class OptionalTensorList:
    items: tuple[int, ...]  # Indices of values; -1 is None.


EValue = bool | int | float | str | Tensor | IntList | DoubleList | BoolList | TensorList | OptionalTensorList | None


@dataclass
class Delegate:
    backend: str
    blob: Data
    compile_specs: tuple[tuple[str, bytes], ...] = ()
    inline: Data | None = None  # A blob to the same effect that holds its weights itself, for the writer to choose.


@dataclass
class KernelCall:
    operator: str  # As the runtime registers it: "aten::add.out", "aten::copy_".
    args: tuple[int, ...]


@dataclass
class DelegateCall:
    delegate: int
    args: tuple[int, ...]


@dataclass
class MoveCall:
    source: int
    target: int


@dataclass
class JumpFalse:
    condition: int
    destination: int


@dataclass
class FreeCall:
    value: int


Instruction = KernelCall | DelegateCall | MoveCall | JumpFalse | FreeCall


@dataclass
class Method:
    name: str
    values: list[EValue] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    delegates: list[Delegate] = field(default_factory=list)
    arenas: list[int] = field(default_factory=list)  # Sizes in bytes; arenas[0] is arena 1.
    input_tree: str = ""  # Serialized pytree specs, which the runtime does not read.
    output_tree: str = ""


@dataclass
class Executable:
    methods: list[Method]
    named_data: dict[str, Data] = field(default_factory=dict)  # What delegates look up by key.
    stored: Data | None = None  # The whole file, if this was read from one.
    alignment: int = 1  # The least alignment of each piece of data in the file, beyond what the writer always gives.

    @property
    def operators(self) -> list[str]:
        """The kernels that it calls."""
        calls = (call for method in self.methods for call in method.instructions)
        return sorted({call.operator for call in calls if isinstance(call, KernelCall)})
