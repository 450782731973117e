"""One random graph, compiled for both backends and run against eager."""

import copy
import traceback
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

import ptec
from ptec.errors import PtecWarning
from ptec.frontend.capture.patches.tracing import quiet
from tests.fuzz.graphs import EAGER
from tests.fuzz.oracle import Runs, agree
from tests.fuzz.rewrites import TOLERANCE, Audit
from tests.fuzz.stock import runs_on_stock
from tests.fuzz.tiles import SMALL, small_limits
from tests.support import BACKENDS, Loaded, cloned, compiled

MATCHED = "match eager"
DROPPED = "cannot be exported by PyTorch either"
REFUSED = "are refused, and stock fails too"
WARNED = "are warned of, and PyTorch's own program departs from eager too"


@dataclass
class Verdict:
    outcome: str
    detail: str = ""
    reached: dict = field(default_factory=dict)

    @property
    def failed(self):
        return self.outcome not in (MATCHED, DROPPED, REFUSED, WARNED)


def _results(run, calls):
    """For each call its outputs and then its inputs as it leaves them, or the error that it raised."""
    for call in calls:
        after = [x.clone() for x in call]
        try:
            with torch.no_grad():
                yield [x.clone() for x in (*run(*after), *after)]
        except (RuntimeError, AssertionError, IndexError) as error:
            yield error


def _difference(name, got, want, tolerance):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{name} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    got, want = got.numpy(), want.numpy()
    with np.errstate(all="ignore"):
        if agree(want, got, tolerance):
            return ""
        errors = np.nan_to_num(np.abs(got.astype(float) - want), nan=np.inf)
    errors = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, errors)
    at = tuple(map(int, np.unravel_index(errors.argmax(), want.shape)))
    return f"{name}{list(at)} is {got[at]!s}, not {want[at]!s}"


def _arrives_special(call):
    return not all(x.isfinite().all() for x in call)


class _Trial:
    def __init__(self, graph):
        self.graph, self.reached, self.warnings = graph, {}, []
        self.names = [*graph.outputs, *graph.inputs]

    @cached_property
    def expected(self):
        return list(_results(self.graph.module(EAGER), self.graph.calls))

    @cached_property
    def _runs(self):
        return Runs(self.graph)

    def _difference(self, got, want):
        """The kind of the first difference and its description, or None."""
        for name, ours, theirs in zip(self.names, got, want, strict=True):
            if found := _difference(name, ours, theirs, TOLERANCE):
                return "differ from eager", found
        for name, ours, theirs in zip(self.names, got, want, strict=True):
            is_suspect = theirs.equal(theirs.round()) if theirs.is_floating_point() else False
            if is_suspect and (found := _difference(name, ours, theirs, 0)) and self._runs.is_whole(name):
                return "miss a whole number", found
        return None

    def _export(self, export):
        # Filling this cache takes a quarter of the time, and a small graph seldom repeats a call.
        with torch._dynamo.config.patch(fake_tensor_cache_enabled=False):
            return export(self.graph.module(), cloned(self.graph.calls[0]), dynamic_shapes=self.graph.dynamic_shapes())

    @cached_property
    def _plain(self):
        """What torch.export alone makes of the model, in the functional form that stock lowers, or None."""
        try:
            with quiet():
                return self._export(torch.export.export).run_decompositions({})
        except Exception:  # Export raises every kind of error.
            return None

    def _export_is_right(self, indices):
        if not self._plain:
            return False
        results = list(_results(copy.deepcopy(self._plain).module(), self.graph.calls))
        pairs = [(results[index], self.expected[index]) for index in indices]
        return not any(isinstance(got, Exception) or self._difference(got, want) for got, want in pairs)

    def _stock_copes(self, indices):
        return self._export_is_right(indices) and runs_on_stock(self._plain, [self.graph.calls[at] for at in indices])

    def _refusal(self, error, stage):
        if not self._plain:
            return Verdict(DROPPED, str(error))
        is_excused = not self._stock_copes(range(len(self.graph.calls)))
        return Verdict(REFUSED if is_excused else f"are refused {stage}", str(error))

    def _is_promised(self, backend):
        """An infinity or a NaN that only arrives in an input, and that nothing tests for, may be lost."""
        if not any(map(_arrives_special, self.graph.calls)) or self.graph.tests_for_special_values():
            return True
        return backend == "portable" and not any(name in self.graph.source() for name in ("max_pool", "scaled_dot"))

    def _compared(self, method, backend):
        results = zip(self.graph.calls, _results(method, self.graph.calls), self.expected, strict=True)
        verdict = Verdict(MATCHED)
        for index, (call, got, want) in enumerate(results):
            if isinstance(got, Exception):
                kind, found = "fail to run", str(got)
                excuse = self._excuse_for_failing(index)
            elif self._is_promised(backend) and (difference := self._difference(got, want)):
                kind, found = difference
                excuse = self._is_warned() and not self._could_be_right(index) and WARNED
            else:
                continue
            detail = f"On call {index}, with inputs {[list(x.shape) for x in call]}: {found}"
            if not excuse:
                return Verdict(f"{kind} on {backend}", detail)
            verdict = Verdict(excuse, detail)
            if "state" in self.graph.buffers():  # Later calls may start from another state than eager's.
                break
        return verdict

    def _excuse_for_failing(self, index):
        """Stock lowers `narrow` to a slice, which hides a length that is out of range."""
        if not self._stock_copes([index]):
            return REFUSED
        if not any("is cut short" in str(warning.message) for warning in self.warnings):
            return None
        with quiet():
            results = list(_results(self._export(torch.export.export).module(), self.graph.calls))
        return isinstance(results[index], Exception) and WARNED

    def _could_be_right(self, index):
        """PyTorch's interpreter lets `squeeze` change a tensor's rank from call to call, but no file can."""
        changes_rank = any("the file always keeps it" in str(warning.message) for warning in self.warnings)
        return not changes_rank and self._export_is_right([index])

    def _is_warned(self):
        return any(issubclass(warning.category, PtecWarning) for warning in self.warnings)

    def _on(self, backend, program):
        audit = Audit(self.graph.calls, self.reached)
        profile = SMALL if self.graph.small_tiles else None
        try:
            with audit.watching(), small_limits() if self.graph.small_tiles else nullcontext():
                file = compiled(program, backend=backend, alignment=self.graph.alignment, _profile=profile)
        except ptec.PtecError as error:
            return self._refusal(error, f"on {backend}")
        verdict = self._compared(Loaded(file), backend)
        if audit.wrong and self._is_promised(backend):
            detail = verdict.detail or "The change does not reach these outputs."
            return Verdict(f"are changed on {backend} by {next(iter(audit.wrong))}", detail)
        if verdict.failed and audit.inexact:
            verdict.detail += f"\nRules that moved a whole number or a zero: {', '.join(audit.inexact)}"
        return verdict

    def verdict(self):
        with warnings.catch_warnings(record=True) as self.warnings:
            warnings.simplefilter("always", PtecWarning)
            try:
                program = self._export(ptec.export)
            except ptec.PtecError as error:
                return self._refusal(error, "by ptec.export")
            verdicts = [self._on(backend, program) for backend in BACKENDS]
        return max(verdicts, key=lambda verdict: (verdict.failed, verdict.outcome != MATCHED))


def trial(graph):
    attempt = _Trial(graph)
    try:
        verdict = attempt.verdict()
    except Exception as error:
        verdict = Verdict(f"raise {type(error).__name__}", traceback.format_exc(limit=-3))
    verdict.reached = attempt.reached
    return verdict
