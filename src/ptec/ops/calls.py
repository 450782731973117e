"""Calls of the runtime's kernels and of delegates: what every other operation is lowered to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ptec.dtypes import DType
from ptec.ir import DimOrder, Node, Op, Trait, Value
from ptec.notes import Origin
from ptec.ops.weight import to_torch
from ptec.pte.model import Data, Delegate
from ptec.shapes import Dim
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


class KernelCall(NamedTuple):
    kernel: Kernel
    arguments: tuple[Any, ...]


class DelegateCall(NamedTuple):
    """The arguments and then the results are passed to the delegate."""

    payload: Payload
    arguments: tuple[Any, ...]
    origins: tuple[Origin, ...] = ()  # Where in the model each result comes from.
    unless_zero: Dim | None = None  # If this is 0, all results are empty and the delegate is not called.
    # Another vendor's may have scalars among the Operands that stand for its outputs, and tensors in other layouts.
    results: tuple[Any, ...] | None = None
    input_orders: tuple[DimOrder, ...] = ()
    output_orders: tuple[DimOrder, ...] = ()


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


def _kernel_fault(node: Node[KernelCall]) -> str | None:
    kernel, arguments = node.attrs
    if len(arguments) != len(kernel.parameters):
        return f"gives {kernel} {len(arguments)} arguments, not {len(kernel.parameters)}"
    for parameter, argument in zip(kernel.parameters, arguments, strict=True):
        if isinstance(argument, Operand) != (parameter.type.rstrip("?") == "Tensor") and argument is not None:
            return f"gives {kernel} {argument} for its {parameter.type} `{parameter.name}`"
    values = fill_operands(arguments, node.inputs)
    by_name = {parameter.name: value for parameter, value in zip(kernel.parameters, values, strict=True)}
    return kernel.refusal(by_name, [value.type for value in node.outputs])


# A kernel binds the sizes of its results that depend on data.
KERNEL = Op("kernel", KernelCall, evaluate=_run_kernel, fault=_kernel_fault)
# One that cannot be run at compile time: it is random, or PyTorch has no such operator.
OPAQUE_KERNEL = Op("opaque_kernel", KernelCall, traits=Trait.UNIQUE, fault=_kernel_fault)
DELEGATE = Op("delegate", DelegateCall, traits=Trait.UNIQUE)
