"""Values that must be outputs of their delegate, because XNNPACK's own optimizer leaves those alone.

While loading, it rewrites a subgraph in these ways (`xnn_subgraph_optimize`, as ExecuTorch 1.4 to 1.6 pin it):

    A clamp joins the layer or clamp before it          1.4 overwrites a convolution's or a pool's padding
    Two reshapes become one                             1.4 may read freed memory
    Functions from 8 bits to 8 bits become a table      1.4 takes a table for a function, and fuses it again
    A result overwrites an operand of its size          The plan is kept when the operand starts to broadcast
    Padding with zeros joins a convolution              Right
    A transpose joins a product's right operand         Right
    x * x becomes a square, and then joins a mean       Right
    A dequantized operand joins its product             Right
    Constants: bounds become clamps, reshapes vanish    Never: only packed weights are constants in our subgraphs
    Copies and broadcasts are dropped                   Never: we write none
    Sparse and half-precision inference                 Never: ExecuTorch does not ask for them
"""

from itertools import zip_longest

from ptec import ops
from ptec.backends.xnnpack.plain import plain
from ptec.ir import Node, Trait, Value
from ptec.shapes import Expr, lower, product


def _is_unary(node: Node | None) -> bool:
    return node is not None and Trait.ELEMENTWISE in plain(node).traits and len(set(node.inputs)) == 1


def _is_second_clamp(producer: Node, user: Node) -> bool:
    """The first after a layer is written into that layer."""
    return plain(producer) is plain(user) is ops.CLAMP


def _is_second_reshape(producer: Node, user: Node) -> bool:
    return plain(producer) is plain(user) is ops.RESHAPE


def _may_end_a_table(producer: Node, user: Node) -> bool:
    is_codes = producer.output.dtype.itemsize == 1
    return is_codes and _is_unary(user) and _is_unary(producer) and _is_unary(producer.inputs[0].node)


def _is_broadcast_at_times(producer: Node, user: Node) -> bool:
    if Trait.ELEMENTWISE not in plain(user).traits:
        return False
    pairs = zip_longest(producer.output.shape[::-1], user.output.shape[::-1], fillvalue=1)
    copies = product(theirs for ours, theirs in pairs if ours == 1)
    return isinstance(copies, Expr) and lower(copies) <= 1


_HAZARDS = (_is_second_clamp, _is_second_reshape, _may_end_a_table, _is_broadcast_at_times)


def is_barrier(value: Value) -> bool:
    producer, user = value.node, value.only_user
    return bool(producer and user and any(hazard(producer, user) for hazard in _HAZARDS))
