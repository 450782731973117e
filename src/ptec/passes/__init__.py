"""Rewrites of the IR that hold for every backend."""

from ptec.ir import Function
from ptec.passes import arithmetic, attention, fusion, layout, quantized, summation, writes
from ptec.passes.cleanup import merge_duplicates, remove_dead
from ptec.passes.exactness import settle_exactness
from ptec.passes.rewrite import Rules, rewrite
from ptec.passes.schedule import schedule
from ptec.target import Target

SIMPLIFY = layout.RULES + arithmetic.RULES + fusion.RULES + quantized.RULES + summation.RULES + writes.RULES


def simplify(function: Function, target: Target, rules: Rules = SIMPLIFY) -> None:
    """Applies `rules` until none fits, with nothing dead or repeated before or after."""
    for _ in range(2):  # Merging duplicates leaves values with one user, which more rules then fit.
        merge_duplicates(function)
        remove_dead(function)
        rewrite(function, target, rules)
    merge_duplicates(function)
    remove_dead(function)


def optimize(function: Function, target: Target) -> None:
    remove_dead(function)
    settle_exactness(function, target)
    # Attention is recognized first, while it still looks as its author wrote it.
    rewrite(function, target, layout.CHAINS + arithmetic.RULES + attention.RULES)
    simplify(function, target)


__all__ = ["SIMPLIFY", "Rules", "merge_duplicates", "optimize", "remove_dead", "rewrite", "schedule", "simplify"]
