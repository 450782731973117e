"""Calls of the runtime's kernels and of delegates: what every other operation is lowered to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ptec.dtypes import DType
from ptec.ir import Op, Trait, Value
from ptec.ops.weight import to_torch
from ptec.pte.model import Data, Delegate
from ptec.target import Kernel


@dataclass(frozen=True)
class Operand:
    """Stands for one of the node's operands in the attribute `arguments`."""

    index: int

    def __repr__(self) -> str:
        return f"${self.index}"


@dataclass(frozen=True, eq=False)
class Payload:
    """A compiled subgraph, and the data that it looks up by key."""

    delegate: Delegate
    named_data: dict[str, Data] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.delegate.backend


def take_operands(arguments: Any, operands: list[Value]) -> Any:
    """`arguments` as a hashable attribute. The tensors in it move to `operands`."""
    if isinstance(arguments, list | tuple):
        return tuple(take_operands(argument, operands) for argument in arguments)
    if isinstance(arguments, Value):
        operands.append(arguments)
        return Operand(len(operands) - 1)
    return arguments


def fill_operands(arguments: Any, operands: Sequence[Any]) -> Any:
    if isinstance(arguments, tuple):
        return tuple(fill_operands(argument, operands) for argument in arguments)
    return operands[arguments.index] if isinstance(arguments, Operand) else arguments


def torch_operator(name: str) -> Any:
    """The overload with a name such as "aten::add.Tensor"."""
    namespace, qualified = name.split("::")
    base, _, overload = qualified.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def _run_kernel(*operands: torch.Tensor, kernel: Kernel, arguments: tuple[Any, ...]) -> Any:
    assert kernel.functional
    operator = torch_operator(kernel.functional)
    values = [to_torch(a) if isinstance(a, DType) else a for a in fill_operands(arguments, operands)]
    by_name = {parameter.name: value for parameter, value in zip(kernel.parameters, values, strict=True)}
    positional = [by_name.pop(a.name) for a in operator._schema.arguments if not a.kwarg_only]
    return operator(*positional, **by_name)


# A kernel binds the sizes of its results that depend on data.
KERNEL = Op("kernel", evaluate=_run_kernel)
# One that cannot be run at compile time: it is random, or PyTorch has no such operator.
OPAQUE_KERNEL = Op("opaque_kernel", traits=Trait.UNIQUE)
# `arguments` and then the results are passed to the delegate. Another vendor's also has `results`, in which scalars
# lie among the Operands that stand for its outputs, and a DimOrder for each tensor: `input_orders`, `output_orders`.
# If the attribute `unless_zero` is 0, all results are empty and the delegate is not called.
# `origins` says where in the model each result comes from.
DELEGATE = Op("delegate", traits=Trait.UNIQUE)
