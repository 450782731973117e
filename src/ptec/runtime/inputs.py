"""Making a method's inputs, and checking given ones: the runtime says little, and misreads a wrong layout."""

from collections.abc import Sequence
from typing import Any

import torch

from ptec.errors import PtecError
from ptec.pte.model import Method, Tensor
from ptec.pte.text import count_text


def type_text(value: Any) -> str:
    """Such as "float32[2, 3]"."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)


def call_text(method: str, inputs: Sequence[Any]) -> str:
    return f"{method}({', '.join(map(type_text, inputs))})"


def tensor_inputs(method: Method) -> list[Tensor]:
    return [value for index in method.inputs if isinstance(value := method.values[index], Tensor)]


def with_literals(method: Method, tensors: Sequence[torch.Tensor]) -> list[Any]:
    """All inputs, given those that are tensors. The others can only have the value that the file records."""
    rest = iter(tensors)
    return [next(rest) if isinstance(method.values[i], Tensor) else method.values[i] for i in method.inputs]


def made_up(declared: Tensor, shape: Sequence[int], integer: int, generator: torch.Generator) -> torch.Tensor:
    """Random floats. Integers are mostly indices, lengths or masks, for which few values are safe."""
    dtype = getattr(torch, declared.dtype.name)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(tuple(shape), generator=generator).to(dtype)
    return torch.full(tuple(shape), integer).to(dtype)


def require_fit(method: Method, position: int, declared: Tensor, shape: Sequence[int]) -> None:
    fits = all(n <= most if declared.dynamic else n == most for n, most in zip(shape, declared.sizes, strict=False))
    if len(shape) != len(declared.sizes) or not (fits or declared.unbounded):
        raise PtecError(f"Input {position} of {method.name} has the shape {list(shape)}, but must be {declared}.")


def _conformed(method: Method, position: int, given: Any) -> Any:
    declared = method.values[method.inputs[position]]
    if not isinstance(declared, Tensor):
        if isinstance(given, torch.Tensor) or given != declared:
            raise PtecError(f"Input {position} of {method.name} is {type_text(given)}, but must be {declared!r}.")
        return given
    if not isinstance(given, torch.Tensor) or given.dtype != getattr(torch, declared.dtype.name):
        raise PtecError(f"Input {position} of {method.name} is {type_text(given)}, but must be {declared}.")
    require_fit(method, position, declared, given.shape)
    order = declared.dim_order or tuple(range(given.ndim))
    if type(given) is torch.Tensor and given.permute(order).is_contiguous():
        return given
    return torch.empty_permuted(given.shape, order, dtype=given.dtype).copy_(given.detach())


def conform(method: Method, inputs: Sequence[Any]) -> list[Any]:
    """The same inputs, with a copy in place of each tensor that is not laid out as the method expects."""
    if len(inputs) != len(method.inputs):
        raise PtecError(f"The method {method.name} takes {count_text(len(method.inputs), 'input')}, not {len(inputs)}.")
    return [_conformed(method, position, given) for position, given in enumerate(inputs)]
