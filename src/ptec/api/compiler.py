"""`ptec.compile`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from ptec import frontend, vendors
from ptec.api import calibrating
from ptec.api.model import Model
from ptec.api.pipeline import Settings, build
from ptec.api.program import Program
from ptec.api.samples import Calibration
from ptec.emit import EmitOptions
from ptec.errors import PtecError
from ptec.frontend import Bounds
from ptec.frontend.importer.constants import constant_method
from ptec.ir import Function
from ptec.passes.runner import Listener
from ptec.pte import input_names
from ptec.quantization.tally import Tally
from ptec.recipes import check_options, recipe_named
from ptec.target import Target
from ptec.target.build import Operators
from ptec.target.profile import Profile

Exported = ExportedProgram | str | os.PathLike[str] | tuple[Any, ...]
Source = torch.nn.Module | Model | Exported | Mapping[str, Exported]


def _model_of(source: Source, args: Any, kwargs: Any, dynamic_shapes: Any) -> Model:
    if isinstance(source, torch.nn.Module):
        if args is None and kwargs is None:
            raise PtecError("A module needs example inputs: ptec.compile(model, (x,)).")
        return Model(frontend.export(source, () if args is None else args, kwargs, dynamic_shapes=dynamic_shapes))
    if any(given is not None for given in (args, kwargs, dynamic_shapes)):
        raise PtecError("The source is already exported, so it takes no example inputs or dynamic_shapes. Use bounds.")
    model = source if isinstance(source, Model) else Model(source)
    for name, method in model.methods.items():
        if name not in model._modules:  # Exporting a module has warned already.
            frontend.warn_if_traced_in_training(method)
    return model


def checked_bounds(bounds: Bounds | None) -> Bounds:
    if bounds and not isinstance(bounds, Mapping):
        raise PtecError(f"`bounds` must be a dictionary such as {{'x': {{0: 128}}}}, not {bounds!r}.")
    return bounds or {}


def _bounds_by_method(bounds: Bounds, methods: dict[str, ExportedProgram]) -> dict[str, Bounds]:
    """A bound applies to the input of that name in every method that has one."""
    inputs = {name: set(method.graph_signature.user_inputs) for name, method in methods.items()}
    known = set().union(*inputs.values())
    return {name: {k: v for k, v in bounds.items() if k in inputs[name] or k not in known} for name in methods}


def check_names(methods: Mapping[str, Any], constants: Mapping[str, Any]) -> None:
    if clash := methods.keys() & constants.keys():
        raise PtecError(f"{min(clash)!r} is both a method and a constant method. Rename one.")
    if not methods and not constants:
        raise PtecError("There is no method to compile.")


def imported(methods: dict[str, ExportedProgram], model: Model, target: Target, bounds: Bounds) -> list[Function]:
    """`methods` are the model's, perhaps partitioned."""
    functions = frontend.import_program(methods, target, _bounds_by_method(bounds, methods), model.methods)
    for function in functions:
        function.input_tree = input_names.added(function.input_tree, [entry.name for entry in function.inputs])
    return functions


def compile(
    source: Source,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    backend: Any = "xnnpack",
    quantize: str | None = None,
    bounds: Bounds | None = None,
    constant_methods: Mapping[str, Any] | None = None,
    guards: bool = True,
    runtime: str = "1.4",
    operators: Operators | None = None,
    alignment: int = 16,
    unplanned: Iterable[str] = (),
    memory_budget: int | None = None,
    calibration: Calibration | None = None,
    file_budget: int | None = None,
    _listeners: Sequence[Listener] = (),
    _show: Callable[[str], None] = lambda _step: None,
    _tells_cost: bool = False,
    _profile: Profile | None = None,
) -> Program:
    """Compiles a model for the ExecuTorch runtime. Neither the module nor the exported program is changed.

    Args:
        source: A module, a Model, or the `methods` of one: an ExportedProgram, a `.pt2`, or a dictionary of those.
        args: Example inputs, for a module. With `kwargs` and `dynamic_shapes`, as in `torch.export.export`.
        backend: "xnnpack", or "portable" for a runtime that has only the portable kernels. Or an ExecuTorch
            Partitioner, or a list of them; what they leave runs on kernels, or on XNNPACK if "xnnpack" ends the list.
        quantize: "auto", for the least error in a size; "static", for 8-bit convolutional models; or "int8" or
            "8da4w", to quantize linear, recurrent and embedding layers without calibration.
        calibration: Samples of real inputs, or their path. Some are held out, and printing the program gives the
            error on those. A language model from `ptec.hf` needs none.
        file_budget: With "auto", the most bytes that the file may take.
        bounds: Limits for dynamic sizes, as `{input: {axis: max or (min, max)}}`.
        constant_methods: Methods that only return these values, for metadata.
        guards: Whether each call checks its sizes and the model's own assertions.
        runtime: The oldest ExecuTorch release that must run the file.
        operators: The kernels of a selective build, such as "aten::add.out". No others are used.
        alignment: Of tensors in the planned memory, in bytes.
        unplanned: Any of "inputs", "outputs" and "buffers", whose memory the app then provides.
        memory_budget: The most bytes that a method's planned memory may take. Layers go by strips if they must.
    """
    partitioners, own_backend = vendors.split_backend(backend)
    recipe = recipe_named(quantize)
    target = Target(runtime, operators, _profile)
    kinds = frozenset([unplanned] if isinstance(unplanned, str) else unplanned)
    check_options(recipe, calibration is not None, file_budget)
    calibrates = recipe is not None and recipe.calibrates
    if calibrates and partitioners:
        raise PtecError(f'quantize="{quantize}" is for the backends "xnnpack" and "portable". For others, use torchao.')
    options = EmitOptions(guards, alignment, kinds, memory_budget)
    settings = Settings(own_backend, target, options, None if calibrates else recipe)
    with frontend.exclusive():
        model = _model_of(source, args, kwargs, dynamic_shapes)
        constants = {**model.constants, **(constant_methods or {})}
        check_names(model.methods, constants)
        methods = vendors.partitioned(model.methods, partitioners, target.release)
        load = partial(imported, methods, model, target, checked_bounds(bounds))

        def built(functions: list[Function]) -> Program:
            functions = [*functions, *(constant_method(name, value) for name, value in constants.items())]
            tally = Tally()
            program = Program(*build(dict.fromkeys(functions, settings), [*_listeners, *([tally] if recipe else [])]))
            if recipe:
                tally.warn(recipe)
            return program

        compilation = calibrating.Compilation(load, built, settings, operators is not None, _show)
        if recipe and (calibrates or calibration is not None or (_tells_cost and model._samples_in)):
            program = compilation.measured(model, recipe, calibration, file_budget)
        else:
            program = built(load())
    program._companion = model._companion
    return program
