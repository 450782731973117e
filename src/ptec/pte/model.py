"""What a `.pte` file holds, without its encoding: the writer takes this and the reader gives it."""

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
        bound = " (unbounded)" if self.unbounded else " (upper bound)" if self.dynamic else ""
        return f"{self.dtype}[{', '.join(map(str, self.sizes))}]{bound}"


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
