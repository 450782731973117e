"""What the caller can choose about checks and memory."""

from dataclasses import dataclass

from ptec.errors import PtecError

PLANNABLE = ("inputs", "outputs", "buffers")


@dataclass(frozen=True)
class EmitOptions:
    guards: bool = True
    alignment: int = 16
    unplanned: frozenset[str] = frozenset()  # Those of PLANNABLE whose memory the app provides.
    memory_budget: int | None = None

    def __post_init__(self) -> None:
        if type(self.alignment) is not int or self.alignment < 1 or self.alignment & (self.alignment - 1):
            raise PtecError(f"The alignment must be a power of two, not {self.alignment!r}.")
        if unknown := self.unplanned - set(PLANNABLE):
            raise PtecError(f"Only {', '.join(PLANNABLE)} can be left unplanned, not {min(map(repr, unknown))}.")
        if self.memory_budget is not None and (type(self.memory_budget) is not int or self.memory_budget < 0):
            raise PtecError(f"The memory budget must be a number of bytes, not {self.memory_budget!r}.")
