"""The ways to capture a model, from the plainest, so that a model which export follows by itself is left to it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch.export import ExportedProgram

from ptec.errors import ExportError, PtecError
from ptec.frontend.capture.explaining import explained
from ptec.frontend.capture.handlers import uncaught_errors
from ptec.frontend.capture.patches import patched
from ptec.frontend.capture.patches.assignments import Assignments, plain_attributes
from ptec.frontend.capture.patches.bodies import local_assumptions, note_local_assumptions
from ptec.frontend.capture.patches.size_tests import SizeTest
from ptec.frontend.capture.patches.tracing import quiet, watching_sizes
from ptec.frontend.capture.rewriting.attempts import Rewriting
from ptec.frontend.capture.rewriting.running.ownership import Own
from ptec.frontend.capture.rewriting.stops import Refusal
from ptec.frontend.capture.rewriting.swallowed import noting_caught_tests
from ptec.frontend.capture.signs import can_affect_results, fixed_axes, has_unused_number, presumes_a_test
from ptec.frontend.capture.small_sizes import Finding, SmallSizes, report, slice_findings
from ptec.frontend.capture.trials import Trials, Verdict
from ptec.frontend.capture.undoing import keeping_attributes
from ptec.frontend.checks import label_floors
from ptec.frontend.graphs import KEEPS_ATTRIBUTES, KEPT_PREFIX
from ptec.frontend.messages import listed, warn


@contextmanager
def _unchanged(model: torch.nn.Module) -> Iterator[None]:
    """Tracing runs in-place operators on tensors that are plain attributes, for real."""
    tensors = [x for leaves in plain_attributes(model).values() for x in leaves if type(x) is torch.Tensor]
    saved = [(x, x._version, x.clone()) for x in tensors if not x.is_meta and not x.is_inference()]
    try:
        yield
    finally:
        for tensor, version, copy in saved:
            if tensor._version != version:
                tensor.detach().copy_(copy)


@contextmanager
def _silence() -> Iterator[None]:
    with quiet(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _holdings(model: torch.nn.Module) -> Own:
    return Own([model])


@contextmanager
def _restoring(model: torch.nn.Module) -> Iterator[None]:
    """Export leaves the attributes that a call creates."""
    own = _holdings(model)
    try:
        yield
    finally:
        own.restore()


@dataclass
class _Capture:
    program: ExportedProgram
    assignments: Assignments
    findings: list[Finding]
    open_branches: list[SizeTest]
    is_rewritten: bool
    carries_attributes: bool
    forgets: bool
    warnings: list[str] = field(default_factory=list)

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_allowed]

    @property
    def testing_functions(self) -> list[CodeType]:
        at_fault = [code for finding in self.faults for code in finding.codes]
        return at_fault + [test.code for test in self.open_branches if test.code]


class Capturing:
    def __init__(self, model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        self._model, self._args, self._kwargs, self._dynamic_shapes = model, args, kwargs, dynamic_shapes
        self._sizes, self._assignments = SmallSizes(), Assignments(model, _holdings)
        self._caught: list[str] = []
        self._is_strict = False
        self._rewriting = Rewriting(model, lambda: self._export(strict=False))

    def _export(self, strict: bool) -> ExportedProgram:
        model = self._model
        self._assignments = Assignments(model, _holdings)
        with (
            _restoring(model),
            _unchanged(model),
            keeping_attributes(model),
            self._sizes.watching(),
            local_assumptions(strict),
            self._assignments.following(strict),
        ):
            return torch.export.export(
                model, self._args, self._kwargs, dynamic_shapes=self._dynamic_shapes, strict=strict
            )

    def _trials(self, program: ExportedProgram) -> Trials:
        return Trials(self._model, program, self._args, self._kwargs)

    def _examined(self, program: ExportedProgram, *, is_rewritten: bool, carries_attributes: bool = False) -> _Capture:
        self._assignments.settle(program)
        note_local_assumptions(program.graph_module)
        label_floors(program.graph_module)
        with _silence():
            if is_rewritten and self._trials(program).on_the_example() is Verdict.DIFFERENT:
                raise ExportError(
                    "The model's Python control flow was captured, but the result differs from eager's on the example. "
                    "The model may test the type of a number that depends on data, keep state in a global, or ask "
                    "whether it is being exported. Write that part with torch.cond or torch.where."
                )
            if self._is_strict and not is_rewritten:  # That mode drops assignments, and runs no hook.
                self._trials(program).call_model(self._assignments.watching())
            findings = self._sizes.findings(self._model, program, self._args, self._kwargs)
        forgets = self._assignments.has_changes or (is_rewritten and self._rewriting.has_forgotten)
        said = self._rewriting.warnings if is_rewritten else []
        if stream := self._assignments.moved_stream:
            forgets = False  # Trials would advance it further.
            said.append(f"The model advances or writes a {stream} that it holds, which the file does not.")
        branches = self._sizes.open_branches(program)
        return _Capture(program, self._assignments, findings, branches, is_rewritten, carries_attributes, forgets, said)

    def _rewritten(self, *, carries_attributes: bool = False) -> _Capture:
        size_lines: dict[str, str] = {}
        try:
            with patched(), watching_sizes(size_lines):
                program = self._rewriting.program(carries_attributes=carries_attributes)
        except Refusal as refusal:
            raise ExportError(str(refusal)) from None
        except Exception as error:  # The model's own code runs here, and may raise anything.
            raise explained(error, size_lines) from error
        return self._examined(program, is_rewritten=True, carries_attributes=carries_attributes)

    def _in_either_mode(self) -> ExportedProgram:
        """Strict mode follows more code that depends on data or sizes, as `len(x)` does, but rejects more Python."""
        size_lines: dict[str, str] = {}
        with patched():
            try:
                with watching_sizes(size_lines), noting_caught_tests(self._caught):
                    return self._export(strict=False)
            except Exception as error:
                with suppress(Exception):
                    program, self._is_strict = self._export(strict=True), True
                    return program
                raise explained(error, size_lines) from error

    def _first(self) -> _Capture:
        try:
            program = self._in_either_mode()
        except PtecError as error:
            plain = error
        else:
            capture = self._examined(program, is_rewritten=False)
            if doubt := self._doubt(program):
                return self._mended(capture, doubt)
            return self._with_readers_rewritten(capture) if has_unused_number(program) else capture
        try:
            return self._rewritten()
        except PtecError as error:
            is_telling = self._rewriting.has_rewritten or error.__cause__ is None
            telling = error if is_telling else plain
        raise telling

    def _doubt(self, program: ExportedProgram) -> str | None:
        """Why what export has captured by itself may be wrong."""
        if self._caught:
            return (
                f"Whether {self._caught[0]} raises an error depends on data, and it is inside a `try`. "
                "The file takes one path for all calls."
            )
        if self._is_strict and presumes_a_test(program):
            return "Export takes a test of a tensor's values for true, so the file fails calls where it is not."
        if fixed := next(fixed_axes(program), None):
            return f"The model fixes {fixed}, which was declared dynamic, so the file takes no other size."
        with _silence():
            differs = self._is_strict and self._trials(program).on_the_example() is Verdict.DIFFERENT
        return "What export captures in strict mode differs from eager on the example." if differs else None

    def _with_readers_rewritten(self, capture: _Capture) -> _Capture:
        """Python may have tested a number in a way that export cannot see, as `is True` and `v != v` do."""
        self._rewriting.rewrite_readers()
        with suppress(PtecError):
            rewritten = self._rewritten()
            return rewritten if self._rewriting.has_constructs else capture
        return capture

    def _mended(self, capture: _Capture, doubt: str) -> _Capture:
        try:
            return self._rewritten()
        except PtecError as error:
            capture.warnings.append(f"{doubt} {error}")
            return capture

    def _with_state(self, capture: _Capture) -> _Capture:
        """A cache, or a result that is kept for debugging, is no state: the file does well without it."""
        with _silence():
            if not capture.is_rewritten and not self._trials(capture.program).may_remember():
                return capture
        try:
            stateful = self._rewritten(carries_attributes=True)
        except PtecError as error:
            capture.warnings.append(f"The model's attributes cannot be kept from call to call. {error}")
            return capture
        if not can_affect_results(stateful.program, KEPT_PREFIX):
            return capture
        stateful.program.graph_module.meta.setdefault("custom", {})[KEEPS_ATTRIBUTES] = True
        return stateful

    def _rewritten_again(self, capture: _Capture) -> _Capture:
        latest = self._rewritten(carries_attributes=capture.carries_attributes)
        return self._with_state(latest) if latest.forgets else latest

    def _right_at_small_sizes(self, capture: _Capture) -> _Capture:
        """A Python test that goes the other way for a size of 0 or 1 becomes a branch, unless that leaves a fault."""
        latest = capture
        with suppress(PtecError):
            hides_functions = self._is_strict and not capture.is_rewritten
            if hides_functions and (capture.faults or capture.open_branches):
                latest = self._rewritten_again(capture)
            while self._rewriting.add(latest.testing_functions):
                latest = self._rewritten_again(capture)
        is_better = capture.faults or self._rewriting.has_constructs
        return latest if is_better and not latest.faults else capture

    def program(self) -> ExportedProgram:
        capture = self._first()
        if capture.forgets:
            capture = self._with_state(capture)
        capture = self._right_at_small_sizes(capture)
        if capture.assignments.unkept or (capture.is_rewritten and capture.forgets and capture.warnings):
            warn(
                f"The model assigns {listed(capture.assignments.unkept) or 'attributes'}, but each call of the file "
                "starts from the present value. If that is state, keep it in a buffer of a fixed shape, with "
                "register_buffer."
            )
        for message in capture.warnings + uncaught_errors(capture.program):
            warn(message)
        if not capture.faults:  # Or a slice would be blamed for a test.
            with _silence():
                capture.findings += slice_findings(self._model, capture.program, self._args, self._kwargs)
        report(capture.program, capture.findings)
        return capture.program
