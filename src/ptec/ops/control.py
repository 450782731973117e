"""Operations that bind symbols, check them, or own regions."""

from collections.abc import Sequence

from ptec.ir import NoAttributes, Node, Op, Trait, Value
from ptec.ops.attributes import Bind, Guard, If, Loop
from ptec.shapes import same


def _are_alike(values: Sequence[Value], models: Sequence[Value], node: Node) -> bool:
    """A size that the node binds stands for any."""
    return len(values) == len(models) and all(
        x.dtype is model.dtype
        and x.rank == model.rank
        and all(theirs in node.binds or same(ours, theirs) for ours, theirs in zip(x.shape, model.shape, strict=True))
        for x, model in zip(values, models, strict=True)
    )


def _branch_fault(node: Node) -> str | None:
    fits = all(_are_alike(region.results, node.outputs, node) for region in node.regions)
    return None if fits else "has a side whose results are not of its own types"


def _loop_fault(node: Node) -> str | None:
    carried = [node.inputs, node.regions[-1].results, *(region.parameters for region in node.regions)]
    return None if all(_are_alike(values, node.outputs, node) for values in carried) else "changes a carried type"


# Each binds one symbol and checks its range: to the only element of a tensor, or to `value`.
ITEM = Op("item", NoAttributes, traits=Trait.UNIQUE)
BIND = Op("bind", Bind, traits=Trait.UNIQUE)
# Fails the call with `message` unless `condition` holds.
GUARD = Op("guard", Guard, traits=Trait.EFFECT)

# Two regions without parameters, chosen by `condition`. It binds the sizes that the regions disagree on.
IF = Op("if", If, traits=Trait.UNIQUE, fault=_branch_fault)
# One region, run `turns` times with the bound symbol as its index. Operands are the first carried values.
LOOP = Op("loop", Loop, traits=Trait.UNIQUE, fault=_loop_fault)
# Two regions over the carried values: the test, which yields one boolean, and the body.
WHILE = Op("while", NoAttributes, traits=Trait.UNIQUE, fault=_loop_fault)
