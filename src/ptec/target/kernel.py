"""One kernel of the runtime: its signature, and which calls it gets right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ptec.dtypes import DType


class TensorLike(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[object, ...]:
        """Each size is an int, or any other object if it is dynamic."""


class Parameter(NamedTuple):
    name: str
    type: str  # As in the schema, without alias marks or sizes, and with SymInt as int.


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]
    outs: tuple[Parameter, ...]
    library: str  # "portable", "optimized", "quantized", "prim" or "llama".
    since: str  # The first release that has it.
    functional: str | None  # The functional overload with the same parameters.
    in_place: bool  # The out may coincide exactly with an input of its shape and dtype.
    caveat: str = ""  # Data on which it differs from eager.

    @property
    def argument_count(self) -> int:
        """How many values a call passes. All but the primitives take one more, for the returned value."""
        return len(self.parameters) + len(self.outs) + (self.library != "prim")

    def refusal(self, arguments: Mapping[str, object], outputs: Sequence[TensorLike]) -> str | None:
        """Why this call would fail, abort or differ from eager on the runtime, or None if it is good."""
        return None
