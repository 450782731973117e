"""The intermediate representation: typed SSA over tensors, with scalars as symbolic attributes."""

from ptec.ir.graph import (
    Attributes,
    Block,
    DimOrder,
    Function,
    Input,
    NoAttributes,
    Node,
    Op,
    Output,
    State,
    TensorType,
    Trait,
    Value,
    Yield,
)  # fmt: skip
from ptec.ir.printer import show
from ptec.ir.verifier import verify

__all__ = [
    "Attributes", "Block", "DimOrder", "Function", "Input", "NoAttributes", "Node", "Op", "Output", "State",
    "TensorType", "Trait", "Value", "Yield", "show", "verify",
]  # fmt: skip
