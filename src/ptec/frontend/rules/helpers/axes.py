"""Small steps along one axis, which many rules share."""

from typing import cast

from ptec import ops, shapes
from ptec.dtypes import DType
from ptec.frontend.rules.helpers.windows import pad_axis
from ptec.ir import Value
from ptec.ops import Builder, with_dim
from ptec.shapes import Condition, Dim, Scalar, Shape

_LONGEST_AXIS = 2**31 - 1


def flat(b: Builder, x: Value) -> Value:
    return b.reshape(x, [x.numel])


def with_axis(b: Builder, x: Value, axis: int | None) -> tuple[Value, int]:
    """`x` and an axis that it has, counted from the first. A 0-d tensor gets one, and None stands for all."""
    return (flat(b, x), 0) if axis is None or not x.rank else (x, axis % x.rank)


def reduced_shape(x: Value, axis: int | None, keep: bool) -> Shape:
    gone = range(x.rank) if axis is None or not x.rank else [axis % x.rank]
    return tuple(1 if at in gone else dim for at, dim in enumerate(x.shape) if keep or at not in gone)


def along(b: Builder, vector: Value, axis: int, rank: int) -> Value:
    """`vector` such that it broadcasts along `axis`."""
    return b.reshape(vector, with_dim((1,) * rank, axis % rank, vector.numel))


def positions(b: Builder, x: Value, axis: int) -> Value:
    """Each element's index along `axis`, to be broadcast."""
    return along(b, b.arange(x.shape[axis]), axis, x.rank)


def shifted(b: Builder, x: Value, axis: int, distance: int, fill: Scalar) -> Value:
    """`x` moved towards the end of `axis`."""
    return b.slice(pad_axis(b, x, axis, distance, 0, fill), axis, 0, x.shape[axis])


def bits_of(size: Dim) -> int:
    """How many bits the largest value of `size` has."""
    return int(max(min(shapes.upper(size), _LONGEST_AXIS), 0)).bit_length()


def count_true(b: Builder, mask: Value, axis: int) -> Value:
    return b.reduce(ops.SUM, b.cast(mask, DType.int64), [axis])


def forbid(b: Builder, faults: Value, message: str) -> None:
    """Makes the call fail if any element of a mask is set."""
    found = b.item(b.reduce(ops.ANY, faults, range(faults.rank)))
    b.guard(shapes.negate(cast(Condition, found)), message)
