"""Emitting all methods of a program."""

from ptec.emit import arenas
from ptec.emit.method import MethodAssembler
from ptec.emit.options import EmitOptions
from ptec.ir import Function, Input, TensorType, Value
from ptec.notes import MethodNotes
from ptec.pte.model import Executable
from ptec.target import Target


def _described(entry: Input) -> object:
    return TensorType(entry.value.dtype, entry.shape) if isinstance(entry.value, Value) else entry.value


def _signature(function: Function) -> tuple[list[str], list[str]]:
    inputs = [f"{entry.name}: {_described(entry)!r}" for entry in function.inputs]
    results = function.body.results
    return inputs, [repr(out.literal if out.index is None else results[out.index].type) for out in function.outputs]


def emit(functions: list[tuple[Function, Target, EmitOptions]]) -> tuple[Executable, dict[str, MethodNotes]]:
    assemblers = [MethodAssembler(*function) for function in functions]
    for assembler in assemblers:
        assembler.run()
    states, state_size = arenas.state_offsets(assemblers, max(a.options.alignment for a in assemblers))
    executable, notes = Executable([]), {}
    for assembler in assemblers:
        function = assembler.function
        own = MethodNotes(*_signature(function), fallbacks=function.fallbacks, origins=assembler.origins)
        notes[function.name] = own
        arenas.plan(assembler, states if assembler.states else {}, state_size, own)
        executable.methods.append(assembler.method)
        executable.named_data |= assembler.named_data
    return executable, notes
