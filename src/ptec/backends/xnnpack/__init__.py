"""The XNNPACK backend: our own partitioner and blob writer, for the delegate that the stock runtime ships."""

from ptec.backends.backend import Backend
from ptec.backends.partition import Refusal, partition
from ptec.backends.tiling import attention, batches, hidden, rows
from ptec.backends.xnnpack import exactness, legalize, nodes, schema
from ptec.backends.xnnpack.convolutions import speed_up_convolutions
from ptec.backends.xnnpack.cuts import cut
from ptec.backends.xnnpack.group import XnnpackGroup
from ptec.backends.xnnpack.integer.activations import use_integer_kernels
from ptec.backends.xnnpack.poison import keep_nan_in_products
from ptec.ir import Function
from ptec.passes import CHECK_SIZES, SCHEDULE, SIMPLIFY, Pass, simplifying
from ptec.passes.needs import Needs
from ptec.target import Target


def _refusal(function: Function, target: Target) -> Refusal:
    needs = Needs(function)
    return lambda node: nodes.refusal(node) or exactness.refusal(node, needs, target)


XNNPACK = Backend(
    "xnnpack",
    schema.BACKEND,
    (
        Pass("take images in turns", batches.by_images),
        Pass("keep exact", exactness.keep_exact),
        Pass("speed up convolutions", speed_up_convolutions),
        # In one sweep, so that the transposes which this brings cancel as they appear.
        simplifying("tile and legalize", SIMPLIFY + attention.RULES + rows.RULES + hidden.RULES + legalize.RULES),
        Pass("keep NaN in products", keep_nan_in_products),
        Pass("use integer kernels", use_integer_kernels),
        SCHEDULE,
        CHECK_SIZES,
        partition(_refusal, XnnpackGroup, cut),
    ),
)
