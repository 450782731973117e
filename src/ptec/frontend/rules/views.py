"""Views and other rearrangements."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from ptec import shapes
from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.ir import Value
from ptec.ops import with_dim
from ptec.shapes import Dim, less, less_equal, maximum, minimum, product

_NO_END = 2**62


def from_end(index: Dim, size: Dim) -> Dim:
    """An index that counts from the end if it is negative, as one that does not."""
    wrapped: Dim = shapes.select(less(index, 0), index + size, index)
    return wrapped


@rule(
    "alias", "alias_copy", "detach", "detach_copy", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", exact=True
)
@rule("_lazy_clone", "positive", "prims::clone", "prims::view_of", "prims::copy_strided", exact=True)
def unchanged(b: Importer, x: Value, *_: Any, **__: Any) -> Value:
    return x


def _resolved(sizes: Sequence[Dim], count: Dim) -> list[Dim]:
    return [count // product(s for s in sizes if s != -1) if size == -1 else size for size in sizes]


@rule("view.default", "view_copy.default", "reshape", "_unsafe_view", "_reshape_alias", "prims::reshape", exact=True)
def reshape(b: Importer, x: Value, sizes: Sequence[Dim], *_: Any) -> Value:
    shape = _resolved(sizes, x.numel)
    if not shapes.same(product(shape), x.numel):  # A product of sizes that `Lengths` would have corrected singly.
        shape = [maximum(size, 0) for size in shape]
    return b.reshape(x, shape)


@rule("view_as", "reshape_as", exact=True)
def reshape_as(b: Importer, x: Value, other: Value) -> Value:
    return b.reshape(x, other.shape)


@rule("flatten.using_ints", "prims::collapse", "prims::collapse_view", exact=True)
def flatten(b: Importer, x: Value, first: int, last: int) -> Value:
    shape = x.shape or (1,)
    first, end = first % len(shape), last % len(shape) + 1
    return b.reshape(x, (*shape[:first], product(shape[first:end]), *shape[end:]))


@rule("unflatten.int", exact=True)
def unflatten(b: Importer, x: Value, axis: int, sizes: Sequence[Dim]) -> Value:
    axis %= x.rank
    return b.reshape(x, (*x.shape[:axis], *_resolved(sizes, x.shape[axis]), *x.shape[axis + 1 :]))


rule("prims::split_dim", exact=True)(lambda b, x, axis, outer: unflatten(b, x, axis, [outer, -1]))


@rule("unsqueeze", "unsqueeze_copy", exact=True)
def unsqueeze(b: Importer, x: Value, axis: int) -> Value:
    return b.unsqueeze(x, axis)


@rule("squeeze", "squeeze_copy", "prims::squeeze", exact=True)
def squeeze(b: Importer, x: Value, axes: int | Sequence[int] | None = None) -> Value:
    """A dynamic axis stays even on a call where it is 1, since a tensor's rank is fixed in the file."""
    if isinstance(axes, int):
        axes = [axes]
    chosen = range(x.rank) if axes is None else axes
    return b.squeeze(x, *(axis for axis in chosen if x.rank and x.shape[axis] == 1))


@rule("permute", "permute_copy", "prims::transpose", exact=True)
def permute(b: Importer, x: Value, order: Sequence[int]) -> Value:
    return b.permute(x, order)


@rule("transpose.int", "transpose_copy", "swapaxes", "swapdims", "t", "t_copy", exact=True)
def transpose(b: Importer, x: Value, first: int = 0, second: int = -1) -> Value:
    return b.transpose(x, first, second) if x.rank else x


