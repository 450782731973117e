"""An ExportedProgram as a function of the IR: its inputs, weights, state and outputs."""

from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec, OutputKind
from torch.utils import _pytree as pytree

from ptec.errors import ShapeError, UnsupportedError
from ptec.frontend import rules as _rules  # noqa: F401 (importing registers them)
from ptec.frontend.capture import transforms
from ptec.frontend.graphs import input_nodes, keeps_attributes
from ptec.frontend.identity import Place
from ptec.frontend.importer import higher_order as _higher_order  # noqa: F401 (likewise)
from ptec.frontend.importer import python_loops as _python_loops  # noqa: F401 (likewise)
from ptec.frontend.importer.aliasing import Variable
from ptec.frontend.importer.assumptions import guard_assumptions
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.complex_pairs import is_complex
from ptec.frontend.importer.dims import Bounds, declare_dims
from ptec.frontend.importer.state.shared import SharedState
from ptec.frontend.importer.subclasses import unwrapped
from ptec.frontend.importer.walker import Walker, inline
from ptec.frontend.messages import listed, warn
from ptec.frontend.symbolic import SYMBOLIC, Symbols
from ptec.ir import Function, Input, Output, State, TensorType, Value, Yield
from ptec.ir.garbage import collector_paused
from ptec.ops import Weight, inverse
from ptec.ops.refusals import Refusals
from ptec.target import Target

_CHANNELS_LAST = (0, 2, 3, 1)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    if tensor.ndim != 4:
        return False
    size, stride = ([n if isinstance(n, int) else n.node.hint for n in ns] for ns in (tensor.shape, tensor.stride()))
    example = torch.empty_strided(size, stride, device="meta")
    return example.is_contiguous(memory_format=torch.channels_last) and not example.is_contiguous()


def _tree_text(spec: Any) -> str:
    try:
        return pytree.treespec_dumps(spec)
    except (NotImplementedError, TypeError):  # A container without a registered name. The runtime never reads this.
        return ""


class _Held(NamedTuple):
    place: Place
    variable: Variable
    value: Value


