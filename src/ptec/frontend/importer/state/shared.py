"""Which stored tensors are state, and which of them several methods share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.export import ExportedProgram

from ptec.errors import PtecError
from ptec.frontend import identity
from ptec.frontend.graphs import KEPT_PREFIX, keeps_attributes
from ptec.frontend.identity import Mark, Place
from ptec.frontend.importer.state.accesses import Accesses, accesses
from ptec.frontend.importer.state.doubts import SAY_WHICH, Doubt, Kind, warn_of
from ptec.frontend.importer.subclasses import unwrapped
from ptec.frontend.origins import origin_of
from ptec.ir import Function


@dataclass(eq=False)
class _Stored:
    """A tensor as one method has it."""

    method: str
    name: str
    tensor: torch.Tensor
    mark: Mark
    use: Accesses
    group: list[_Stored] = field(default_factory=list, repr=False)  # All that are the same state, itself included.

    def __post_init__(self) -> None:
        self.place = Place.of(self.tensor)
        self.group.append(self)

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_written_anywhere(self) -> bool:
        return any(member.use.writes for member in self.group)

    @property
    def is_read_anywhere(self) -> bool:
        return any(member.use.is_read for member in self.group)

    @property
    def plain_assignment(self) -> torch.fx.Node | None:
        """PyTorch's own export ends with a copy of this name for each buffer that was assigned."""
        return next((node for node in self.use.writes if node.name.startswith("copy__default")), None)

    def join(self, other: _Stored) -> None:
        if self.group is not other.group:
            self.group += other.group
            for member in other.group:
                member.group = self.group

    def could_be(self, other: _Stored) -> bool:
        """Not if some method has both."""
        return {member.method for member in self.group}.isdisjoint(member.method for member in other.group)

    def is_known_beside(self, other: _Stored) -> bool:
        return bool(self.mark.process) and self.mark.process == other.mark.process

    def starts_like(self, other: _Stored) -> bool:
        if (self.place.dtype, self.place.shape) != (other.place.dtype, other.place.shape):
            return False
        return self.place == other.place or torch.equal(_bytes(self.tensor), _bytes(other.tensor))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def _stored(method: str, program: ExportedProgram, source: ExportedProgram) -> list[_Stored]:
    marks, uses, tensors = identity.marks(source), accesses(program), identity.stored_tensors(program)
    found = []

    def add(use: Accesses, name: str, tensor: torch.Tensor) -> None:
        if identity.has_memory(tensor):
            found.append(_Stored(method, name, tensor, marks.get(name, Mark()), use))

    for name in (spec.target for spec in program.graph_signature.input_specs if spec.target):
        unwrapped(name, tensors.get(name), partial(add, uses[name]))
    return found


def _is_wrapped(a: str, b: str) -> bool:
    """Whether one is the other's name as a module that wraps its owner has it."""
    return a.endswith(f".{b}") or b.endswith(f".{a}")


