"""Finding where a file departs from eager, by compiling its model again with intermediate results as outputs."""

import bisect
import copy
import operator
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind, OutputSpec, TensorArgument

from ptec.analysis.verify import verify
from ptec.api.compiler import compile
from ptec.api.model import Model
from ptec.backends.table import backend_that_calls
from ptec.checking.comparison import file_difference, run_file
from ptec.checking.difference import difference, result_difference
from ptec.checking.eager import Call, Eager
from ptec.checking.sides import COND, WHILE
from ptec.checking.sizes import file_bounds, placeholders
from ptec.errors import PtecError
from ptec.frontend import Bounds
from ptec.frontend.graphs import python_notes
from ptec.frontend.origins import origin_of
from ptec.pte import external
from ptec.recipes import Recipe
from ptec.runtime.session import Session

_SHOWABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool, torch.int32, torch.int64}


class Probe(NamedTuple):
    method: str
    node: fx.Node


def _is_a_loops_own(node: fx.Node) -> bool:
    """The flag and the index that a captured loop carries first, which a file need not keep."""
    loop, position = node.args if node.target is operator.getitem else (None, None)
    return isinstance(loop, fx.Node) and loop.target is WHILE and bool(python_notes(loop)) and position in (0, 1)


def _probes(model: Model) -> list[Probe]:
    return [
        Probe(name, node)
        for name, program in model.methods.items()
        for node in program.graph.nodes
        if node.op == "call_function" and getattr(node.meta.get("val"), "dtype", None) in _SHOWABLE
        if "empty" not in str(node.target)  # Its contents are arbitrary.
        if not _is_a_loops_own(node)
    ]


def _exposing(program: ExportedProgram, nodes: Sequence[fx.Node]) -> ExportedProgram:
    """The program with more outputs. Each is a copy, since a later node may change the original in place."""
    graph: fx.Graph = fx.Graph()
    twins: dict[fx.Node, fx.Node] = {}
    results: Any = graph.graph_copy(program.graph, twins)
    copies = []
    for node in nodes:
        with graph.inserting_after(twins[node]):
            copies.append(graph.call_function(torch.ops.aten.clone.default, (twins[node],)))
        copies[-1].meta["val"] = node.meta["val"]
    graph.output((*results, *copies))
    added = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in copies]
    signature, exposed = program.graph_signature, copy.copy(program)
    exposed._graph_module = fx.GraphModule(program.graph_module, graph)
    exposed._graph_module.meta = dict(program.graph_module.meta)
    exposed._graph_signature = ExportGraphSignature(signature.input_specs, [*signature.output_specs, *added])
    return exposed


def _narrowed(bounds: Bounds, model: Model, calls: Sequence[Call]) -> Bounds:
    """Just enough for these calls: every intermediate result at its largest may not fit in memory."""
    seen: dict[tuple[str, int], int] = {}
    for call in calls:
        for name, value in zip(placeholders(model.methods[call.method]), call.inputs, strict=True):
            for axis, size in enumerate(getattr(value, "shape", ())):
                seen[name, axis] = max(size, seen.get((name, axis), 2))
    return {
        name: {axis: _at_most(bound, seen.get((name, axis))) for axis, bound in axes.items()}
        for name, axes in bounds.items()
    }


def _at_most(bound: int | tuple[int, int], size: int | None) -> int | tuple[int, int]:
    if size is None:
        return bound
    return min(bound, size) if isinstance(bound, int) else (bound[0], min(bound[1], size))


def options_like(session: Session, model: Model, given: Bounds, recipe: Recipe | None = None) -> dict[str, Any]:
    """The options under which the model compiles to a file like the session's, as far as that file tells."""
    methods = session.methods
    pairs = [(program, methods[name]) for name, program in model.methods.items() if name in methods]
    bounds: dict[str, dict[int, Any]] = {}
    # A bound applies to every input of that name, so it is given only where all of them have it.
    for name, axes in (item for pair in pairs for item in file_bounds(*pair, given).items()):
        bounds[name] = {axis: bound for axis, bound in axes.items() if bounds.get(name, axes).get(axis) == bound}
    backend = backend_that_calls(delegate.backend for method in methods.values() for delegate in method.delegates)
    return {"bounds": bounds, "quantize": recipe and recipe.name, "backend": backend.name}


