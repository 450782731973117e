"""Running a model in eager mode without changing it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from ptec.api.model import Model
from ptec.frontend.capture.forms import as_exported
from ptec.frontend.capture.rewriting.running.joining import Changes
from ptec.frontend.capture.rewriting.running.ownership import Own
from ptec.frontend.graphs import keeps_attributes
from ptec.frontend.importer.state.shared import SharedState

State = dict[str, Any]
Interpreter = Callable[[torch.fx.GraphModule], torch.fx.Interpreter]


class Call(NamedTuple):
    method: str
    inputs: Sequence[Any]  # Flat.


class Result(NamedTuple):
    outputs: list[Any]
    inputs: list[Any]  # As the call left them.


def cloned(values: Iterable[Any]) -> list[Any]:
    """Tensors that are one object stay so."""
    copies: dict[int, torch.Tensor] = {}
    return [copies.setdefault(id(x), x.detach().clone()) if isinstance(x, torch.Tensor) else x for x in values]


def _changeable(program: ExportedProgram) -> State:
    """Parameters are left out: they are large, and inference does not write them."""
    stored = {**program.constants, **program.state_dict}
    specs = program.graph_signature.input_specs
    names = [spec.target for spec in specs if spec.target and spec.kind is not InputKind.PARAMETER]
    return {name: stored[name] for name in names if isinstance(stored[name], torch.Tensor)}


def _holds_tensor(module: torch.nn.Module, path: str) -> bool:
    found: Any = module
    for name in path.split("."):
        found = getattr(found, name, None)
    return isinstance(found, torch.Tensor)


def _run_module(module: torch.nn.Module, program: ExportedProgram, state: State, inputs: list[Any]) -> list[Any]:
    args, kwargs = pytree.tree_unflatten(inputs, program.call_spec.in_spec)
    own = {name: tensor for name, tensor in state.items() if _holds_tensor(module, name)}
    with as_exported(module, program, own):
        outputs = module(*args, **kwargs)
    state.update(own)
    return pytree.tree_leaves(outputs)


def _run_graph(interpreter: Interpreter, program: ExportedProgram, state: State, inputs: list[Any]) -> list[Any]:
    """`program.module()` would refuse the sizes 0 and 1, and write to the program's own buffers."""
    signature, given = program.graph_signature, iter(inputs)
    stored = program.state_dict | state
    operands = {
        spec.target or spec.arg.name: stored[spec.target] if spec.target else next(given)
        for spec in signature.input_specs
    }
    results = cloned(interpreter(program.graph_module).run(*operands.values(), enable_io_processing=False))
    pairs = list(zip(signature.output_specs, results, strict=True))
    for spec, result in pairs:
        if spec.kind.name.endswith("MUTATION") and spec.target:
            operands[spec.target].copy_(result)
    return [result for spec, result in pairs if spec.kind is OutputKind.USER_OUTPUT]


@contextmanager
def _with_attributes(module: torch.nn.Module | None, program: ExportedProgram, kept: Changes) -> Iterator[Changes]:
    """The module's plain attributes are as `kept` says, within. The result then says how they were left."""
    left: Changes = {}
    if module is None or not keeps_attributes(program):
        yield left
        return
    own = Own([module])
    try:
        for place, value in kept.items():
            place.put(value)
        yield left
        left |= own.changes()
    finally:
        own.restore()


def _is_all_nan(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 0 and bool(value.isnan().all())


class Eager:
    """Runs methods on a copy of their state. They share the state that they share in a compiled file."""

    def __init__(self, model: Model, *, shares_state: bool = True) -> None:
        self.model = model
        self._sharing = SharedState(model.methods)
        shared: State = {}
        self._states = {name: shared if shares_state else {} for name in model.methods}
        self._attributes: dict[str, Changes] = {name: {} for name in model.methods}

    def fork(self) -> "Eager":
        """One that goes on from the same state, by itself."""
        twin, copies = copy.copy(self), {id(state): dict(state) for state in self._states.values()}
        twin._states = {name: copies[id(state)] for name, state in self._states.items()}
        twin._attributes = dict(self._attributes)
        return twin

    def call(
        self, call: Call, *, must_say_something: bool = False, interpreter: Interpreter = torch.fx.Interpreter
    ) -> Result:
        """Raises whatever the model does, and then leaves the state as it was."""
        program, kept = self.model.methods[call.method], self._states[call.method]
        initial = _changeable(program)
        common = partial(self._sharing.name_of, call.method)
        current = {name: kept.get(common(name), tensor) for name, tensor in initial.items()}
        state, inputs = dict(zip(current, cloned(current.values()), strict=True)), cloned(call.inputs)
        module = self.model._modules.get(call.method)
        run = partial(_run_graph, interpreter) if module is None else partial(_run_module, module)
        with torch.no_grad(), _with_attributes(module, program, self._attributes[call.method]) as attributes:
            outputs = cloned(run(program, state, inputs))
        if must_say_something and outputs and all(_is_all_nan(x) for x in outputs):
            raise ValueError("every result is NaN")
        kept.update({common(name): x for name, x in state.items() if not x.equal(current[name])})
        self._attributes[call.method] = attributes
        return Result(outputs, inputs)
