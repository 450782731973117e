"""A varying number of a list's items, held as one tensor for each of their leaves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ptec.frontend.capture.rewriting.graph.blocks import Link
from ptec.frontend.capture.rewriting.graph.recording import Varying
from ptec.frontend.capture.rewriting.running.forms import Constant, Form, Items, Leaf, Splitter, boxed
from ptec.frontend.capture.rewriting.running.heap import is_same
from ptec.frontend.capture.rewriting.running.layout import Outside
from ptec.frontend.capture.rewriting.running.trace import active

Parts = tuple[Any, ...]  # Of a list: its items, with a Run for any number of them.


def _leaves_of(form: Form) -> list[Leaf]:
    if isinstance(form, Leaf):
        return [form]
    return [] if isinstance(form, Constant) else [leaf for part in form.parts for leaf in _leaves_of(part)]


class Run(NamedTuple):
    """Items are stacked. Tensors that differ along `axis` are instead joined along it, beside their lengths."""

    form: Form
    columns: tuple[torch.Tensor, ...]
    axis: Constant  # Of None, for stacked items.

    @property
    def length(self) -> Any:
        return self.columns[0].shape[0]

    def shapes(self) -> list[list[Any]]:
        """Those of an item's leaves, with None for the size that differs."""
        if (axis := self.axis.value) is None:
            return [list(column.shape[1:]) for column in self.columns]
        rest = list(self.columns[1].shape[1:])
        return [[*rest[:axis], None, *rest[axis:]]]

    def item(self, index: Any) -> Any:
        if (axis := self.axis.value) is not None:
            lengths, data = self.columns
            length, end = lengths[index].item(), lengths.cumsum(0)[index].item()
            torch._check(length >= 0)
            torch._check(length <= data.shape[0])
            return data.index_select(0, torch.arange(length) + (end - length)).movedim(0, axis)
        rows = zip((column.select(0, index) for column in self.columns), _leaves_of(self.form), strict=True)
        return self.form.built(row.item() if leaf.rank is None else row for row, leaf in rows)

    def joined(self, axis: int) -> torch.Tensor:
        """As `torch.cat` of the items, which are tensors."""
        if self.axis.value is None:
            return self.columns[0].movedim(0, axis).flatten(axis, axis + 1)
        if axis != self.axis.value:
            return self._evened().joined(axis)
        return self.columns[1].movedim(0, axis)

    def stacked(self) -> torch.Tensor:
        return self.columns[0] if self.axis.value is None else self._evened().stacked()

    def _evened(self) -> "Run":
        lengths, data = self.columns
        each = torch.cat([lengths, lengths.new_zeros(1)])[0].item()
        torch._check(each >= 0)
        torch._check(each <= data.shape[0])
        torch._assert_async((lengths == each).all(), "the tensors of a list differ in size")
        positions = torch.arange(self.length)[:, None] * each + torch.arange(each)
        return Run(self.form, (data[positions].movedim(1, self.axis.value + 1),), Constant(None))


def _frozen(item: Any) -> Any:
    """A list within a list comes back as a tuple, since a change to the copy would be lost."""
    return tuple(map(_frozen, item)) if type(item) in (list, tuple) else item


def _split(item: Any) -> tuple[Form, list[Any]]:
    return Splitter(lambda _: True).split(_frozen(item))


def _shapes(part: Any) -> list[list[Any]]:
    return part.shapes() if isinstance(part, Run) else [list(getattr(leaf, "shape", ())) for leaf in _split(part)[1]]


class Mould(NamedTuple):
    """What the items of a list have in common on all paths."""

    prefix: int  # So many parts stay as they are.
    form: Form
    shapes: list[list[Any]]
    axis: int | None

    def _columns(self, part: Any) -> list[torch.Tensor]:
        is_run = isinstance(part, Run)
        if self.axis is None or (is_run and part.axis.value is not None):
            return list(part.columns) if is_run else [boxed(leaf).unsqueeze(0) for leaf in _split(part)[1]]
        count, length = (part.length, part.shapes()[0][self.axis]) if is_run else (1, part.shape[self.axis])
        data = part.joined(self.axis) if is_run else part
        return [boxed(length).expand(count), data.movedim(self.axis, 0)]

    def _no_columns(self) -> list[torch.Tensor]:
        leaves = _leaves_of(self.form)
        if self.axis is None:
            return [torch.zeros(0, *shape, dtype=leaf.dtype) for shape, leaf in zip(self.shapes, leaves, strict=True)]
        rest = [size for axis, size in enumerate(self.shapes[0]) if axis != self.axis]
        return [torch.zeros(0, dtype=torch.int64), torch.zeros(0, *rest, dtype=leaves[0].dtype)]

    def cast(self, parts: Parts) -> Parts:
        """The same list, with one Run after the prefix."""
        pieces = list(map(self._columns, parts[self.prefix :])) or [self._no_columns()]
        is_whole = len(pieces) == 1 and all(isinstance(part, Run) for part in parts[self.prefix :])
        columns = pieces[0] if is_whole else [_linked(column) for column in zip(*pieces, strict=True)]
        return (*parts[: self.prefix], Run(self.form, tuple(columns), Constant(self.axis)))


def _linked(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    trace, joined = active(), torch.cat(list(pieces))
    holder, *sources = trace.recorder.nodes_of([joined, *pieces])
    trace.recorder.add(Link(holder, sources, trace.line))
    return joined


def _common_prefix(samples: Sequence[Parts]) -> int:
    columns = list(zip(*samples, strict=False))
    differs = (at for at, parts in enumerate(columns) if not all(is_same(parts[0], part) for part in parts))
    return next(differs, len(columns))


def mould_of(samples: Sequence[Parts], outside: Outside, *, keeps_prefix: bool = True) -> Mould | None:
    """None if the items are not all alike."""
    prefix = _common_prefix(samples) if keeps_prefix else 0
    parts = [part for sample in samples for part in sample[prefix:]]
    forms = {part.form if isinstance(part, Run) else _split(part)[0] for part in parts}
    if len(forms) != 1 or not _leaves_of(form := forms.pop()):
        return None

    def common(sizes: Sequence[Any]) -> Any:
        size = None if any(size is None for size in sizes) else outside.size(sizes)
        return None if isinstance(size, Varying) else size

    shapes = [list(map(common, zip(*leaf, strict=True))) for leaf in zip(*map(_shapes, parts), strict=True)]
    ragged = [axis for shape in shapes for axis, size in enumerate(shape) if size is None]
    if len(ragged) > 1 or (ragged and isinstance(form, Items)):
        return None
    return Mould(prefix, form, shapes, ragged[0] if ragged else None)
