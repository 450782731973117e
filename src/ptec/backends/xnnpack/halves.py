"""Storing half-precision weights as float16. XNNPACK widens them as it packs them, and computes in float32."""

import numpy as np
import torch

from ptec.dtypes import HALVES, DType
from ptec.ir import Value
from ptec.ops import Weight
from ptec.pte.model import Data

_FLOAT16 = torch.finfo(torch.float16)


def _has_the_range(filter: Value, biases: list[Value]) -> bool:
    """The largest weight of each channel must keep all its bits. What the others lose is then too small to matter."""
    least, most = filter.weight.tensor().flatten(1).aminmax(dim=1)
    peaks = torch.maximum(-least, most)
    fits = (peaks == 0) | (peaks >= _FLOAT16.smallest_normal) & (peaks <= _FLOAT16.max)
    return bool(fits.all()) and all(bias.weight.tensor().abs().max() <= _FLOAT16.max for bias in biases)


def _half(constant: Value) -> Value:
    type = constant.type._replace(dtype=DType.float16)
    return Value(type, weight=Weight(type, torch.Tensor.half, [constant.weight]))


def widened(halves: Data) -> Data:
    """The same numbers in float32."""

    def read() -> memoryview:
        return np.frombuffer(halves.read(), np.float16).astype(np.float32).data

    return Data(2 * halves.size, f"{halves.digest} widened", read)


def narrowed(kind: str, filter: Value, *bias: Value) -> list[Value]:
    """The constants of a node of that kind: in float16 if the model holds them in half precision and they fit."""
    # A convolution reads its bias in the type of its filter, whatever the bias says.
    narrow, wide = ([], list(bias)) if kind == "FullyConnected" else (list(bias), [])
    types = filter.weight.stored_as.union(*(part.weight.stored_as for part in narrow))
    if kind == "DepthwiseConv2d" or not types or not types <= HALVES or not _has_the_range(filter, narrow):
        return [filter, *bias]
    return [*map(_half, (filter, *narrow)), *wide]
