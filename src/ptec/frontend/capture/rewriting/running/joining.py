"""Making one value of what several paths leave in each place."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NamedTuple

import torch

from ptec.frontend.capture.rewriting.graph.blocks import Block
from ptec.frontend.capture.rewriting.python.liveness import on_exit
from ptec.frontend.capture.rewriting.python.statements import Exit, Live
from ptec.frontend.capture.rewriting.running.forms import Choice, Splitter, choice, options
from ptec.frontend.capture.rewriting.running.heap import Heap, Place
from ptec.frontend.capture.rewriting.running.layout import Carried, Layout, Outside, Unread
from ptec.frontend.capture.rewriting.running.lists import Listed, of_parts, parts_of
from ptec.frontend.capture.rewriting.running.runs import Parts, Run, mould_of
from ptec.frontend.capture.rewriting.running.trace import active

Changes = dict[Place, Any]


@dataclass
class Variables:
    """The cells of the function that is running. Only these may hold a Choice, since only their readers are known."""

    names: dict[Place, str] = field(default_factory=dict)
    exit: Place = field(default_factory=lambda: Place(CellType(Exit.NONE)))
    others: list[Any] = field(default_factory=list)  # What else the function can reach.

    @property
    def roots(self) -> list[Any]:
        return [self.exit.holder, *(place.holder for place in self.names), *self.others]

    def owns(self, place: Place) -> bool:
        return place in self.names or place == self.exit

    def is_read(self, place: Place, live: Live | None, exit: Any) -> bool:
        if live is None or place not in self.names:
            return True
        ways = (way for _, way in options(exit))
        return any(self.names[place] in (on_exit(live, way) if isinstance(way, Exit) else live.always) for way in ways)


class Sample(NamedTuple):
    """What one path changed, and the block that it ended in."""

    changes: Changes
    block: Block


def within(block: Block) -> AbstractContextManager[None]:
    return active().recorder.inside(block)


def _have_one_shape(lists: Sequence[Parts]) -> bool:
    patterns = {tuple(part.axis if isinstance(part, Run) else None for part in parts) for parts in lists}
    return len(patterns) == 1


class Join:
    """`condition` chooses the first of two samples, in a branch."""

    def __init__(
        self,
        samples: Sequence[Sample],
        heap: Heap,
        outside: Outside,
        variables: Variables,
        live: Live | None,
        condition: torch.SymBool | None = None,
    ) -> None:
        self._samples, self._heap, self._outside = samples, heap, outside
        self._is_loop = condition is None
        keeps_apart = active().plan.keeps_apart and not self._is_loop
        splitters = [Splitter(heap.has, keeps_apart) for _ in samples]
        exits = self._values(variables.exit)
        self.layouts: dict[Place, Layout] = {}
        for place in dict.fromkeys(place for sample in samples for place in sample.changes):
            pairs = zip(self._values(place), exits, strict=True)
            values = [value if variables.is_read(place, live, exit) else Unread.VALUE for value, exit in pairs]
            self.layouts[place] = Layout(self._evened(place, values), splitters, outside, condition)

    def _values(self, place: Place) -> list[Any]:
        return [s.changes[place] if place in s.changes else self._heap.value_at(place) for s in self._samples]

    def _evened(self, place: Place, values: list[Any]) -> list[Any]:
        """Lists of different lengths, as lists that end in one Run."""
        if isinstance(place.holder, list) and not any(isinstance(value, Choice) for value in values):
            return self._even_in_place(place.holder, values)
        return self._even_new_lists(values) if self._is_loop else values

    def _even_in_place(self, holder: list[Any], lists: list[Parts]) -> list[Parts]:
        mould = None if _have_one_shape(lists) else mould_of(lists, self._outside)
        if mould and not isinstance(holder, Listed):
            active().demand_rewriting_of_all()
        if not mould or not isinstance(holder, Listed):
            return lists
        evened = []
        for parts, sample in zip(lists, self._samples, strict=True):
            with within(sample.block):
                evened.append(mould.cast(parts))
        return evened

    def _even_new_lists(self, values: list[Any]) -> list[Any]:
        """For `xs = xs + [x]`, which makes a longer list on each turn."""

        def is_new(value: Any) -> bool:
            return isinstance(value, list) and not self._heap.has(value)

        lists = [parts_of(option) for value in values for _, option in options(value) if is_new(option)]
        mould = mould_of(lists, self._outside, keeps_prefix=False) if lists and not _have_one_shape(lists) else None
        if not mould:
            return values
        evened = []
        for value, sample in zip(values, self._samples, strict=True):
            with within(sample.block):
                pairs = [(c, of_parts(mould.cast(parts_of(x))) if is_new(x) else x) for c, x in options(value)]
            evened.append(choice(pairs))
        return evened

    @property
    def signature(self) -> dict[Place, Any]:
        return {place: layout.signature for place, layout in self.layouts.items()}

    @property
    def most_forms(self) -> int:
        return max((len(layout.forms) for layout in self.layouts.values()), default=0)

    def unlike(self, other: "Join") -> Place:
        return next(place for place, layout in self.signature.items() if other.signature.get(place) != layout)

    @property
    def carried(self) -> list[Carried]:
        return [slot for layout in self.layouts.values() for slot in layout.carried]

    def packed(self, sample: int) -> list[torch.Tensor]:
        return [tensor for layout in self.layouts.values() for tensor in layout.packed(sample)]

    def unpacked(self, tensors: Iterator[torch.Tensor], like: int | None = None) -> Changes:
        """With `like`, only in the forms that that sample has."""
        return {
            place: layout.unpacked(tensors, None if like is None else layout.forms_of(like))
            for place, layout in self.layouts.items()
        }


def new_tensors(slots: Sequence[Carried]) -> tuple[list[torch.Tensor], list[Any]]:
    """Those that a branch or loop gives, or that a body takes, and their nodes."""
    recorder = active().recorder
    tensors = [recorder.new_tensor(slot.dtype, slot.sizes) for slot in slots]
    return tensors, recorder.nodes_of(tensors)
