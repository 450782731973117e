"""New tensors, conversions, and scalars read from tensors."""

import math
from collections.abc import Sequence
from typing import Any

from ptec import shapes
from ptec.dtypes import FLOATS, DType
from ptec.frontend.importer.calls import Importer, widened
from ptec.frontend.importer.registry import rule
from ptec.ir import Value
from ptec.ops import element_range
from ptec.ops.builder import Operand
from ptec.shapes import Dim, Expr, Scalar


def _filler(name: str, constant: float | None) -> None:
    def fill(b: Importer, sizes: Sequence[Dim], value: Any = constant, **_: Any) -> Value:
        for size in sizes:
            b.guard(shapes.less_equal(0, size), "a size is negative")
        return b.full(sizes, value, b.exact_dtype)

    rule(name, f"prims::{name}", exact=True)(fill)
    rule(f"{name}_like", exact=True)(lambda b, x, *value, **_: fill(b, x.shape, *value))
    rule(f"new_{name}", exact=True)(lambda b, x, sizes, *value, **_: fill(b, sizes, *value))


for _name, _constant in {"zeros": 0, "empty": 0, "ones": 1, "full": None}.items():
    _filler(_name, _constant)


@rule("empty_strided", "empty_permuted", "prims::empty_strided", "prims::empty_permuted", exact=True)
def empty_with_layout(b: Importer, sizes: Sequence[Dim], *_: Any, **__: Any) -> Value:
    return b.full(sizes, 0, b.exact_dtype)


rule("new_empty_strided", exact=True)(lambda b, x, sizes, *_, **__: empty_with_layout(b, sizes))


@rule("fill", "zero", "prims::fill", exact=True)
def fill(b: Importer, x: Value, value: Value | Scalar = 0) -> Value:
    return b.full(x.shape, value, x.dtype)


@rule("copy", exact=True)
def copy(b: Importer, x: Value, source: Value | Scalar, *_: Any) -> Value:
    return b.full(x.shape, source, x.dtype)


@rule("scalar_tensor", "prims::scalar_tensor", exact=True)
def scalar_tensor(b: Importer, value: Scalar, **_: Any) -> Value:
    return b.scalar(value, b.exact_dtype)


@rule("arange")
def arange(b: Importer, *limits: Any, **_: Any) -> Value:
    start, end, step = (0, limits[0], 1) if len(limits) == 1 else (*limits, 1)[:3]
    if float in map(shapes.kind_of, (start, end, step)):
        length = shapes.apply("ceil", (end - start) / step)
        steps = b.cast(b.arange(shapes.maximum(length, 0)), DType.float64)
        return b.add(b.mul(steps, step), start)
    length = -((start - end) // step)
    b.guard(shapes.less_equal(0, length), "arange runs away from its end")
    length = length if isinstance(length, Expr) else max(length, 0)
    return b.arange(length, start) if step == 1 else b.add(b.mul(b.arange(length), step), start)


@rule("prims::iota")
def iota(b: Importer, length: Dim, *, start: Dim, step: Dim, **_: Any) -> Value:
    return b.add(b.mul(b.arange(length), step), start)


@rule("linspace")
def linspace(b: Importer, start: Operand, end: Operand, steps: Dim, **_: Any) -> Any:
    if steps == 1:
        return b.full([1], start, b.dtype)
    if b.dtype not in FLOATS:
        return NotImplemented
    share = b.div(b.cast(b.arange(steps), DType.float64), shapes.maximum(steps - 1, 1))
    first, last = (b.scalar(x, DType.float64) for x in (start, end))
    return b.add(b.mul(b.sub(1, share), first), b.mul(share, last))


@rule("eye")
def eye(b: Importer, *sizes: Dim, **_: Any) -> Value:
    return b.elementwise("eq", b.unsqueeze(b.arange(sizes[0]), 1), b.arange(sizes[-1]))


@rule("to", "prims::device_put", "_to_copy", "type_as", "prims::convert_element_type", exact=True)
def convert(b: Importer, x: Value, *_: Any, **__: Any) -> Value:
    return b.cast(x, b.exact_dtype)


@rule("sym_size.int", "size.int", exact=True)
def size(b: Importer, x: Value, axis: int) -> Dim:
    return x.shape[axis]


@rule("sym_numel", "numel", exact=True)
def numel(b: Importer, x: Value) -> Dim:
    return x.numel


@rule("item", "prims::item", "_local_scalar_dense", exact=True)
def item(b: Importer, x: Value) -> Scalar:
    return b.item(b.cast(x, widened(x.dtype)), *element_range(x))


@rule("is_nonzero", exact=True)
def is_nonzero(b: Importer, x: Value) -> Scalar:
    return b.item(b.cast(x, DType.bool))


@rule("_assert_tensor_metadata", "_print", exact=True)
def ignored(b: Importer, *_: Any, **__: Any) -> None:
    """Types are fixed in the file, and a device has nowhere to print."""


@rule("sym_constrain_range", "sym_constrain_range_for_size", exact=True)
def constrain_range(b: Importer, value: Dim, *, min: int | None, max: int | None) -> None:
    lo = -math.inf if min is None else min
    hi = math.inf if max is None else max
    checks = [shapes.less_equal(*pair) for pair in ((lo, value), (value, hi)) if not any(map(_is_infinite, pair))]
    b.guard(shapes.all_of(*checks), f"the model checks that a value is between {lo} and {hi}")


def _is_infinite(value: Scalar) -> bool:
    return isinstance(value, float) and math.isinf(value)


@rule("_assert_async", exact=True)
def assert_tensor(b: Importer, x: Value, message: str = "an assertion of the model failed") -> None:
    b.guard(b.item(b.cast(x, DType.bool)), message)  # type: ignore[arg-type]
