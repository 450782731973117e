"""The intermediate representation: typed SSA over tensors, with scalars as symbolic attributes."""

from ptec.ir.graph import Block, DimOrder, Function, Input, Node, Op, Output, State, TensorType, Trait, Value
from ptec.ir.printer import show
from ptec.ir.verifier import verify

__all__ = [
    "Block",
    "DimOrder",
    "Function",
    "Input",
    "Node",
    "Op",
    "Output",
    "State",
    "TensorType",
    "Trait",
    "Value",
    "show",
    "verify",
]
