"""A call of a kernel, and what can be told about its sizes and scalars at compile time.

A size or scalar that is known only at run time is any object but a number. Its `lo`, `hi` and `kind` are used if it
has them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from ptec.dtypes import FLOATS, HALVES, INTEGERS, DType

_LARGEST = {DType.float16: 65504.0, DType.bfloat16: (2 - 2**-7) * 2.0**127, DType.float32: (2 - 2**-23) * 2.0**127}


class TensorLike(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[object, ...]: ...


class Call:
    """The arguments are attributes, under their names in the schema. One that the kernel lacks is None."""

    def __init__(self, arguments: Mapping[str, object], outputs: Sequence[TensorLike]) -> None:
        self._arguments = arguments
        self.outs = outputs

    def __getattr__(self, name: str) -> Any:
        return self._arguments.get(name)

    @property
    def out(self) -> TensorLike:
        return self.outs[0]

    @property
    def inputs(self) -> list[TensorLike]:
        return tensors_in(self._arguments.values())

    @property
    def scalars(self) -> list[Any]:
        """The arguments that stand for an element."""
        names = ("other", "value", "fill_value", "s", "min", "max", "min_val", "max_val", "alpha", "negative_slope")
        return [value for value in map(self._arguments.get, names) if value is not None and not hasattr(value, "shape")]


def tensors_in(values: Iterable[Any]) -> list[TensorLike]:
    """The tensors among `values`, and in the lists among them."""
    found = []
    for value in values:
        if hasattr(value, "shape"):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_in(value)
    return found


def rank(tensor: TensorLike) -> int:
    return len(tensor.shape)


def is_static(tensor: TensorLike) -> bool:
    return all(isinstance(size, int) for size in tensor.shape)


def is_empty(tensor: TensorLike) -> bool:
    """Whether it is sure to have no elements."""
    return 0 in tensor.shape


def least(value: Any) -> float:
    return value if isinstance(value, int | float) else getattr(value, "lo", -math.inf)


def most(value: Any) -> float:
    return value if isinstance(value, int | float) else getattr(value, "hi", math.inf)


def may_be(number: int, value: object) -> bool:
    return least(value) <= number <= most(value)


def kind(scalar: object) -> type:
    """bool, int or float."""
    return type(scalar) if isinstance(scalar, int | float) else getattr(scalar, "kind", int)


def overflows(scalar: object, dtype: DType) -> bool:
    """Whether `scalar` is a number outside the range of `dtype`."""
    if not isinstance(scalar, int | float):
        return False
    if dtype in INTEGERS:
        span = 256**dtype.itemsize
        lowest = 0 if dtype is DType.uint8 else -span // 2
        return not lowest <= scalar < lowest + span
    return math.isfinite(scalar) and abs(scalar) > _LARGEST.get(dtype, math.inf)


def rounds_in_half(scalar: object, dtype: DType) -> bool:
    """Whether `dtype` is a 16-bit float that may not hold `scalar` exactly."""
    if dtype not in HALVES:
        return False
    if not isinstance(scalar, int | float) or overflows(scalar, dtype):
        return True
    bits, finest = (11, -24) if dtype is DType.float16 else (8, -133)
    return math.isfinite(scalar) and scalar % 2.0 ** max(math.frexp(scalar)[1] - bits, finest) != 0


def promoted(tensors: Iterable[TensorLike]) -> DType:
    """The dtype that the runtime computes in. Unlike eager, it gives 0-d tensors a full say."""
    dtypes = {tensor.dtype for tensor in tensors}
    rivals = dtypes & FLOATS or dtypes - {DType.bool} or dtypes
    widest = max(rivals, key=lambda dtype: dtype.itemsize)
    if sum(dtype.itemsize == widest.itemsize for dtype in rivals) > 1:
        return DType.float32 if widest in FLOATS else DType.int16
    return widest
