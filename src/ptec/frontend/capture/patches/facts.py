"""Taking back what PyTorch's shape environment learns of the sizes while it traces one body of a branch or loop."""

from typing import Any

import sympy

from ptec import shapes
from ptec.errors import UnsupportedError
from ptec.frontend.symbolic import Symbols, holds_from_two, range_of


def is_habit(fact: sympy.Basic, env: Any) -> bool:
    """Whether it comes only of tracing as if no size of an input were 0 or 1."""
    if not fact.free_symbols <= env.backed_var_to_val.keys():
        return False
    symbols = Symbols()
    symbols.known = {s: shapes.symbol(s.name, *range_of(env.var_to_range[s])) for s in fact.free_symbols}
    try:
        return holds_from_two(symbols.convert(fact))
    except UnsupportedError:
        return False


def _forget_answers(env: Any) -> None:
    """A remembered answer would outlive the fact that it rests on, or keep that from being recorded again."""
    env._version_counter += 1
    if env._replacements_version_counter:
        env._replacements_version_counter += 1
    env.fake_tensor_cache.clear()
    for name in ("_inner_evaluate_expr", "guard_or_defer_runtime_assert", "_maybe_guard_rel", "_maybe_evaluate_static"):
        getattr(type(env), name).cache_clear()


class Scope:
    """From its making until `close`. Facts about sizes that the body itself reads from data are kept."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._older = set(env.var_to_range)
        self._ranges = dict(env.var_to_range)
        self._replacements = dict(env.replacements)
        self._axioms = dict(env.axioms)
        self._divisible = set(env.divisible)
        self._guard_count = len(env.guards)
        self._check_counts = {symbol: len(checks) for symbol, checks in env.deferred_runtime_asserts.items()}
        _forget_answers(env)

    def note_ranges(self) -> None:
        """Before a fact narrows them. A tensor that the body takes from outside gets its symbols at its first use."""
        self._ranges = self.env.var_to_range | self._ranges

    def _is_outer(self, expr: sympy.Basic) -> bool:
        return all(s in self._older or self.env.var_to_sources.get(s) for s in expr.free_symbols)

    def take_records(self) -> list[sympy.Basic]:
        """The new facts about sizes from outside. The environment still relies on them, but will not check them."""
        facts = self._take_new(self.env.guards, self._guard_count)
        for symbol, checks in self.env.deferred_runtime_asserts.items():
            facts += self._take_new(checks, self._check_counts.get(symbol, 0))
        return facts

    def close(self) -> list[sympy.Basic]:
        """The facts about sizes from outside, which the environment now no longer knows."""
        env, facts = self.env, self.take_records()
        env.var_to_range.update({symbol: range for symbol, range in self._ranges.items() if self._is_outer(symbol)})
        for table, before in ((env.replacements, self._replacements), (env.axioms, self._axioms)):
            for key in list(filter(self._is_outer, table)):
                del table[key]
            table.update({key: value for key, value in before.items() if key not in table})
        env.divisible -= set(filter(self._is_outer, env.divisible - self._divisible))
        env.divisible |= self._divisible
        _forget_answers(env)
        return list(dict.fromkeys(facts))

    def _take_new(self, records: list[Any], start: int) -> list[sympy.Basic]:
        new = records[start:]
        records[start:] = [record for record in new if not self._is_outer(record.expr)]
        return [record.expr for record in new if self._is_outer(record.expr)]