@rule("expand", "expand_copy", "broadcast_to", exact=True)
def expand(b: Importer, x: Value, sizes: Sequence[Dim], **_: Any) -> Value:
    x = b.with_rank(x, len(sizes))
    shape = [dim if size == -1 else size for dim, size in zip(x.shape, sizes, strict=True)]
    for axis, (dim, size) in enumerate(zip(x.shape, shape, strict=True)):
        # As that of `x[:1]`, which is 1 unless `x` is empty.
        if isinstance(dim, shapes.Expr) and dim.hi == 1 and not shapes.same(dim, size):
            b.guard(shapes.any_of(shapes.equal(dim, 1), shapes.equal(size, 0)), "an empty axis cannot be expanded")
            x = b.take(x, axis, b.full([size], 0, DType.int64))
    return b.expand(x, shape)


@rule("prims::broadcast_in_dim", exact=True)
def broadcast_in_dim(b: Importer, x: Value, sizes: Sequence[Dim], places: Sequence[int]) -> Value:
    own = dict(zip(places, x.shape, strict=True))
    return b.expand(b.reshape(x, (own.get(axis, 1) for axis in range(len(sizes)))), sizes)


@rule("expand_as", exact=True)
def expand_as(b: Importer, x: Value, other: Value) -> Value:
    return expand(b, x, other.shape)


@rule("repeat", exact=True)
def repeat(b: Importer, x: Value, counts: Sequence[Dim]) -> Value:
    x = b.with_rank(x, len(counts))
    for axis, count in enumerate(counts):
        if count != 1:
            copies = b.expand(b.unsqueeze(x, axis), (*x.shape[:axis], count, *x.shape[axis:]))
            x = b.reshape(copies, with_dim(x.shape, axis, count * x.shape[axis]))
    return x


def _window(size: Dim, start: Dim | None, end: Dim | None, step: Dim) -> tuple[Dim, Dim]:
    """The first index and the length of a Python slice."""
    if not isinstance(step, int):
        raise UnsupportedError("its step is known only at run time")

    def clamped(index: Dim) -> Any:
        if isinstance(index, int) and abs(index) >= _NO_END:
            return size if index > 0 else 0
        return minimum(maximum(from_end(index, size), 0), size)

    first = 0 if start is None else clamped(start)
    last = size if end is None else clamped(end)
    return first, shapes.ceil_div(maximum(last - first, 0), step)


@rule("slice.Tensor", "slice_copy.Tensor", exact=True)
def slice_(b: Importer, x: Value, axis: int, start: Dim | None, end: Dim | None, step: int) -> Value:
    return b.slice(x, axis, *_window(x.shape[axis], start, end, step), step)


@rule("slice_scatter", exact=True)
def slice_scatter(b: Importer, x: Value, update: Value, axis: int, start: Any, end: Any, step: int) -> Value:
    first, length = _window(x.shape[axis], start, end, step)
    update = b.expand(b.cast(update, x.dtype), with_dim(x.shape, axis % x.rank, length))
    return b.write_slice(x, update, axis, first, step)


def _checked_start(b: Importer, size: Dim, start: Dim, length: Dim) -> Dim:
    start = from_end(start, size)
    inside = shapes.all_of(less_equal(0, start), less_equal(0, length), less_equal(start + length, size))
    b.guard(inside, "an index is out of range")
    return start


@rule("narrow", "narrow_copy", exact=True)
def narrow(b: Importer, x: Value, axis: int, start: Any, length: Dim) -> Value:
    start = b.item(start) if isinstance(start, Value) else start
    return b.slice(x, axis, _checked_start(b, x.shape[axis], start, length), length)


@rule("select.int", "select_copy.int", exact=True)
def select(b: Importer, x: Value, axis: int, index: Dim) -> Value:
    return b.select(x, axis, _checked_start(b, x.shape[axis], index, 1))


@rule("select_scatter", exact=True)
def select_scatter(b: Importer, x: Value, update: Value, axis: int, index: Dim) -> Value:
    row = b.unsqueeze(b.cast(update, x.dtype), axis)
    return b.write_slice(x, row, axis, _checked_start(b, x.shape[axis], index, 1))


