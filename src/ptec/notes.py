"""What the compiler knows of a method that its file does not keep, for summaries and reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Origin:
    """Where in the user's model something comes from."""

    module: str = ""  # Such as "encoder.layers.0.attention".
    line: str = ""  # Such as "model.py:12".
    code: str = ""
    # Of a delegate: its matrix products and convolutions, in order.
    products: tuple["Origin", ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        parts = (f"in {self.module}" if self.module else "", f"at {self.line}" if self.line else "")
        return " ".join(filter(None, parts)) + (f" ({self.code})" if self.code else "") or "in the model"


@dataclass(frozen=True)
class BufferNote:
    """A planned stretch of an arena, which holds one tensor or several that alias or replace each other."""

    arena: int
    offset: int
    size: int
    start: int  # Instruction indices; the end is exclusive.
    end: int
    label: str  # The symbolic type, such as "float32[batch, 384]".
    origin: Origin


@dataclass(frozen=True)
class Fallback:
    """An operation that runs outside the delegate."""

    operation: str
    reason: str
    origin: Origin


@dataclass(frozen=True)
class Tiling:
    """Layers that run by strips, so that the method fits its budget."""

    first: Origin
    last: Origin
    strips: int  # At the largest sizes.
    extra_work: float  # What overlapping strips compute again, as a share of the whole method's arithmetic.


@dataclass(frozen=True)
class LayerNote:
    """How calibration stored a layer's weights."""

    origin: Origin
    form: str  # Such as "4 bits in groups of 32".
    size: int  # In bytes.
    error: float  # What rounding the weights changes in its result, as a share of that result's norm.


@dataclass
class MethodNotes:
    inputs: list[str] = field(default_factory=list)  # Such as "x: float32[batch, 4]".
    outputs: list[str] = field(default_factory=list)
    buffers: list[BufferNote] = field(default_factory=list)
    lower_bounds: list[int] = field(default_factory=list)  # Most bytes live at once, for each arena.
    fallbacks: list[Fallback] = field(default_factory=list)
    tilings: list[Tiling] = field(default_factory=list)
    layers: list[LayerNote] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)  # For each instruction.
