"""Which planned memory each instruction reads and writes, and where control goes next.

A file does not say which tensors alias on purpose. One that no instruction writes is taken to be a view of whatever
lies at its offset, and an update in place counts as a read, since it needs the old contents and keeps the owner.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ptec import target
from ptec.flatbuffer import Budget
from ptec.pte.delegates import Interfaces
from ptec.pte.model import (
    DelegateCall,
    Instruction,
    JumpFalse,
    KernelCall,
    Method,
    MoveCall,
    OptionalTensorList,
    Tensor,
    TensorList,
)

VIEW = "executorch_prim::et_view.default"
RESIZES = frozenset({"aten::empty.out", "dim_order_ops::_empty_dim_order.out"})
_CLONE = "aten::clone.out"
_COPY = "aten::copy_"
_COPY_ROW = "executorch_prim::et_copy_index.tensor"
_USES_ONLY_FIRST_SHAPE = frozenset({"aten::sym_size.int", "aten::sym_numel", "aten::full_like.out", "aten::copy.out"})
_WORK_PER_ACCESS = 5


@dataclass(frozen=True, eq=False)
class Region:
    """The bytes of an arena that a value stands for."""

    value: int
    arena: int
    start: int
    end: int
    moved: bool = False  # The value was bound to another's memory by a move.


@dataclass
class Step:
    reads: list[Region] = field(default_factory=list)
    writes: list[Region] = field(default_factory=list)
    begins: list[Region] = field(default_factory=list)  # Hold contents from here on, with no sure write.
    ends: Sequence[Region] = ()  # No longer stand for their value.
    updates: Sequence[Region] = ()  # Those among the reads that are written in part.
    successors: tuple[int, ...] = ()


def trace(method: Method, interfaces: Interfaces, budget: Budget) -> list[Step]:
    """Step 0 sets the inputs, step `i + 1` is instruction `i`, and the last step returns. Needs a sound structure."""
    return _Tracer(method, interfaces, budget).run()


def loops(method: Method) -> dict[int, int]:
    """The last step of each loop, by its first."""
    return {
        jump.destination + 1: position + 1
        for position, jump in enumerate(method.instructions)
        if isinstance(jump, JumpFalse) and jump.destination <= position
    }


def tensors_in(method: Method, indices: Iterable[int], budget: Budget) -> list[int]:
    """The tensors among these values and in the lists among them."""
    found: list[int] = []
    for index in indices:
        value = method.values[index]
        items = value.items if isinstance(value, TensorList | OptionalTensorList) else (index,)
        budget.spend(len(items))
        found += (item for item in items if item >= 0 and isinstance(method.values[item], Tensor))
    return found


def split_arguments(call: KernelCall) -> tuple[Sequence[int], Sequence[int]]:
    """A call's parameters and outs. For an unknown kernel, the last argument is what it returns, so is its outs."""
    kernel = target.find(call.operator)
    if kernel and len(call.args) == kernel.argument_count:
        count = len(kernel.parameters)
        return call.args[:count], call.args[count : count + len(kernel.outs)]
    return call.args[:-1], () if call.operator.partition(".")[0].endswith("_") else call.args[-1:]


def data_inputs(call: KernelCall, inputs: Sequence[int]) -> Sequence[int]:
    """Leaves out a tensor of which the kernel needs only the shape."""
    return inputs[1:] if call.operator in _USES_ONLY_FIRST_SHAPE else inputs


def computed_values(method: Method) -> set[int]:
    """The values that a primitive or a move replaces, so that what the file holds is only a placeholder."""
    computed = set()
    for instruction in method.instructions:
        if isinstance(instruction, MoveCall):
            computed.add(instruction.target)
        elif isinstance(instruction, KernelCall):
            computed.update(instruction.args[-1:])
        elif isinstance(instruction, DelegateCall):
            computed.update(index for index in instruction.args if not isinstance(method.values[index], Tensor))
    return computed


def always_fails(method: Method, instruction: Instruction) -> bool:
    """The runtime has no assertion, so a failed guard runs an instruction that is sure to be refused."""
    if isinstance(instruction, JumpFalse):
        return isinstance(method.values[instruction.condition], str)
    if isinstance(instruction, KernelCall) and instruction.operator == "aten::gelu.out" and len(instruction.args) > 1:
        approximate = method.values[instruction.args[1]]
        return isinstance(approximate, str) and approximate not in ("none", "tanh")
    return False


