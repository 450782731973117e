"""The node of an integer kernel, and the float operation that it stands for."""

from typing import NamedTuple

from ptec.ir import Attributes, Node, Op, Trait
from ptec.ops.quantized import Grid, OnGrid
from ptec.shapes import Shape


class Fused(NamedTuple):
    """The operation `plain` with `attrs`, from operands on `grids` to a result on `grid`. None stands for floats."""

    plain: Op
    attrs: Attributes
    grids: tuple[Grid | None, ...]
    grid: Grid | None
    # A layer has its constants as further operands.
    filter: str = ""  # XNNPACK's name for the type of its weights.
    filter_shape: Shape = ()
    dynamic: bool = False  # It quantizes its float input.


FUSED = Op("fused", Fused, traits=Trait.QUANTIZED)  # XNNPACK can take every one.


def plain(node: Node) -> Op:
    return node.attrs.plain if isinstance(node.attrs, Fused) else node.op


def plain_attrs(node: Node) -> Attributes:
    return node.attrs.attrs if isinstance(node.attrs, Fused) else node.attrs


def grid_of(node: Node) -> Grid | None:
    return node.attrs.grid if isinstance(node.attrs, Fused | OnGrid) else None