@rule("split_with_sizes", "split_with_sizes_copy", "unsafe_split_with_sizes", "split.sizes", exact=True)
def split_with_sizes(b: Importer, x: Value, sizes: Sequence[Dim], axis: int) -> list[Value]:
    b.guard_same(sum(sizes), x.shape[axis])
    start: Dim = 0
    parts = []
    for size in sizes:
        b.guard(less_equal(0, size), f"cannot split {x.shape[axis]} elements into {len(sizes)} parts")
        parts.append(b.slice(x, axis, start, size))
        start += size
    return parts


@rule("split.Tensor", "split_copy.Tensor", "unsafe_split", exact=True)
def split(b: Importer, x: Value, size: Dim, axis: int) -> list[Value]:
    whole = b.result_count - 1
    rest = x.shape[axis] - whole * size
    b.guard(less_equal(rest, size), f"the model was exported for a split into {whole + 1} parts")
    return split_with_sizes(b, x, [size] * whole + [rest], axis)


@rule("chunk", "unsafe_chunk", exact=True)
def chunk(b: Importer, x: Value, count: int, axis: int) -> list[Value]:
    return split(b, x, shapes.ceil_div(x.shape[axis], count), axis)


@rule("tensor_split.sections", exact=True)
def tensor_split(b: Importer, x: Value, count: int, axis: int) -> list[Value]:
    return split_with_sizes(b, x, [(x.shape[axis] + count - 1 - part) // count for part in range(count)], axis)


@rule("tensor_split.indices", exact=True)
def split_at(b: Importer, x: Value, cuts: Sequence[Dim], axis: int) -> list[Value]:
    return [slice_(b, x, axis, start, end, 1) for start, end in pairwise([None, *cuts, None])]


def _split_along(b: Importer, x: Value, cuts: int | Sequence[Dim], axis: int) -> list[Value]:
    axis = min(axis, x.rank - 1)
    if not isinstance(cuts, int):
        return split_at(b, x, cuts, axis)
    b.guard_same(x.shape[axis] % cuts, 0)
    return b.split(x, axis, cuts)


for _axis, _name in enumerate(("vsplit", "hsplit", "dsplit")):
    rule(_name, exact=True)(partial(_split_along, axis=_axis))


@rule("unbind.int", "unbind_copy.int", exact=True)
def unbind(b: Importer, x: Value, axis: int) -> list[Value]:
    b.guard_same(x.shape[axis], b.result_count)
    return [b.select(x, axis, index) for index in range(b.result_count)]


@rule("cat.default", "concat.default", "concatenate.default", "prims::cat", exact=True)
def cat(b: Importer, xs: Sequence[Value], axis: int) -> Value:
    xs = [x for x in xs if x.shape != (0,)] or xs[:1]  # An empty vector may be joined to anything.
    return b.concat([b.cast(x, b.exact_dtype) for x in xs], axis)


@rule("stack", exact=True)
def stack(b: Importer, xs: Sequence[Value], axis: int) -> Value:
    return b.stack([b.cast(x, b.exact_dtype) for x in xs], axis)


@rule("constant_pad_nd", exact=True)
def constant_pad(b: Importer, x: Value, amounts: Sequence[Dim], value: Any) -> Value:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    x = b.pad(x, [(maximum(before, 0), maximum(after, 0)) for before, after in pairs], 0 if value is None else value)
    for axis, (before, after) in enumerate(pairs, x.rank - len(pairs)):  # A negative amount crops.
        length = x.shape[axis] + minimum(before, 0) + minimum(after, 0)
        b.guard(less_equal(0, length), "negative padding removes more than there is")
        x = b.slice(x, axis, maximum(-before, 0), length)
    return x


@rule("pad", exact=True)
def pad(b: Importer, x: Value, amounts: Sequence[Dim], mode: str, value: Any) -> Any:
    return constant_pad(b, x, amounts, value) if mode == "constant" else NotImplemented