class SharedState:
    """Gives each stored tensor a name, which is the same wherever eager would use the same buffer.

    `sources` are the programs as they were exported, if stock ExecuTorch has had them since. With `by_name`, the user
    has asked that buffers of one name be shared.
    """

    def __init__(
        self,
        programs: Mapping[str, ExportedProgram],
        sources: Mapping[str, ExportedProgram] | None = None,
        by_name: bool = False,
    ) -> None:
        sources = sources or programs
        self._all = [x for method, program in programs.items() for x in _stored(method, program, sources[method])]
        self._with_attributes = {method for method in programs if keeps_attributes(sources[method])}
        self._doubts: list[tuple[_Stored, Doubt]] = []
        self._join_identical(unmarked={method for method in programs if not identity.is_marked(sources[method])})
        for a, b in self._open_pairs():
            if a.name == b.name or (a.mark.tensor and a.mark.tensor == b.mark.tensor):
                self._settle_namesakes(a, b, by_name)
        self._join_wrapped()
        self._doubt_the_rest()
        self._doubt_ties()
        self._names = self._unique_names()
        self.written = {self._state_name(x) for x in self._all if x.use.is_surely_written}

    def _doubt(self, kind: Kind, a: _Stored, b: _Stored, place: str = "") -> None:
        self._doubts.append((a, Doubt(kind, (a.name, b.name), (a.method, b.method), place)))

    def _join_identical(self, unmarked: set[str]) -> None:
        """An assignment replaces one module's buffer alone, so it is not shared with others that hold its tensor."""
        assigned = {x.mark.slot for x in self._all if x.mark.is_assigned}
        first: dict[Hashable, _Stored] = {}
        for x in self._all:
            keys = [x.mark.slot] if x.mark.slot in assigned else [x.mark.slot, x.mark.tensor, x.place]
            for key in filter(None, keys):
                first.setdefault(key, x).join(x)
        # PyTorch's own export does not say whose buffer it has, so there the tensor must do.
        holders = defaultdict(list)
        for x in self._all:
            if x.mark.is_assigned:
                holders[x.mark.tensor].append(x)
        for x in self._all:
            if x.method in unmarked and len({holder.mark.slot for holder in holders[x.mark.tensor]}) == 1:
                holder = holders[x.mark.tensor][0]
                if holder.could_be(x):
                    holder.join(x)

    def _stands_for_an_attribute(self, x: _Stored) -> bool:
        """Each method lays those out in its own way."""
        return x.method in self._with_attributes and x.name.startswith(KEPT_PREFIX)

    def _open_pairs(self) -> Iterator[tuple[_Stored, _Stored]]:
        """A tensor that a method writes and one that another uses, unless it is settled whether they are the same."""
        used = [x for x in self._all if x.use.is_used and not self._stands_for_an_attribute(x)]
        for a in (x for x in used if x.use.writes):
            yield from ((a, b) for b in used if a.method != b.method and a.could_be(b))

    def _settle_namesakes(self, a: _Stored, b: _Stored, by_name: bool) -> None:
        if by_name and a.name == b.name:
            a.join(b)
        elif not a.is_known_beside(b):
            a.join(b)
            self._doubt(Kind.JOINED_UNKNOWN, a, b)
        elif a.starts_like(b):
            # A method that only resets or only reads a buffer makes no sense without the one that updates it.
            if a.is_read_anywhere and b.is_read_anywhere and b.is_written_anywhere:
                self._doubt(Kind.APART_DISTINCT, a, b)
            elif a.name == b.name or not a.is_read_anywhere:
                a.join(b)
                self._doubt(Kind.JOINED_DISTINCT, a, b)
        elif a.plain_assignment or b.plain_assignment:  # Running the model would have replaced the tensor.
            self._doubt(Kind.APART_UNKNOWN, a, b)

    def _join_wrapped(self) -> None:
        """A `reset` writes `model.h` and never reads it, where the model's own method has `h`."""
        candidates = defaultdict(list)
        for a, b in self._open_pairs():
            if not a.is_read_anywhere and not a.is_known_beside(b) and _is_wrapped(a.name, b.name) and a.starts_like(b):
                candidates[a].append(b)
        for a, (b, *others) in candidates.items():
            if a.could_be(b) and all(other.group is b.group for other in others):
                a.join(b)
                self._doubt(Kind.JOINED_UNKNOWN, a, b)

    def _doubt_the_rest(self) -> None:
        for a, b in self._open_pairs():
            if a.place.overlaps(b.place) and not a.mark.is_assigned and not b.mark.is_assigned:
                self._doubt(Kind.OVERLAPPING, a, b)
            elif not a.is_known_beside(b):
                is_suspect = a.attribute == b.attribute or not a.is_read_anywhere
                if is_suspect and a.starts_like(b):
                    self._doubt(Kind.APART_UNKNOWN, a, b)

    def _doubt_ties(self) -> None:
        by_name = {(x.method, x.name): x for x in self._all}
        for a in self._all:
            for b in filter(None, (by_name.get((a.method, name)) for name in a.mark.ties)):
                for member in (*a.group, *b.group):
                    # The last write to an assigned buffer is the assignment.
                    in_place = member.use.writes[:-1] if member.mark.is_assigned else member.use.writes
                    if in_place:
                        self._doubt(Kind.SOMETIMES_TIED, a, b, f"{member.method} {origin_of(in_place[0])}")
            if write := a.plain_assignment:
                for b in (x for x in a.group if x.method == a.method and x is not a):
                    self._doubt(Kind.TIED_BY_EXPORT, a, b, f"{a.method} {origin_of(write)}")

    def _unique_names(self) -> dict[tuple[str, str], str]:
        names: dict[tuple[str, str], str] = {}
        taken = set()
        # State goes first, so that no constant takes the name by which an app looks it up.
        for x in sorted(self._all, key=lambda x: not x.is_written_anywhere):
            if (x.method, x.name) not in names:
                name = x.name
                while name in taken:
                    name = f"{x.method}.{name}"
                taken.add(name)
                names |= {(member.method, member.name): name for member in x.group}
        return names

    def name_of(self, method: str, name: str) -> str:
        return self._names.get((method, name), name)

    def _state_name(self, x: _Stored) -> str:
        return self._names[x.method, x.name]

    def is_settled(self, functions: list[Function]) -> bool:
        """False if some state was taken for a constant, and folded, so that the import must be repeated."""
        states = {state.name for function in functions for state in function.states.values()}
        first: dict[str, _Stored] = {}
        for x in (x for x in self._all if self._state_name(x) in states):
            known = first.setdefault(self._state_name(x), x)
            if not known.starts_like(x):
                raise _different_starts(known, x)
        is_settled = states <= self.written
        self.written |= states
        return is_settled

    def warn_of_doubts(self) -> None:
        """Only for the tensors that did turn out to be state."""
        warn_of(doubt for x, doubt in self._doubts if self._state_name(x) in self.written)


def _different_starts(a: _Stored, b: _Stored) -> PtecError:
    if a.mark.slot and a.mark.slot == b.mark.slot:
        return PtecError(
            f"The methods {a.method} and {b.method} share the buffer {a.name}, but it changed between their exports. "
            "Export all methods before you run the model."
        )
    return PtecError(
        f"The methods {a.method} and {b.method} have different buffers that are both named {a.name}. "
        f"Where nothing else tells, methods share state by name, so rename one. {SAY_WHICH}"
    )