class _Search:
    def __init__(
        self, session: Session, model: Model, calls: Sequence[Call], tolerance: float | None, options: dict[str, Any]
    ) -> None:
        self.session = session
        self.model, self.calls, self.tolerance, self.options = model, calls, tolerance, options

    def departure(self, probes: Sequence[Probe]) -> str:
        """What first differs in a fresh compile that shows these nodes, or nothing."""
        shown = {name: [probe.node for probe in probes if probe.method == name] for name in self.model.methods}
        programs = {name: _exposing(program, shown[name]) for name, program in self.model.methods.items()}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            compile(programs, **self.options).save(path := Path(folder, "probe.pte"))
            session, eager = self.session.like(path), Eager(Model(programs))
            found = (self._in_call(session, eager, call, shown[call.method]) for call in self.calls)
            return next(filter(None, found), "")

    def _in_call(self, session: Session, eager: Eager, call: Call, nodes: list[fx.Node]) -> str:
        try:
            want = eager.call(call)
        except Exception as error:  # An operator of the graph may raise anything.
            raise PtecError(f"PyTorch cannot run the exported graph: {str(error).partition(chr(10))[0]}") from error
        if not nodes:
            problem = file_difference(session, call, want, self.tolerance).problem
            return problem and f"In {call.method}, {problem}"
        got = run_file(session, call)
        for node, ours, theirs in zip(nodes, got.outputs[-len(nodes) :], want.outputs[-len(nodes) :], strict=True):
            if problem := difference(ours, theirs, self.tolerance).problem:
                return f"The first node that departs from eager is {_described(node)}. Its result {problem}."
        return ""

    def finding(self) -> str:
        """Nothing, if a fresh compile agrees with eager."""
        symptom = self.departure([])
        return symptom and (self._first_node() or f"A fresh compile differs too, but at no single node. {symptom}")

    def _first_node(self) -> str:
        probes = _probes(self.model)
        if found := self.departure(probes):
            return found
        # Showing a node keeps it from being fused, which may hide the fault. So show as many last ones as keep it.
        start = bisect.bisect_left(range(len(probes)), True, lo=1, key=lambda k: bool(self.departure(probes[k:])))
        return self.departure(probes[start:]) if start < len(probes) else ""


def _described(node: fx.Node) -> str:
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    if isinstance(notes := python_notes(call), dict):
        return f"the {'branch' if call.target is COND else 'loop'} at {notes['line']}"
    return f"{str(call.target).removesuffix('.default')} {origin_of(call)}"


def _export_fault(model: Model, calls: Sequence[Call], tolerance: float | None) -> str:
    first, second, graph = Eager(model), Eager(model), Eager(Model(model.methods))
    for call in calls:
        want = first.call(call)
        if result_difference(second.call(call), want, tolerance).problem:
            return "The model itself is random. Call .eval(), and pass any random numbers in as inputs."
        if model._modules and _fails(lambda: result_difference(graph.call(call), want, tolerance).problem):  # noqa: B023
            return (
                "The exported graph already differs from the module, before ptec compiles it. Export records one path "
                "through Python code, so look for code that depends on a size, a value or a Python attribute."
            )
    return ""


def _fails(test: Callable[[], str]) -> bool:
    try:
        return bool(test())
    except Exception:  # An operator of the graph may raise anything.
        return True


def explain(
    session: Session,
    model: Model,
    calls: Sequence[Call],
    bounds: Bounds,
    tolerance: float | None,
    recipe: Recipe | None,
) -> str:
    """Why the last of `calls` went wrong, when all are made in order."""
    if fault := _export_fault(model, calls, tolerance):
        return fault
    options = options_like(session, model, bounds, recipe)
    narrow = options | {"bounds": _narrowed(options["bounds"], model, calls)}
    if narrow != options:
        with suppress(PtecError):  # Another method may need larger sizes.
            if found := _Search(session, model, calls, tolerance, narrow).finding():
                return found
    try:
        if found := _Search(session, model, calls, tolerance, options).finding():
            return found
    except PtecError as error:
        return f"The node at fault was not found: {error}"
    weights = external.read(session.weights) if session.weights else {}
    if faults := [finding for finding in verify(session.executable, weights=weights) if finding.kind == "cache"]:
        return f"A fresh compile of the source agrees with eager, and {session.name} has a fault. In {faults[0]}"
    if model._rounding:
        return (
            f"A fresh compile agrees with the exported graph, whose {model._rounding[1]}. That may be too coarse for "
            f"this model: try a wider --cache. Otherwise {session.name} was made from another model."
        )
    return (
        f"A fresh compile of the source agrees with eager, so {session.name} was made from another model or with "
        "other options. Repeat any --quantize and --bound, and seed the source's weights if they are random."
    )
