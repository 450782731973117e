"""Calling a kernel in another element type when it does not take the one at hand."""

from typing import Any

from ptec.dtypes import HALVES, DType
from ptec.errors import UnsupportedError
from ptec.ir import TensorType, Value
from ptec.ops import Builder

_WIDER = {**dict.fromkeys(HALVES, DType.float32), **dict.fromkeys((DType.bool, DType.uint8), DType.int64)}
_WIDER |= dict.fromkeys((DType.int8, DType.int16, DType.int32), DType.int64)


def call(b: Builder, name: str, *arguments: Any, type: TensorType) -> Value:
    try:
        return b.call(name, *arguments, type=type)
    except UnsupportedError:
        narrow = [x.dtype for x in arguments if isinstance(x, Value)][-1:]
        if not narrow or narrow[0] not in _WIDER:
            raise
    [dtype], wide = narrow, _WIDER[narrow[0]]
    widened = [b.cast(x, wide) if isinstance(x, Value) and x.dtype is dtype else x for x in arguments]
    return b.cast(b.call(name, *widened, type=type._replace(dtype=wide) if type.dtype is dtype else type), type.dtype)