class _ProgramImport:
    def __init__(self, program: ExportedProgram, name: str, target: Target, shared: SharedState) -> None:
        self.program, self.shared = program, shared
        self.function = Function(name)
        self.b = Importer(self.function, target, inline)
        self.symbols = Symbols(program.range_constraints)
        self.arguments: dict[Variable, Input] = {}
        # By the name that tied tensors have in common, so that they are one variable.
        self.stored: dict[tuple[str, Place | None], _Held] = {}

    def run(self, bounds: Bounds, refusals: Refusals) -> Function:
        signature, function = self.program.graph_signature, self.function
        pairs = [(spec, node.meta.get("val")) for spec, node in input_nodes(self.program)]
        given = {s.arg.name: fake for s, fake in pairs if s.kind is InputKind.USER_INPUT}
        declare_dims({name: x for name, x in given.items() if isinstance(x, torch.Tensor)}, self.symbols, bounds)
        operands = [self._input(s, fake) if s.kind is InputKind.USER_INPUT else self._stored(s) for s, fake in pairs]
        guard_assumptions(self.b, self.program, function.inputs)
        module = self.program.graph_module
        results = Walker(self.b, self.symbols, module, refusals).run(module, operands)
        by_name = {s.target or s.arg.name: x for s, x in zip(signature.input_specs, operands, strict=True)}
        self._finish(list(zip(signature.output_specs, results, strict=True)), by_name)
        function.input_tree, function.output_tree = map(_tree_text, self.program.call_spec)
        return function

    def _input(self, spec: InputSpec, fake: Any) -> Any:
        name = spec.arg.name
        if isinstance(fake, SYMBOLIC):
            raise ShapeError(f"The input {name!r} is a dynamic number, but the runtime accepts only the value that a "
                             "number was exported with. Pass it as a tensor, and call .item() on that.")  # fmt: skip
        if not isinstance(fake, torch.Tensor):
            literal = spec.arg.value if isinstance(spec.arg, ConstantArgument) else fake
            self.function.inputs.append(Input(name, literal))
            return literal
        if fake.is_complex():
            raise UnsupportedError(f"The input {name!r} is complex. Pass torch.view_as_real of it, and call "
                                   "torch.view_as_complex in the model.")  # fmt: skip
        if fake.layout is not torch.strided:
            raise UnsupportedError(f"The input {name!r} is sparse. Pass it as dense tensors.")
        dtype, shape = self.symbols.type_of(fake)
        order = _CHANNELS_LAST if _is_channels_last(fake) else None
        value = Value(TensorType(dtype, tuple(shape[axis] for axis in order) if order else shape))
        self.function.body.parameters.append(value)
        self.function.inputs.append(entry := Input(name, value, order))
        variable = Variable(self.b.permute(value, inverse(order)) if order else value)
        self.arguments[variable] = entry
        return variable

    def _stored(self, spec: InputSpec) -> Any:
        name = spec.target or spec.arg.name
        return unwrapped(name, self.program.state_dict.get(name, self.program.constants.get(name)), self._plain)

    def _plain(self, name: str, tensor: Any) -> Variable:
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout is not torch.strided:
            raise UnsupportedError(f"{name} is not a dense tensor with data, so it cannot be stored in the file.")
        if is_fake(tensor):
            raise UnsupportedError(f"Export lost track of {name}, as it does after `.data`. Use .detach() instead.")
        place, common = Place.of(tensor), self.shared.name_of(self.function.name, name)
        is_state = common in self.shared.written
        key = common, None if is_state else place
        if key not in self.stored:
            value = self.b.constant(tensor, name)
            held = value
            if is_state:
                held = self._state(common, value)
                value = self.b.as_complex(held) if tensor.is_complex() else held
            self.stored[key] = _Held(place, Variable(value), held)
        return self.stored[key].variable

    def _state(self, name: str, constant: Value) -> Value:
        """The initial value is copied, because the caller may well run the module before saving."""
        constant = self.b.as_real(constant)
        tensor = constant.weight.tensor()
        is_zeros = not tensor.reshape(-1).contiguous().view(torch.uint8).any()  # As a large cache is.
        initial = Weight.of(tensor.new_zeros(()).expand(tensor.shape) if is_zeros else tensor.clone())
        parameter = Value(constant.type)
        self.function.body.parameters.append(parameter)
        self.function.states[parameter] = State(name, constant.type, initial)
        return parameter

    def _finish(self, outputs: list[tuple[Any, Any]], by_name: dict[str, Any]) -> None:
        function = self.function
        results: list[Value] = []
        if any(spec.kind.name.startswith(("LOSS", "GRADIENT")) for spec, _ in outputs):
            raise UnsupportedError("The program has a loss and gradients. Export the model's forward pass alone.")
        # A functionalized program returns the new values of what it mutates.
        for variable, value in [(by_name[s.target], x.read()) for s, x in outputs if s.kind.name.endswith("MUTATION")]:
            variable.write(self.b, value)
        for spec, result in outputs:
            if spec.kind is OutputKind.USER_OUTPUT and isinstance(result, Variable):
                if is_complex(result.read()):
                    raise UnsupportedError(f"Output {len(function.outputs)} of {function.name} is complex. "
                                           "Return torch.view_as_real of it.")  # fmt: skip
                function.outputs.append(Output(len(results)))
                results.append(result.read())
            elif spec.kind is OutputKind.USER_OUTPUT:
                function.outputs.append(Output(None, result))
        for variable, entry in self.arguments.items():
            if variable.version and isinstance(entry.value, Value):
                function.updates[entry.value] = len(results)
                results.append(self.b.permute(variable.read(), entry.dim_order or range(entry.value.rank)))
        for (name, _), (place, variable, value) in self.stored.items():
            if variable.version:
                self._refuse_overlap(place, name)
                function.updates[value if value in function.states else self._state(name, value)] = len(results)
                results.append(self.b.as_real(variable.read()))
        function.body.end.set_inputs(results)
        function.body.end.attrs = Yield(tuple(output.literal for output in function.outputs))

    def _refuse_overlap(self, place: Place, name: str) -> None:
        for (other_name, _), (other, *_) in self.stored.items():
            if other != place and place.overlaps(other):
                raise UnsupportedError(f"The model changes {name}, which shares memory with {other_name}. "
                                       "Give each its own with .clone().")  # fmt: skip


@collector_paused()
def import_program(
    programs: dict[str, ExportedProgram],
    target: Target,
    bounds: dict[str, Bounds],
    sources: dict[str, ExportedProgram] | None = None,
    share_by_name: bool = False,
) -> list[Function]:
    """One function for each method. What any of them changes is state in all that have it.

    `sources` are the programs as they were exported, if stock ExecuTorch has had them since.
    """
    sources = sources or programs
    if len(sources) > 1 and (keeping := [name for name, program in sources.items() if keeps_attributes(program)]):
        warn(
            f"{listed(keeping)} keeps state in plain attributes, which each method has for itself. "
            "If another method is to read or reset it, keep it in a buffer, with register_buffer."
        )
    programs = {name: transforms.applied(program) for name, program in programs.items()}
    shared = SharedState(programs, sources, share_by_name)
    while True:
        refusals = Refusals()
        functions = [
            _ProgramImport(program, name, target, shared).run(bounds.get(name, {}), refusals)
            for name, program in programs.items()
        ]
        refusals.raise_any()
        if shared.is_settled(functions):
            shared.warn_of_doubts()
            return functions
