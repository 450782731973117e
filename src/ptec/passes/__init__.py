"""Rewrites of the IR that hold for every backend."""

from ptec.ir import Function
from ptec.passes import arithmetic, attention, fusion, grids, layout, summation, writes
from ptec.passes.cleanup import merge_duplicates, remove_dead
from ptec.passes.exactness import settle_exactness
from ptec.passes.limits import refuse_absurd_sizes
from ptec.passes.rewrite import Rules, rewrite
from ptec.passes.runner import Pass
from ptec.passes.schedule import schedule
from ptec.target import Target

SIMPLIFY = layout.RULES + arithmetic.RULES + fusion.RULES + grids.RULES + summation.RULES + writes.RULES


def sweeping(name: str, rules: Rules) -> Pass:
    return Pass(name, lambda function, target: rewrite(function, target, rules))


def simplifying(name: str, rules: Rules) -> Pass:
    """Applies `rules` until none fits, with nothing dead or repeated before or after."""

    def simplify(function: Function, target: Target) -> None:
        for _ in range(2):  # Merging duplicates leaves values with one user, which more rules then fit.
            merge_duplicates(function)
            remove_dead(function)
            rewrite(function, target, rules)
        merge_duplicates(function)
        remove_dead(function)

    return Pass(name, simplify)


CHECK_SIZES = Pass("check sizes", lambda function, _: refuse_absurd_sizes(function))
SCHEDULE = Pass("schedule", lambda function, _: schedule(function))
OPTIMIZE = (
    Pass("remove dead code", lambda function, _: remove_dead(function)),
    Pass("settle exactness", settle_exactness),
    # While it still looks as its author wrote it.
    sweeping("recognize attention", layout.CHAINS + arithmetic.RULES + attention.RULES),
    simplifying("simplify", SIMPLIFY),
)

__all__ = [
    "CHECK_SIZES", "OPTIMIZE", "SCHEDULE", "SIMPLIFY", "Pass", "Rules", "merge_duplicates", "remove_dead", "rewrite",
    "simplifying", "sweeping",
]  # fmt: skip
