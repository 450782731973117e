"""Giving every buffer an offset: temporaries in arena 1, and the program's state in arena 2."""

from ptec.emit.method import MethodAssembler
from ptec.emit.storage import Buffer, Home
from ptec.errors import MemoryBudgetError
from ptec.memory import bounds, pack
from ptec.notes import BufferNote, MethodNotes
from ptec.passes import limits
from ptec.pte.model import Allocation

_OVERREAD = 64  # XNNPACK's kernels read a little past the end of a tensor.
_MOST_LISTED = 10


class OverBudgetError(MemoryBudgetError):
    """What the pipeline needs to know to try a tiling."""

    method: str
    needed: int  # By all of its arenas.
    state_bytes: int


def state_offsets(assemblers: list[MethodAssembler], alignment: int) -> tuple[dict[str, int], int]:
    """The same in every method, so that methods that share arena 2 share their state."""
    offsets: dict[str, int] = {}
    size = 0
    for assembler in assemblers:
        for slot, state in assembler.states.items():
            if slot.buffer.home is Home.STATE and state.name not in offsets:
                offsets[state.name] = size
                size += bounds.align(state.type.max_bytes, max(alignment, 8))
    return offsets, size


def _over_budget(name: str, buffers: list[Buffer], budget: int, fixed: int, alignment: int) -> OverBudgetError:
    spans = [buffer.span for buffer in buffers]
    live = sorted((buffers[index] for index in bounds.peak(spans, alignment)), key=lambda b: -b.type.max_bytes)
    need = bounds.lower_bound(spans, alignment) + fixed
    lines = [f"The method {name} does not fit in {budget:,} bytes: {need:,} are in use at once. Live at the peak:"]
    lines += [f"  {b.type.max_bytes:>13,}  {b.type} {b.origin}" for b in live[:_MOST_LISTED]]
    if len(live) > _MOST_LISTED:
        lines.append(f"  and {len(live) - _MOST_LISTED} smaller tensors")
    if fixed:
        lines.append(f"  {fixed:>13,}  state and padding")
    return OverBudgetError(
        "\n".join([*lines, "Lower the maximum sizes, leave inputs or outputs unplanned, or allow more."])
    )


def _locate(buffer: Buffer, arena: int, offset: int, notes: MethodNotes) -> None:
    for slot in buffer.slots:
        slot.tensor.allocation = None if slot.is_pointer else Allocation(arena, offset + slot.offset)
    start, end, size = buffer.span
    notes.buffers.append(BufferNote(arena, offset, size, start, end, str(buffer.type), buffer.origin))


def plan(assembler: MethodAssembler, states: dict[str, int], state_size: int, notes: MethodNotes) -> None:
    method, options = assembler.method, assembler.options
    buffers = [buffer for buffer in assembler.buffers if buffer.home is Home.ARENA and buffer.slots]
    alignment = max([options.alignment, *(buffer.type.dtype.itemsize for buffer in buffers)])
    padding = _OVERREAD if method.delegates else 0
    state_bytes = max(state_size, 1) + padding if states else 0
    fixed = padding + state_bytes
    spans, budget = [buffer.span for buffer in buffers], options.memory_budget
    least = bounds.lower_bound(spans, alignment)
    if least + fixed > limits.MOST_BYTES:
        raise limits.too_much(f"The method {method.name}", least + fixed, [buffer.type for buffer in buffers])
    offsets = pack(spans, alignment=alignment)
    if budget is not None and (needed := _height(spans, offsets) + fixed) > budget:
        try:
            offsets = pack(spans, capacity=max(0, budget - fixed), alignment=alignment)
        except MemoryBudgetError:
            offsets = []
        if budget < fixed or not offsets:
            miss = _over_budget(method.name, buffers, budget, fixed, alignment)
            miss.method, miss.needed, miss.state_bytes = method.name, needed, state_bytes
            raise miss
    for buffer, offset in zip(buffers, offsets, strict=True):
        _locate(buffer, 1, offset, notes)
    # An arena of no bytes has no address, and the runtime takes a tensor without one for unallocated.
    method.arenas = [max(_height(spans, offsets), bool(buffers)) + padding]
    notes.lower_bounds = [least]
    for slot, state in assembler.states.items():
        slot.tensor.name = state.name
        if slot.buffer.home is Home.STATE:
            slot.tensor.data = state.initial.data if state.type.max_bytes else None
            slot.buffer.start, slot.buffer.end = 0, len(method.instructions) + 1
            _locate(slot.buffer, 2, states[state.name], notes)
    if states:
        method.arenas.append(state_bytes)
        notes.lower_bounds.append(state_size)


def _height(spans: list[tuple[int, int, int]], offsets: list[int]) -> int:
    return max((offset + size for (_, _, size), offset in zip(spans, offsets, strict=True)), default=0)
