"""The runtime's tensors, and the stretches of memory that they share."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from ptec.ir import Block, TensorType
from ptec.notes import Origin
from ptec.pte.model import Tensor


class Home(Enum):
    ARENA = auto()
    STATE = auto()
    CALLER = auto()
    FILE = auto()


@dataclass(eq=False)
class Buffer:
    home: Home
    type: TensorType
    origin: Origin
    block: Block | None  # Where it was made. None for an input, which the runtime fills.
    start: int  # The instructions during which it is live; the end is exclusive.
    end: int
    last_use: float = -1  # The position of the last node that reads what it now holds.
    slots: list[Slot] = field(default_factory=list)

    @property
    def span(self) -> tuple[int, int, int]:
        return self.start, self.end, self.type.max_bytes

    def absorb(self, part: Buffer, offset: int) -> None:
        """Moves the tensors of `part` into this buffer, for all of their lives."""
        for slot in part.slots:
            slot.buffer, slot.offset = self, slot.offset + offset
        self.slots, part.slots = self.slots + part.slots, []
        self.start, self.end = min(self.start, part.start), max(self.end, part.end)
        self.last_use = max(self.last_use, part.last_use)


@dataclass(eq=False)
class Slot:
    """A tensor among the method's values."""

    index: int
    tensor: Tensor
    buffer: Buffer
    offset: int = 0
    is_pointer: bool = False  # It has no allocation: `et_view` points it at the buffer.

    def has_data_of(self, other: Slot) -> bool:
        return self.buffer is other.buffer and self.offset == other.offset
