"""Holding each rewrite against the nodes that it replaces, on the graph's own inputs, so that a failure has a name."""

import inspect
import sys
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np

from ptec.ir import Value
from ptec.passes import Rules
from tests.fuzz.interpreter import Interpreter
from tests.fuzz.oracle import agree

TOLERANCE = 1e-4


def _name(rule):
    """Through any wrappers, which all call what they wrap `rule`."""
    while inner := inspect.getclosurevars(rule).nonlocals.get("rule") if "rule" in rule.__code__.co_freevars else None:
        rule = inner
    return f"{rule.__module__.removeprefix('ptec.')}.{rule.__name__}"


@cache
def all_rules():
    modules = [module for name, module in sys.modules.items() if name.startswith("ptec.")]
    tables = [table for module in modules for table in vars(module).values() if isinstance(table, Rules)]
    return {_name(rule) for table in tables for _, rule in table._entries}


def _loses_exactness(old, new):
    whole = old == np.round(old)
    return bool((whole & ((old != new) | (np.signbit(old) != np.signbit(new)))).any())


def _evaluated(interpreter, value):
    try:
        return interpreter.tensor(value)
    except (RuntimeError, LookupError, ValueError, ZeroDivisionError):
        return None  # A delegate's result, or a branch that this call does not take.


class Audit:
    """`wrong` lists the rules that changed a value, and `inexact` those that only moved a whole number or a zero.

    `fired` says for each rule that applied whether both of its sides could be evaluated.
    """

    def __init__(self, calls, fired):
        self._calls, self._interpreters = calls, {}
        self.fired = fired
        self.wrong, self.inexact = {}, {}

    @contextmanager
    def watching(self):
        original = Rules.__getitem__
        with mock.patch.object(Rules, "__getitem__", lambda rules, op: map(self._held, original(rules, op))):
            yield

    def _held(self, rule):
        def attempt(b, node):
            result = rule(b, node)
            if result is not None:
                self._compare(_name(rule), b.function, node, [result] if isinstance(result, Value) else result)
            return result

        return attempt

    def _compare(self, name, function, node, results):
        if function not in self._interpreters:
            self._interpreters[function] = [Interpreter.of_call(function, call) for call in self._calls]
        self.fired.setdefault(name, False)
        for interpreter in self._interpreters[function]:
            for old, new in zip(node.outputs, results, strict=False):
                if (before := _evaluated(interpreter, old)) is None:
                    continue
                if (after := _evaluated(interpreter, new)) is None:
                    interpreter.assume(new, before)  # So that the rules further on are still held.
                else:
                    self._note(name, before.numpy(), after.numpy())

    def _note(self, name, before, after):
        self.fired[name] = True
        if not agree(before, after, TOLERANCE):
            self.wrong[name] = None
        elif before.dtype.kind == "f" and _loses_exactness(before, after):
            self.inexact[name] = None
