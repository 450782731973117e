"""Refusing sizes that no device has memory for, or that the file cannot hold."""

from collections.abc import Iterable, Iterator

from ptec import ops
from ptec.errors import ShapeError
from ptec.ir import Function, TensorType, Value
from ptec.notes import Origin
from ptec.pte.text import size_text
from ptec.shapes import symbols_in

LARGEST_SIZE = 2**31 - 1  # The file keeps each size in 32 bits.
MOST_BYTES = 1 << 40
_UNBOUNDED = 1 << 62  # Of a size that depends on data, it may only be known that it fits in 64 bits.


def advice(types: Iterable[TensorType]) -> str:
    """Names the bounds that make these tensors as large as they are."""
    symbols = sorted(symbols_in(type.shape for type in types), key=lambda symbol: (-symbol.hi, str(symbol)))
    if not symbols:
        return "Use smaller sizes."
    bounds = ", ".join(f"{symbol} (now {symbol.hi:,})" for symbol in symbols)
    return f"Lower the upper bound of {bounds}: a Dim's max, `bounds`, --bound, or a torch._check."


def too_much(subject: str, size: int, types: Iterable[TensorType]) -> ShapeError:
    return ShapeError(
        f"{subject} needs {size_text(size)}, which is more than any device has: the limit is "
        f"{size_text(MOST_BYTES)}. ExecuTorch plans its memory for the largest sizes. {advice(types)}"
    )


def _tensors(function: Function) -> Iterator[tuple[TensorType, Origin, bool]]:
    """Each with where it comes from, and whether it takes memory. A broadcast may never be written out."""
    for entry in function.inputs:
        if isinstance(entry.value, Value):
            yield TensorType(entry.value.dtype, entry.shape), Origin(code=f"input {entry.name}"), True
    broadcasts: set[Value] = set()
    for node in function.body.walk():
        is_moved = node.op in (ops.RESHAPE, ops.PERMUTE, ops.SLICE) and node.inputs[0] in broadcasts
        if node.op is ops.EXPAND or is_moved:
            broadcasts.add(node.output)
        for value in node.outputs:
            if value.users:
                yield value.type, node.origin, value not in broadcasts


def refuse_absurd_sizes(function: Function) -> None:
    """A size without any bound is left alone: the passes may yet remove its tensor."""
    inputs = [entry.value.type for entry in function.inputs if isinstance(entry.value, Value)]
    declared = symbols_in(type.shape for type in inputs)
    for type, origin, takes_memory in _tensors(function):
        largest = max(type.bounds, default=0)
        if largest <= LARGEST_SIZE and not (takes_memory and type.max_bytes > MOST_BYTES):
            continue
        from_data = symbols_in(type.shape) - declared
        if largest > LARGEST_SIZE and any(symbol.hi >= _UNBOUNDED for symbol in from_data):
            continue
        causes = [type, *inputs] if from_data else [type]  # The bound of `nonzero` follows from its operand's.
        subject = f"The tensor {type} {str(origin).strip()}"
        if largest > LARGEST_SIZE:
            raise ShapeError(
                f"{subject} has a size of up to {largest:,}, but the file holds none over {LARGEST_SIZE:,}. "
                f"{advice(causes)}"
            )
        raise too_much(subject, type.max_bytes, causes)
