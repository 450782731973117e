"""Checks any program against what the runtime accepts, without running it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from ptec.analysis import accesses
from ptec.analysis.overwrites import overwrite_faults
from ptec.analysis.structure import Fault, structure_faults
from ptec.dtypes import DType
from ptec.flatbuffer import Budget, MalformedError
from ptec.pte import external, model, weight_cache
from ptec.pte.delegates import Interfaces
from ptec.pte.model import DelegateCall, EValue, Executable, FreeCall, JumpFalse, KernelCall, Method, Tensor
from ptec.pte.text import printable
from ptec.target import Parameter, Target, find

MAX_FINDINGS = 1000

_RECOMPILE = "Compiling the model again mends it."
_RUNTIME_NAMESPACES = ("aten::", "executorch_prim::", "dim_order_ops::")
_SCALARS = (int, float, bool)
_ACCEPTED: dict[str, tuple[type, ...]] = {
    "Tensor": (Tensor,),
    "Scalar": _SCALARS,
    "int": (int,),
    "ScalarType": (int,),
    "MemoryFormat": (int,),
    "float": (float,),
    "bool": (bool,),
    "str": (str,),
    "int[]": (model.IntList,),
    "float[]": (model.DoubleList,),
    "bool[]": (model.BoolList,),
    "Tensor[]": (model.TensorList,),
    "Tensor?[]": (model.OptionalTensorList,),
}


@dataclass(frozen=True)
class Finding:
    method: str
    kind: str  # As in `Fault`.
    message: str
    instruction: int | None = None

    def __str__(self) -> str:
        place = "" if self.instruction is None else f", instruction {self.instruction}"
        return printable(f"{self.method}{place}: {self.message}")


def verify(
    executable: Executable, target: Target | None = None, weights: Mapping[str, external.Entry] | None = None
) -> list[Finding]:
    """What is wrong with a program and its `.ptd` file, up to `MAX_FINDINGS`. A sound program gives an empty list."""
    addresses = {key: (".ptd", entry.offset) for key, entry in (weights or {}).items()}
    addresses |= {
        key: (".pte", x.offset) for key, x in executable.named_data.items() if isinstance(x, model.StoredData)
    }
    return list(islice(_findings(executable, target or Target(), addresses), MAX_FINDINGS))


def verify_weights(weights: Mapping[str, external.Entry]) -> list[Finding]:
    """What may be wrong with a `.ptd` file, as far as can be told without its program."""
    groups = weight_cache.sharers({key: entry.offset for key, entry in weights.items() if not entry.is_tensor})
    advice = "That is a fault if one XNNPACK delegate uses both: verify the .pte file to find out, or compile it again."
    return [Finding("weights", "cache", f"{a} and {b} share bytes. {advice}") for a, b, *_ in groups[:MAX_FINDINGS]]


def _cache_faults(
    method: Method,
    addresses: Mapping[str, object],
    biases: dict[str, str | None],
    interfaces: Interfaces,
    budget: Budget,
) -> Iterator[Fault]:
    for index, delegate in enumerate(method.delegates):
        if interface := interfaces.of(delegate):
            budget.spend(len(interface.keys))
            for message in weight_cache.faults(interface, addresses, biases):
                yield Fault("cache", f"delegate {index} {message}. {_RECOMPILE}")


def _findings(executable: Executable, target: Target, addresses: Mapping[str, object]) -> Iterator[Finding]:
    for name, count in Counter(method.name for method in executable.methods).items():
        if count > 1:
            yield Finding(name, "method", f"{count} methods have this name, and only the first can be loaded")
    interfaces, budget = Interfaces(), Budget()
    biases: dict[str, str | None] = {}
    for method in executable.methods:
        try:
            faults = list(islice(structure_faults(method), MAX_FINDINGS))
            for fault in faults or _Checker(method, target, interfaces, budget).faults():
                yield Finding(method.name, *fault)
            for fault in _cache_faults(method, addresses, biases, interfaces, budget):
                yield Finding(method.name, *fault)
        except MalformedError as error:
            yield Finding(method.name, "limit", f"it is too large to check: {error}")
            return


def _describe(value: EValue) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


class _Checker:
    """The checks that need a sound structure."""

    def __init__(self, method: Method, target: Target, interfaces: Interfaces, budget: Budget) -> None:
        self._method = method
        self._target = target
        self._interfaces = interfaces
        self._budget = budget
        self._computed = accesses.computed_values(method)
        self._given_memory = {*method.inputs, *method.outputs} | accesses.rebound_tensors(method)

    def faults(self) -> Iterator[Fault]:
        method = self._method
        yield from self._value_faults()
        yield from self._missing_kernels()
        yield from self._blob_faults()
        for position, instruction in enumerate(method.instructions):
            for kind, message in self._instruction_faults(instruction):
                yield Fault(kind, message, position)
        yield from overwrite_faults(method, accesses.trace(method, self._interfaces, self._budget), self._budget)

    def _may_be(self, index: int, types: tuple[type, ...]) -> bool:
        actual = type(self._method.values[index])
        return actual in types or (index in self._computed and actual in _SCALARS and types[0] in _SCALARS)

    def _value_faults(self) -> Iterator[Fault]:
        for index, value in enumerate(self._method.values):
            if isinstance(value, model.IntList) and not all(self._may_be(item, (int,)) for item in value.items):
                yield Fault("argument", f"list {index} should hold only integers")
            if not isinstance(value, Tensor):
                continue
            if value.unbounded:
                yield Fault("tensor", f"value {index} has no bound on its size, which the portable runtime refuses")
            if value.allocation and value.nbytes and value.allocation.offset % min(value.dtype.itemsize, 8):
                yield Fault("tensor", f"value {index}, {value}, is misaligned at offset {value.allocation.offset:,}")
            if value.data and value.data.size < value.nbytes:
                yield Fault("tensor", f"value {index}, {value}, has only {value.data.size:,} bytes of data")

    def _missing_kernels(self) -> Iterator[Fault]:
        seen = set()
        for position, call in enumerate(self._method.instructions):
            if isinstance(call, KernelCall) and call.operator not in seen:
                seen.add(call.operator)
                if cause := self._why_missing(call.operator):
                    yield Fault("kernel", f"{call.operator} is not in {self._target}: {cause}", position)

    def _why_missing(self, operator: str) -> str | None:
        kernel, target = find(operator), self._target
        if kernel is None:
            # Only the app knows its own operators, unless a list of them is given.
            is_trusted = target.operators is not None or not operator.startswith(_RUNTIME_NAMESPACES)
            return None if is_trusted and target.selects(operator) else "the app must register it"
        if target.kernel(operator):
            return None
        return f"it needs release {kernel.since}" if target.selects(operator) else "add it to the build's operators"

    def _blob_faults(self) -> Iterator[Fault]:
        for index, delegate in enumerate(self._method.delegates):
            interface = self._interfaces.of(delegate)
            if interface and interface.fault:
                yield Fault("delegate", f"the data of delegate {index} is corrupted: {interface.fault}")

    def _instruction_faults(self, instruction: model.Instruction) -> Iterator[tuple[str, str]]:
        values = self._method.values
        match instruction:
            case KernelCall():
                yield from (("argument", message) for message in self._kernel_faults(instruction))
            case DelegateCall():
                yield from (("delegate", message) for message in self._delegate_faults(instruction))
            case FreeCall(index) if not isinstance(values[index], Tensor):
                yield "argument", f"it frees value {index}, which is {_describe(values[index])}"
            case JumpFalse(index, _):
                value = values[index]
                is_mask = isinstance(value, Tensor) and value.dtype == DType.bool
                if not is_mask and not self._may_be(index, (bool, str)):  # A string is how a guard fails.
                    yield "jump", f"its condition, value {index}, is neither a bool nor a bool tensor"

    def _kernel_faults(self, call: KernelCall) -> Iterator[str]:
        kernel = find(call.operator)
        if kernel is None:
            return
        if len(call.args) != kernel.argument_count:
            yield f"{call.operator} takes {kernel.argument_count} arguments, but is given {len(call.args)}"
            return
        tensor_outs = [out for out in kernel.outs if out.type.startswith("Tensor")]  # A scalar out is just replaced.
        for parameter, index in zip((*kernel.parameters, *tensor_outs), call.args, strict=False):
            if not self._fits(parameter, index):
                actual = _describe(self._method.values[index])
                yield f"{call.operator} takes {parameter.type} {parameter.name}, but value {index} is {actual}"
        touches_data = call.operator != accesses.VIEW and call.operator not in accesses.RESIZES
        if touches_data and not accesses.always_fails(self._method, call):
            inputs, outputs = accesses.split_arguments(call)
            yield from self._memory_faults(accesses.data_inputs(call, inputs), outputs or inputs[:1])

    def _fits(self, parameter: Parameter, index: int) -> bool:
        if self._method.values[index] is None and parameter.type.endswith("?"):
            return True
        accepted = _ACCEPTED.get(parameter.type.removesuffix("?"))
        return accepted is None or self._may_be(index, accepted)

    def _delegate_faults(self, call: DelegateCall) -> Iterator[str]:
        interface = self._interfaces.of(self._method.delegates[call.delegate])
        if interface is None or interface.fault:
            return
        positions = interface.inputs | interface.outputs
        self._budget.spend(len(positions))
        if len(call.args) < (count := max(positions, default=-1) + 1):
            yield f"delegate {call.delegate} takes {count} arguments, but is given {len(call.args)}"
            return
        for index in (call.args[position] for position in sorted(positions)):
            if not isinstance(self._method.values[index], Tensor):
                yield f"XNNPACK takes only tensors, but value {index} is {_describe(self._method.values[index])}"
        inputs, outputs = ([call.args[position] for position in side] for side in (interface.inputs, interface.outputs))
        yield from self._memory_faults(inputs, outputs)

    def _memory_faults(self, inputs: Sequence[int], outputs: Sequence[int]) -> Iterator[str]:
        written = set(accesses.tensors_in(self._method, outputs, self._budget))
        for index in sorted({*accesses.tensors_in(self._method, inputs, self._budget), *written}):
            tensor = self._method.values[index]
            assert isinstance(tensor, Tensor)
            if tensor.allocation or not tensor.nbytes:
                continue
            if tensor.data or tensor.external:
                if index in written:
                    yield f"it writes to value {index}, which is a constant"
            elif index not in self._given_memory:
                yield f"value {index}, {tensor}, has no memory"
