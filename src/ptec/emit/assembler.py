"""Appending values and instructions to a method, and noting when each buffer is live."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ptec import shapes
from ptec.dtypes import DType
from ptec.emit.options import EmitOptions
from ptec.emit.storage import Buffer, Home, Slot
from ptec.errors import ShapeError, UnsupportedError
from ptec.ir import Block, TensorType
from ptec.notes import Origin
from ptec.passes.limits import LARGEST_SIZE
from ptec.pte import model
from ptec.target import Kernel, Target

_LARGEST_RANK = 16


class Assembler(ABC):
    def __init__(self, name: str, target: Target, options: EmitOptions) -> None:
        self.method = model.Method(name)
        self.target, self.options = target, options
        self.origin = Origin()
        self.block: Block | None = None
        self.origins: list[Origin] = []
        self.buffers: list[Buffer] = []
        self.named_data: dict[str, model.Data] = {}
        self._literals: dict[str, int] = {}
        self._touched: list[dict[Buffer, None]] = []  # For each loop that is open.

    @property
    def here(self) -> int:
        return len(self.method.instructions)

    def value(self, value: model.EValue) -> int:
        self.method.values.append(value)
        return len(self.method.values) - 1

    def literal(self, value: model.EValue) -> int:
        """A value that no instruction changes, and so may be shared."""
        key = repr(value)
        if key not in self._literals:
            self._literals[key] = self.value(value)
        return self._literals[key]

    def allocate(self, type: TensorType, home: Home = Home.ARENA) -> Slot:
        buffer = Buffer(home, type, self.origin, self.block, self.here, self.here + 1)
        slot = self.place(type, buffer)
        self.buffers.append(buffer)
        return slot

    def place(self, type: TensorType, buffer: Buffer, offset: int = 0) -> Slot:
        if any(bound > LARGEST_SIZE for bound in type.bounds):
            raise ShapeError(
                f"The tensor {type} {self.origin} has a size with no upper bound under 2**31. ExecuTorch plans its "
                "memory ahead, so bound a size that depends on data where it arises: torch._check(n <= 1024)."
            )
        if len(type.shape) > _LARGEST_RANK:
            raise UnsupportedError(f"The tensor {type} {self.origin} has more than the runtime's {_LARGEST_RANK} axes.")
        tensor = model.Tensor(type.dtype, type.bounds, dynamic=not type.is_static)
        buffer.slots.append(Slot(self.value(tensor), tensor, buffer, offset))
        return buffer.slots[-1]

    def touch(self, slot: Slot) -> int:
        """Notes that the next instruction uses the slot."""
        slot.buffer.end = max(slot.buffer.end, self.here + 1)
        for touched in self._touched:
            touched[slot.buffer] = None
        return slot.index

    def append(self, instruction: model.Instruction) -> None:
        self.method.instructions.append(instruction)
        self.origins.append(self.origin)

    @contextmanager
    def unless_false(self, condition: int) -> Iterator[None]:
        """What is emitted within is skipped if `condition` is false."""
        self.append(jump := model.JumpFalse(condition, 0))
        yield
        jump.destination = self.here

    def jump(self, destination: int = 0) -> model.JumpFalse:
        self.append(jump := model.JumpFalse(self.literal(False), destination))
        return jump

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """What exists before a loop and is used in it stays live to its end."""
        outer = set(self.buffers)
        self._touched.append({})
        yield
        for buffer in self._touched.pop():
            if buffer in outer:
                buffer.end = max(buffer.end, self.here)

    @abstractmethod
    def scalar(self, value: shapes.Scalar) -> int:
        """The index of a value that holds `value` from here on."""

    def argument(self, value: Any, type: str) -> int:
        """The runtime aborts on a value of the wrong kind, so each is converted to the parameter's type."""
        if value is None or isinstance(value, str):
            return self.literal(value)
        if isinstance(value, Slot):
            return self.touch(value)
        if isinstance(value, DType):
            return self.literal(value.value)
        type = type.removesuffix("?")
        if type.startswith("Tensor"):
            items = tuple(-1 if item is None else self.touch(item) for item in value)
            return self.value(model.OptionalTensorList(items) if "?" in type else model.TensorList(items))
        if type == "int[]":
            return self.literal(model.IntList(tuple(self.argument(item, "int") for item in value)))
        if type.endswith("[]") and shapes.symbols_in(value):
            raise UnsupportedError(f"The list {value} {self.origin} cannot be computed at run time.")
        if type.endswith("[]"):
            is_bool = type == "bool[]"
            return self.literal(model.BoolList(tuple(value)) if is_bool else model.DoubleList(tuple(map(float, value))))
        if type == "bool":
            return self.scalar(value if shapes.kind_of(value) is bool else shapes.negate(shapes.equal(value, 0)))
        return self.scalar(shapes.to_float(value) if type == "float" else value + 0 if type == "int" else value)

    def call(self, kernel: str | Kernel, arguments: Sequence[Any], outs: Sequence[Slot] = ()) -> None:
        if isinstance(kernel, str):
            found = self.target.kernel(kernel)
            if found is None:
                raise UnsupportedError(f"The model needs {kernel} {self.origin}. Add it to the target's operators.")
            kernel = found
        # Scalars take instructions of their own, so they come before any tensor is marked as used.
        pairs = list(zip(arguments, (parameter.type for parameter in kernel.parameters), strict=True))
        ready = {at: self.argument(*pair) for at, pair in enumerate(pairs) if not pair[1].startswith("Tensor")}
        indices = [ready[at] if at in ready else self.argument(*pair) for at, pair in enumerate(pairs)]
        is_list = bool(kernel.outs) and kernel.outs[0].type == "Tensor[]"
        written = [self.argument(outs, "Tensor[]")] if is_list else [self.touch(out) for out in outs]
        if kernel.library != "prim":
            returned = self.argument(outs, "Tensor[]") if len(written) > 1 else (written or indices)[0]
            written.append(returned)
        self.append(model.KernelCall(kernel.name, (*indices, *written)))
