"""Refusing a tensor whose size comes from data and has no bound, at the line that makes it."""

import torch
from torch import fx

from ptec.errors import ShapeError
from ptec.ir import Value
from ptec.notes import Origin
from ptec.shapes import Expr

_LONGEST_AXIS = 2**31 - 1
_NO_BOUND = 2**62
_READ_NO_ELEMENT = (
    torch.ops.aten.sym_size.int,
    torch.ops.aten.sym_numel.default,
    torch.ops.aten._assert_tensor_metadata.default,
)


def _is_needed(node: fx.Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        users = [user for user in pending.pop().users if user not in seen and user.target not in _READ_NO_ELEMENT]
        if any(user.is_impure() for user in users):
            return True
        seen.update(users)
        pending += users
    return False


def _is_unbounded(size: object) -> bool:
    """Sizes that are too large only by the inputs' bounds are left to the memory plan, which names those."""
    if not isinstance(size, Expr) or size.hi <= _LONGEST_AXIS:
        return False
    return any(max(-symbol.lo, symbol.hi) >= _NO_BOUND for symbol in size.symbols)


def refuse_unbounded(node: fx.Node, result: Value, origin: Origin) -> None:
    if any(map(_is_unbounded, result.shape)) and _is_needed(node):
        raise ShapeError(
            f"The tensor {result.type} {origin} has a size with no upper bound under 2**31. ExecuTorch plans its "
            "memory ahead, so bound a size that depends on data where it arises: "
            "n = count.item(), then torch._check(n <= 1024)."
        )
