"""The XNNPACK backend: our own partitioner and blob writer, for the delegate that the stock runtime ships."""

from ptec.backends import attention, blocks
from ptec.backends.xnnpack import legalize
from ptec.backends.xnnpack.exactness import keep_exact
from ptec.backends.xnnpack.partition import delegate
from ptec.backends.xnnpack.poison import keep_nan_in_products
from ptec.backends.xnnpack.quantized import use_integer_kernels
from ptec.ir import Function
from ptec.passes import SIMPLIFY, simplify
from ptec.target import Target


def prepare(function: Function, target: Target) -> None:
    """Rewrites operations into the forms that XNNPACK has, and cancels the transposes that this brings."""
    keep_exact(function, target)
    simplify(function, target, SIMPLIFY + attention.RULES + blocks.RULES + legalize.RULES)
    keep_nan_in_products(function, target)


__all__ = ["delegate", "prepare", "use_integer_kernels"]
