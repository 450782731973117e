"""Element types, named as in PyTorch and numbered as in the `.pte` format."""

from enum import Enum


class DType(Enum):
    """An element type. The value is its number in a `.pte` file."""

    uint8 = 0
    int8 = 1
    int16 = 2
    int32 = 3
    int64 = 4
    float16 = 5
    float32 = 6
    float64 = 7
    complex32 = 8
    complex64 = 9
    complex128 = 10
    bool = 11
    qint8 = 12
    quint8 = 13
    qint32 = 14
    bfloat16 = 15
    quint4x2 = 16
    quint2x4 = 17
    bits16 = 22
    float8_e5m2 = 23
    float8_e4m3fn = 24
    float8_e5m2fnuz = 25
    float8_e4m3fnuz = 26
    uint16 = 27
    uint32 = 28
    uint64 = 29

    __hash__ = object.__hash__  # Enum's own is written in Python, and analyses ask for it at every value.

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    @property
    def itemsize(self) -> int:
        return _ITEMSIZE.get(self, 1)


_ITEMSIZE = {
    **dict.fromkeys((DType.int16, DType.uint16, DType.float16, DType.bfloat16, DType.bits16), 2),
    **dict.fromkeys((DType.int32, DType.uint32, DType.qint32, DType.float32, DType.complex32), 4),
    **dict.fromkeys((DType.int64, DType.uint64, DType.float64, DType.complex64), 8),
    DType.complex128: 16,
}

HALVES = frozenset({DType.float16, DType.bfloat16})
FLOATS = HALVES | {DType.float32, DType.float64}
INTEGERS = frozenset({DType.uint8, DType.int8, DType.int16, DType.int32, DType.int64})
COMPLEXES = frozenset({DType.complex32, DType.complex64, DType.complex128})
