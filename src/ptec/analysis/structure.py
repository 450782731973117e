"""The faults that leave a method without meaning: indices that lead nowhere, and tensors outside their arenas."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptec.pte.model import (
    DelegateCall,
    FreeCall,
    Instruction,
    IntList,
    JumpFalse,
    Method,
    MoveCall,
    OptionalTensorList,
    Tensor,
    TensorList,
)


class Fault(NamedTuple):
    kind: str  # "index", "jump", "tensor", "argument", "kernel", "delegate", "cache", "overwrite", "method" or "limit".
    message: str
    instruction: int | None = None


def operands(instruction: Instruction) -> Sequence[int]:
    """The indices of all the values that an instruction names."""
    match instruction:
        case MoveCall(source, target):
            return source, target
        case JumpFalse(value, _) | FreeCall(value):
            return (value,)
        case _:
            return instruction.args


def structure_faults(method: Method) -> Iterator[Fault]:
    for role, indices in (("an input", method.inputs), ("an output", method.outputs)):
        yield from _outside(method, role, indices)
    for index, value in enumerate(method.values):
        if isinstance(value, Tensor):
            yield from _tensor_faults(method, index, value)
        elif isinstance(value, IntList):
            yield from _outside(method, f"an item of list {index}", value.items)
        elif isinstance(value, TensorList | OptionalTensorList):
            yield from _list_faults(method, index, value)
    for arena, size in enumerate(method.arenas, 1):
        if size < 0:
            yield Fault("tensor", f"arena {arena} has the negative size {size}")
    for position, instruction in enumerate(method.instructions):
        yield from _outside(method, "an argument", operands(instruction), position)
        if isinstance(instruction, JumpFalse) and not 0 <= instruction.destination <= len(method.instructions):
            message = f"it jumps to {instruction.destination}, but there are {len(method.instructions)} instructions"
            yield Fault("jump", message, position)
        if isinstance(instruction, DelegateCall) and not 0 <= instruction.delegate < len(method.delegates):
            yield Fault("index", f"it calls delegate {instruction.delegate} of {len(method.delegates)}", position)


def _outside(method: Method, role: str, indices: Sequence[int], position: int | None = None) -> Iterator[Fault]:
    for index in indices:
        if not 0 <= index < len(method.values):
            yield Fault("index", f"{role} is value {index}, but there are {len(method.values)} values", position)


def _list_faults(method: Method, index: int, value: TensorList | OptionalTensorList) -> Iterator[Fault]:
    optional = isinstance(value, OptionalTensorList)
    for item in value.items:
        # The runtime builds values in order, so a list cannot hold a later one.
        held = method.values[item] if 0 <= item < index else False
        if not isinstance(held, Tensor) and not (optional and (item == -1 or held is None)):
            yield Fault("index", f"list {index} holds value {item}, which is not an earlier tensor")


def _tensor_faults(method: Method, index: int, tensor: Tensor) -> Iterator[Fault]:
    if tensor.dim_order is not None and sorted(tensor.dim_order) != list(range(len(tensor.sizes))):
        yield Fault("tensor", f"value {index}, {tensor}, has the impossible dim order {list(tensor.dim_order)}")
    if tensor.allocation:
        arena, offset = tensor.allocation
        if not 1 <= arena <= len(method.arenas):
            yield Fault("tensor", f"value {index} is in arena {arena}, but there are {len(method.arenas)} arenas")
        elif (end := offset + tensor.nbytes) > (size := method.arenas[arena - 1]):
            yield Fault("tensor", f"value {index}, {tensor}, ends at byte {end:,} of arena {arena}, which has {size:,}")
