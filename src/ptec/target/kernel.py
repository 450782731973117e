"""One kernel of the runtime: its signature, and which calls it gets right."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ptec.dtypes import DType
from ptec.target.call import Call, TensorLike, rank, tensors_in
from ptec.target.limits import MAX_RANK, Limit

SHARED = ""  # In `Kernel.dtypes`, the key for the tensors that are not named. They must all have one dtype.


class Parameter(NamedTuple):
    name: str
    type: str  # As in the schema, without alias marks or sizes, and with SymInt as int.


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]
    outs: tuple[Parameter, ...]
    library: str  # "portable", "optimized", "quantized", "prim" or "llama".
    since: str  # The first release that has it.
    functional: str | None  # The functional overload with the same parameters.
    dtypes: Mapping[str, frozenset[DType]]  # By the name of a parameter or out.
    limits: tuple[Limit, ...]
    in_place: bool = False  # The first out may coincide exactly with any input of its shape and dtype.
    updates_self: bool = False  # The out may coincide exactly with `self`, if no other input overlaps that.

    def __repr__(self) -> str:
        return self.name

    @property
    def argument_count(self) -> int:
        """How many values a call passes. All but the primitives take one more, for the returned value."""
        count = len(self.parameters) + len(self.outs)
        return count if self.library == "prim" else count + 1

    def refusal(self, arguments: Mapping[str, object], outputs: Sequence[TensorLike]) -> str | None:
        """Why a call that is valid in eager would fail, abort or differ on the runtime, or None if it is good."""
        shared = set()
        for name, tensor in self._tensors(arguments, outputs):
            key = name if name in self.dtypes else SHARED
            if tensor.dtype not in self.dtypes[key]:
                return f"`{name}` cannot be {tensor.dtype}"
            if rank(tensor) > MAX_RANK:
                return f"`{name}` has rank {rank(tensor)}, and the limit is {MAX_RANK}"
            if key == SHARED:
                shared.add(tensor.dtype.name)
        if len(shared) > 1:
            return f"it cannot mix {' and '.join(sorted(shared))}"
        call = Call(arguments, outputs)
        return next((limit.reason for limit in self.limits if limit.is_broken(call)), None)

    def _tensors(
        self, arguments: Mapping[str, object], outputs: Sequence[TensorLike]
    ) -> Iterator[tuple[str, TensorLike]]:
        for name, value in arguments.items():
            for tensor in tensors_in([value]):
                yield name, tensor
        if self.outs:
            for index, tensor in enumerate(outputs):
                yield self.outs[min(index, len(self.outs) - 1)].name, tensor  # A list takes all the outputs.
