"""Holding each rewrite against the nodes that it replaces, on the graph's own inputs, so that a failure has a name."""

import sys
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import cache, partial, wraps
from unittest import mock

import numpy as np

import ptec.api.compiler  # noqa: F401 (it imports every rule; one that an audit imported would stay patched)
from ptec import ops
from ptec.ir import Value
from ptec.passes import Rules
from tests.fuzz.interpreter import Interpreter
from tests.fuzz.oracle import agree

TOLERANCE = 1e-4
_SUMS_ROUNDING = 1e-5


class Reach(IntEnum):
    UNFIRED = 0
    FIRED = 1  # One side could not be evaluated, so only the file's results tell.
    HELD = 2


def _name(rule):
    return f"{rule.__module__.removeprefix('ptec.')}.{rule.__name__}"


@cache
def _modules():
    return [
        module
        for name, module in sys.modules.items()
        if name.startswith(("ptec.passes", "ptec.backends", "ptec.quantization"))
    ]


def all_rules():
    tables = [table for module in _modules() for table in vars(module).values() if isinstance(table, Rules)]
    return {_name(rule) for table in tables for _, rule in table._entries}


def _loses_exactness(old, new):
    whole = old == np.round(old)
    return bool((whole & ((old != new) | (np.signbit(old) != np.signbit(new)))).any())


def _evaluated(interpreter, value, node):
    try:
        return interpreter.tensor(value) if interpreter.reaches(node) else None
    except (RuntimeError, LookupError, ValueError, ZeroDivisionError):
        return None  # Such as a delegate's result, or a loop that this call never enters.


def _tolerance(interpreter, node, result):
    """A sum whose terms cancel, as those of a centred row do, is only as exact as its largest term."""
    if node.op not in (ops.SUM, ops.MEAN) or result.dtype.kind != "f":
        return TOLERANCE
    term, total = (
        np.abs(x).max(initial=1, where=np.isfinite(x)) for x in (interpreter.tensor(node.inputs[0]).numpy(), result)
    )
    return max(TOLERANCE, _SUMS_ROUNDING * term / total)


class Audit:
    """`wrong` lists the rules that changed a value, and `inexact` those that only moved a whole number or a zero."""

    def __init__(self, calls, reached):
        self._calls, self._interpreters = calls, {}
        self.reached = reached
        self.wrong, self.inexact = {}, {}

    @contextmanager
    def watching(self):
        rules_for = Rules.__getitem__
        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(Rules, "__getitem__", lambda *at: map(self._held, rules_for(*at))))
            for module in _modules():
                if driver := vars(module).get("rewrite_once"):
                    patches.enter_context(mock.patch.object(module, "rewrite_once", partial(self._once, driver)))
            yield

    def _once(self, driver, function, target, rules, facts):
        for rule in rules.values():  # These tables are local, so `all_rules` cannot find them.
            self._reach(_name(rule), Reach.UNFIRED)
        driver(function, target, {op: self._held(rule) for op, rule in rules.items()}, facts)

    def _reach(self, name, reach):
        self.reached[name] = max(reach, self.reached.get(name, reach))

    def _held(self, rule):
        @wraps(rule)
        def attempt(b, node, *facts):
            result = rule(b, node, *facts)
            if result is not None:
                self._compare(_name(rule), b.function, node, [result] if isinstance(result, Value) else result)
            return result

        return attempt

    def _compare(self, name, function, node, results):
        if function not in self._interpreters:
            self._interpreters[function] = [Interpreter.of_call(function, call) for call in self._calls]
        self._reach(name, Reach.FIRED)
        for interpreter in self._interpreters[function]:
            for old, new in zip(node.outputs, results, strict=False):
                if (before := _evaluated(interpreter, old, node)) is None:
                    continue
                before = interpreter.afresh(old)
                if (after := _evaluated(interpreter, new, node)) is None:
                    interpreter.assume(new, before)  # So that the rules further on are still held.
                else:
                    self._note(name, before.numpy(), after.numpy(), _tolerance(interpreter, node, before.numpy()))

    def _note(self, name, before, after, tolerance):
        self._reach(name, Reach.HELD)
        if not agree(before, after, tolerance):
            self.wrong[name] = None
        elif before.dtype.kind == "f" and _loses_exactness(before, after):
            self.inexact[name] = None
