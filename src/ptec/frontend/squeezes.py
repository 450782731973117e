"""`squeeze` of a dynamic axis. Eager drops it on a call where it is 1, but a tensor's rank is fixed in the file."""

import warnings
from typing import Any

import torch
from torch import fx

from ptec.errors import PtecWarning
from ptec.ir import Value
from ptec.notes import Origin
from ptec.shapes import Expr

_NOTE = "ptec_squeeze_shows"
_SQUEEZES = ("aten::squeeze", "aten::squeeze_", "aten::squeeze_copy")
_CASTS = ("aten::to", "aten::_to_copy", "aten::contiguous", "aten::detach")
# Whatever their first operand's shape, they give the same.
_SHAPE_BLIND = ("aten::view", "aten::reshape", "aten::view_as", "aten::reshape_as", "aten::_assert_tensor_metadata")
_OF_ALL_ELEMENTS = (
    *("aten::sum", "aten::mean", "aten::prod", "aten::max", "aten::min", "aten::all", "aten::any"),
    *("aten::flatten", "aten::ravel"),
)


def _name(node: fx.Node) -> str:
    return node.target._schema.name if hasattr(node.target, "_schema") else ""


def _rank(node: fx.Node) -> int:
    return getattr(node.meta.get("val"), "ndim", 0)


def _shows(squeeze: fx.Node, is_leading: bool) -> bool:
    """Whether the missing axis may reach a result. Broadcasting puts one back that `is_leading`."""
    pending, seen = [squeeze], {squeeze}
    while pending:
        node = pending.pop()
        for user in node.users:
            if _name(user) in _SHAPE_BLIND and node not in user.args[1:]:
                continue
            if _name(user) in _OF_ALL_ELEMENTS and len(user.args) == 1:
                continue
            if torch.Tag.pointwise not in getattr(user.target, "tags", ()) and _name(user) not in _CASTS:
                return True
            others = max((_rank(other) for other in user.all_input_nodes if other is not node), default=0)
            if others and not is_leading:
                return True
            if others < _rank(node) and user not in seen:
                seen.add(user)
                pending.append(user)
    return False


def is_squeeze(node: fx.Node) -> bool:
    return _name(node) in _SQUEEZES


def named_axes(squeeze: fx.Node, rank: int) -> set[int]:
    given: Any = squeeze.args[1] if len(squeeze.args) > 1 else range(rank)
    axes = [given] if isinstance(given, int) else given
    return {axis % rank for axis in axes} if rank else set()


def named_sizes(squeeze: fx.Node) -> dict[int, Any]:
    """By axis, the traced sizes of those that it drops if they are 1."""
    shape = squeeze.all_input_nodes[0].meta["val"].shape
    return {axis: shape[axis] for axis in sorted(named_axes(squeeze, len(shape)))}


def note_trial(squeeze: fx.Node, shows: bool) -> None:
    """A run of the model sees more than the graph does, such as Python that asks for the result's rank."""
    squeeze.meta["custom"] = {**squeeze.meta.get("custom", {}), _NOTE: shows}


def warn_if_rank_varies(node: fx.Node, x: Value, origin: Origin) -> None:
    axes = named_axes(node, x.rank)
    kept = [axis for axis, size in enumerate(x.shape) if size != 1 or axis not in axes]
    may_be_one = {axis for axis, size in enumerate(x.shape) if isinstance(size, Expr) and size.lo <= 1}
    varying = sorted(axes & may_be_one)
    if varying and node.meta.get("custom", {}).get(_NOTE, _shows(node, is_leading=varying == kept[:1])):
        warnings.warn(
            f"The squeeze {origin} drops axis {varying[0]} when its size is 1, but the file always keeps it. "
            "Name only fixed axes, as in squeeze(-1), or give the Dim min=2.",
            PtecWarning,
            stacklevel=2,
        )
