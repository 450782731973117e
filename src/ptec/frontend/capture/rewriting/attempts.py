"""Tracing a model again and again, each time with more of its functions rewritten, until a trace goes through."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.export import ExportedProgram, _trace

from ptec.frontend.capture.rewriting.graph.outlining import outline
from ptec.frontend.capture.rewriting.graph.symbols import symbols_of
from ptec.frontend.capture.rewriting.python.source import described, is_authors
from ptec.frontend.capture.rewriting.python.swapping import Rewritten
from ptec.frontend.capture.rewriting.results import returned
from ptec.frontend.capture.rewriting.running.forms import Choice
from ptec.frontend.capture.rewriting.running.helpers import HELPERS
from ptec.frontend.capture.rewriting.running.hooks import hooking
from ptec.frontend.capture.rewriting.running.joining import Variables
from ptec.frontend.capture.rewriting.running.ownership import Own, Shared
from ptec.frontend.capture.rewriting.running.paths import outcome_of
from ptec.frontend.capture.rewriting.running.trace import ACTIVE, Plan, Trace
from ptec.frontend.capture.rewriting.state import Attributes
from ptec.frontend.capture.rewriting.stops import Again, Refusal
from ptec.frontend.capture.undoing import keeping_generators
from ptec.frontend.graphs import all_nodes

_DEEPEST = 20_000  # Each statement that is open takes several of Python's frames.


@contextmanager
def _deep_stack() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _DEEPEST))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _first_line(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return described(code.co_filename, code.co_firstlineno) if code else "forward"


def _culprit(error: Exception) -> list[CodeType]:
    """The function that gave an operator a symbolic value which it cannot take, if that is the error."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return (
        [code for code in codes if is_authors(code.co_filename)][-1:]
        if "Sym" in str(error) or "DataDependent" in type(error).__name__
        else []
    )


def _drop_unused_ranges(program: ExportedProgram) -> None:
    """Those of the passes that were dropped. PyTorch would warn of each as it loads the program."""
    used = {symbol for node in all_nodes(program.graph_module) for symbol in symbols_of(node)}
    for size in [size for size in program.range_constraints if not size.free_symbols <= used]:
        del program.range_constraints[size]


class Rewriting:
    """`export` traces the model once, in the default mode."""

    def __init__(self, model: torch.nn.Module, export: Callable[[], ExportedProgram]) -> None:
        self._model, self._export = model, export
        self._plan = Plan(Rewritten(HELPERS))
        self._trace: Trace | None = None
        self._state: dict[str, torch.Tensor] | None = None  # The buffers for plain attributes, if those are carried.
        self._real = dict(model.state_dict(keep_vars=True)) | dict(model.named_buffers(remove_duplicate=False))

    @property
    def has_rewritten(self) -> bool:
        return bool(self._plan.rewritten)

    @property
    def warnings(self) -> list[str]:
        return list(self._trace.warnings) if self._trace else []

    @property
    def has_constructs(self) -> bool:
        return bool(self._trace and self._trace.constructs)

    def rewrite_readers(self) -> None:
        self._plan.rewrites_readers = True

    def add(self, codes: Iterable[CodeType]) -> bool:
        """Whether any is news."""
        return any([self._plan.rewritten.add(code) for code in codes])  # noqa: C419 (each is to be added)

    def _traced(self, trace: Trace, call: Callable[[], Any], arguments: Any) -> Any:
        if self._state is not None:
            return Attributes(self._model, self._state, self._real).carried_through(call)
        result, changes = outcome_of(call, Variables(others=[self._model, arguments]))
        for place, value in changes.items():
            if isinstance(value, Choice) or isinstance(place.holder, list):  # Export could not put these back.
                trace.forgotten = True
            else:
                place.put(value)
        return result

    def _forward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            own = Own([self._model])
            self._trace = trace = Trace(self._plan, Shared(own), _first_line(original))
            trace.attributes = {id(vars(module)) for module in self._model.modules()}
            initial, token = Shared(own), ACTIVE.set(trace)
            try:
                call = functools.partial(trace.call_model, original, args, kwargs)
                return returned(self._traced(trace, call, (args, kwargs)))
            except BaseException:
                own.restore()
                raise
            finally:
                ACTIVE.reset(token)
                trace.recorder.finish()
                initial.restore()

        return forward

    def _outlined(self, module: fx.GraphModule, signature: Any) -> tuple[fx.GraphModule, Any]:
        """In place of export's pass that adds checks, which would move them out of their branches."""
        trace = self._trace
        assert trace
        if trace.stop:
            raise trace.stop
        if trace.errors:
            raise trace.errors[0]
        outline(trace.recorder, module)
        results: Any = module.graph.output_node().args[0]
        signature.user_outputs = [getattr(result, "name", result) for result in results]
        return module, signature

    def _once(self) -> ExportedProgram:
        self._trace, model = None, self._model
        with ExitStack() as stack:
            for name, buffer in (self._state or {}).items():
                model.register_buffer(name, buffer)
                stack.callback(delattr, model, name)
            stack.enter_context(self._plan.rewritten.in_place())
            stack.enter_context(_forwarding(model, self._forward(model.forward)))
            stack.enter_context(mock.patch.object(_trace, "apply_runtime_assertion_pass", self._outlined))
            program = self._export()
        _drop_unused_ranges(program)
        return program

    def _with_enough_rewritten(self) -> ExportedProgram:
        while True:
            try:
                return self._once()
            except Again:
                continue
            except Refusal:
                if self._state is None or not self.add(self._trace.suspects if self._trace else ()):
                    raise  # Otherwise a slice that is rewritten may give a size its bound.
            except Exception as error:
                stop = self._trace and self._trace.stop
                if isinstance(stop, Refusal):
                    raise stop from None
                if not stop and not self.add([*(self._trace.suspects if self._trace else ()), *_culprit(error)]):
                    raise

    def program(self, *, carries_attributes: bool = False) -> ExportedProgram:
        """Raises Refusal for what cannot be followed, and otherwise whatever export does."""
        errors: list[BaseException] = []
        with hooking(), _deep_stack(), keeping_generators():
            for self._plan.keeps_apart in (False, True):
                self._state = {} if carries_attributes else None
                try:
                    return self._with_enough_rewritten()
                except (Refusal, Exception) as error:
                    errors.append(error)
                if not self.has_constructs:
                    break
        raise errors[0]

    @property
    def has_forgotten(self) -> bool:
        """Whether the last trace put back an attribute that the model had changed."""
        return bool(self._trace and self._trace.forgotten)


@contextmanager
def _forwarding(model: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Export replaces the model's dictionary as it restores attributes, so `mock.patch.dict` would not do."""
    own = vars(model).get("forward")
    vars(model)["forward"] = forward
    try:
        yield
    finally:
        vars(model).pop("forward", None)
        vars(model).update({} if own is None else {"forward": own})
