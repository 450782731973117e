"""Buffers that share memory with another tensor of the model, as a hidden and a cell state made from one `zeros` do.

Export traces one tensor once, so it cannot tell which of two such buffers a line reads, or assigns.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from ptec.frontend import identity
from ptec.frontend.identity import Place


def _is_fixed(x: Any) -> bool:
    """Asking where a tensor lies would fix a dynamic size."""
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
        return False
    return all(isinstance(number, int) for number in (x.storage_offset(), *x.shape, *x.stride()))


def _ties(tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, set[str]]:
    """For each name, the others whose memory it shares."""
    places = [(name, Place.of(tensor)) for name, tensor in tensors if tensor.numel()]
    places.sort(key=lambda pair: (pair[1].storage, pair[1].extent().start))
    found: dict[str, set[str]] = defaultdict(set)
    reaching: list[tuple[str, Place]] = []  # Those that have not ended where this one starts.
    for name, place in places:
        reaching = [pair for pair in reaching if place.overlaps(pair[1])]
        for other, _ in reaching:
            found[name].add(other)
            found[other].add(name)
        reaching.append((name, place))
    return found


class Buffers:
    """A model's buffers, and what a traced call does to which of them share memory."""

    def __init__(self, model: torch.nn.Module, others: Mapping[str, list[Any]]) -> None:
        """`others` are the model's parameters and plain attributes."""
        self._model = model
        self._slots = {
            f"{path}.{attribute}".lstrip("."): (module, attribute)
            for path, module in model.named_modules()
            for attribute, tensor in module._buffers.items()
            if identity.has_memory(tensor)
        }
        self._originals = self._held()
        rest = [(name, x) for name, leaves in others.items() for x in leaves if identity.has_memory(x)]
        self._tied_before = _ties([*self._originals.items(), *rest])
        self._tied_after: dict[str, set[str]] = defaultdict(set)
        self._assigned: set[str] = set()

    def _held(self) -> dict[str, Any]:
        return {name: module._buffers.get(attribute) for name, (module, attribute) in self._slots.items()}

    @contextmanager
    def untied(self) -> Iterator[None]:
        """Around one export: each buffer has memory of its own."""
        tied = {name: slot for name, slot in self._slots.items() if self._tied_before[name]}
        self._assigned = set()
        try:
            for name, (module, attribute) in tied.items():
                module._buffers[attribute] = self._originals[name].detach().clone()
            yield
        finally:
            for name, (module, attribute) in tied.items():
                module._buffers[attribute] = self._originals[name]

    def note_assignments(self, names: set[str]) -> None:
        """As the traced call ends, while the modules hold what they were assigned."""
        held = self._held()
        if names:
            self._tied_after = _ties(x for x in (*held.items(), *self._model.named_parameters()) if _is_fixed(x[1]))
        self._assigned = {name for name in names & held.keys() if not self._stays_tied(name, held)}

    def _stays_tied(self, name: str, held: dict[str, Any]) -> bool:
        """After `self.a = self.b = new`, two buffers that were one tensor still are."""
        partners = self._tied_before[name]
        return bool(partners) and all(
            held.get(other) is held[name] and self._originals[other] is self._originals[name] for other in partners
        )

    def settle(self, program: ExportedProgram) -> None:
        """Only an assigned buffer keeps memory of its own. Then marks whose buffer each is."""
        first_names = {(id(module), attribute): name for name, (module, attribute) in self._slots.items()}
        marks = {}
        for path, module in self._model.named_modules(remove_duplicate=False):
            for attribute in module._buffers:
                if (first := first_names.get((id(module), attribute))) is None:
                    continue
                name, original = f"{path}.{attribute}".lstrip("."), self._originals[first]
                is_assigned = first in self._assigned
                ties = sorted(self._tied_before[first] | self._tied_after[first]) if is_assigned else ()
                slot = identity.slot_of(module, attribute)
                marks[name] = identity.mark_of(original)._replace(slot=slot, is_assigned=is_assigned, ties=tuple(ties))
                table = program.state_dict if name in program.state_dict else program.constants
                if self._tied_before[first] and not is_assigned and name in table:
                    table[name] = original
        identity.record(program, marks)