class _Tracer:
    def __init__(self, method: Method, interfaces: Interfaces, budget: Budget) -> None:
        self._method = method
        self._interfaces = interfaces
        self._budget = budget
        self._computed = computed_values(method)
        self._bound = {  # The regions that each value may stand for.
            index: [Region(index, place.arena, place.offset, place.offset + value.nbytes)]
            for index, value in enumerate(method.values)
            if isinstance(value, Tensor) and (place := value.allocation) and value.nbytes
        }
        self._moved: dict[int, list[Region]] = {}
        self._filled: set[Region] = set()
        self._read: set[Region] = set()
        self._resized: dict[Region, Step] = {}
        self._state: list[Region] = []
        self._steps: list[Step] = []
        self._open_loops: list[int] = []

    def run(self) -> list[Step]:
        method = self._method
        loaded = [
            i for i, value in enumerate(method.values) if isinstance(value, Tensor) and (value.data or value.external)
        ]
        self._append(Step(writes=self._regions(method.inputs), begins=self._regions(loaded), successors=(1,)))
        loop_ends = loops(method)
        for number, instruction in enumerate(method.instructions, 1):
            while self._open_loops and loop_ends[self._open_loops[-1]] < number:
                self._open_loops.pop()
            if number in loop_ends:
                self._open_loops.append(number)
            if always_fails(method, instruction):
                self._append(Step())
            else:
                step = self._step(instruction)
                step.successors = self._successors(instruction, number)
                self._append(step)
        self._append(Step(reads=self._regions(method.outputs) + self._state))
        return self._steps

    def _append(self, step: Step) -> None:
        self._steps.append(step)
        self._read.update(step.reads)
        self._filled.update(step.writes, step.begins)

    def _regions(self, indices: Iterable[int]) -> list[Region]:
        regions: dict[Region, None] = {}
        for index in tensors_in(self._method, indices, self._budget):
            bound = self._bound.get(index, ())
            self._budget.spend(_WORK_PER_ACCESS * len(bound))
            regions.update(dict.fromkeys(bound))
        return list(regions)

    def _successors(self, instruction: Instruction, number: int) -> tuple[int, ...]:
        if not isinstance(instruction, JumpFalse):
            return (number + 1,)
        condition = self._method.values[instruction.condition]
        if isinstance(condition, bool) and instruction.condition not in self._computed:
            return (number + 1,) if condition else (instruction.destination + 1,)
        return number + 1, instruction.destination + 1

    def _step(self, instruction: Instruction) -> Step:
        match instruction:
            case KernelCall():
                return self._kernel(instruction)
            case DelegateCall():
                return self._delegate(instruction)
            case MoveCall(source, destination):
                return self._move(source, destination)
            case JumpFalse(condition, _):
                return Step(reads=self._regions([condition]))
        return Step()

    def _access(self, inputs: Iterable[int], outputs: Iterable[int]) -> Step:
        reads, written = self._regions(inputs), self._regions(outputs)
        updated = {*reads, *(region for region in written if region.moved)}
        return Step(reads, writes=[region for region in written if region not in updated])

    def _kernel(self, call: KernelCall) -> Step:
        if call.operator in RESIZES:
            self._resized |= dict.fromkeys(self._regions(call.args[-1:]), step := Step())
            return step
        if len(call.args) < 2:
            return Step()
        if call.operator == VIEW:
            self._bound[call.args[-1]] = self._regions(call.args[:1])
            return Step()
        if call.operator == _COPY_ROW:
            return self._copy_row(call)
        inputs, outputs = split_arguments(call)
        if not target.find(call.operator):
            returned = set(tensors_in(self._method, outputs, self._budget))
            inputs = [index for index in tensors_in(self._method, inputs, self._budget) if index not in returned]
        if call.operator == _COPY:
            self._note_state(call.args[0])
            step = self._access(call.args[1:2], call.args[:1])
        elif call.operator == _CLONE and any(map(self._is_read_unfilled, self._regions(outputs))):
            step = self._access([*inputs, *outputs], ())  # A loop carries this view, and writes through it.
        else:
            step = self._access(data_inputs(call, inputs), outputs)
        if not outputs:  # An in-place kernel returns its first argument.
            step.updates = () if step.writes else self._regions(call.args[:1])
            for region in set(step.updates).intersection(self._resized).difference(self._filled):
                self._resized[region].begins.append(region)  # An empty tensor that is filled piece by piece.
            if call.args[-1] != call.args[0]:
                self._bound[call.args[-1]] = self._regions(call.args[:1])
        return step

    def _is_read_unfilled(self, region: Region) -> bool:
        return region in self._read and region not in self._filled

    def _note_state(self, index: int) -> None:
        """A tensor that is read before it is first written, by a copy, keeps its contents from call to call."""
        state = list(filter(self._is_read_unfilled, self._regions([index])))
        self._steps[0].begins += state
        self._state += state

    def _copy_row(self, call: KernelCall) -> Step:
        """A tensor that a loop fills row by row holds contents from the start of that loop."""
        rows = self._regions(call.args[:1])
        step = Step(reads=self._regions(call.args[:2]), writes=rows, updates=rows)
        before = self._steps[self._open_loops[-1] - 1 if self._open_loops else -1]
        before.begins += [region for region in step.writes if region not in self._filled]
        return step

    def _delegate(self, call: DelegateCall) -> Step:
        interface = self._interfaces.of(self._method.delegates[call.delegate])
        if interface and not interface.fault:
            step = self._access(
                (index for position, index in enumerate(call.args) if position in interface.inputs),
                (index for position, index in enumerate(call.args) if position in interface.outputs),
            )
            # A delegate is skipped when its results are empty. They were sized before it, and hold nothing older.
            for region in step.writes:
                if region in self._resized and region not in self._filled:
                    self._resized[region].begins.append(region)
            return step
        # Outputs come last. Others that nothing has written may be outputs or views, so they overwrite nothing.
        step = self._access(call.args[:-1], call.args[-1:])
        while step.reads and step.reads[-1] not in self._filled and step.reads[-1] not in self._read:
            step.begins.append(step.reads.pop())
        return step

    def _move(self, source: int, destination: int) -> Step:
        reads = self._regions([source])
        begins = [replace(region, value=destination, moved=True) for region in reads]
        # Each branch moves its own result here. The list is shared, so that every move ends all the others.
        choices = self._bound[destination] = self._moved.setdefault(destination, [])
        choices += begins
        return Step(reads, begins=begins, ends=choices)


def rebound_tensors(method: Method) -> set[int]:
    """The tensors that are pointed at another's memory as the method runs."""
    rebound = set()
    for instruction in method.instructions:
        if isinstance(instruction, MoveCall):
            rebound.add(instruction.target)
        elif isinstance(instruction, KernelCall) and (
            instruction.operator == VIEW or not split_arguments(instruction)[1]
        ):
            rebound.update(instruction.args[-1:])
    return rebound
