"""Making a method's inputs, and checking given ones: the runtime says little, and misreads a wrong layout."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import torch
from torch.utils import _pytree as pytree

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
        if not isinstance(given, type(declared)) or given != declared:
            raise PtecError(f"Input {position} of {method.name} is {type_text(given)}, but must be {declared!r}.")
        return given
    if not isinstance(given, torch.Tensor) or given.dtype != getattr(torch, declared.dtype.name):
        raise PtecError(f"Input {position} of {method.name} is {type_text(given)}, but must be {declared}.")
    if not _is_dense(given):
        raise PtecError(f"Input {position} of {method.name} must be a dense tensor on the CPU.")
    require_fit(method, position, declared, given.shape)
    if (
        not given.numel()
    ):  # It passes for contiguous with any strides, and the runtime aborts on all but the usual ones.
        return _laid_out(given, range(given.ndim))
    order = declared.dim_order or tuple(range(given.ndim))
    holds_its_values = type(given) is torch.Tensor and not given.is_conj() and not given.is_neg()
    return given if holds_its_values and given.permute(order).is_contiguous() else _laid_out(given, order)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.layout is torch.strided and not value.is_nested


def _laid_out(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return torch.empty_permuted(tensor.shape, tuple(order), dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike `equal`, this takes a NaN for itself, and tells the two zeros apart."""
    ours, theirs = (_laid_out(x, range(x.ndim)).view(-1).view(torch.uint8) for x in (first, second))
    return ours.equal(theirs)


def _addresses(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def overlapping(inputs: Sequence[Any]) -> set[int]:
    """The positions of the tensors that may share memory with another."""
    spans = {position: _addresses(x) for position, x in enumerate(inputs) if _is_dense(x) and x.numel()}
    return {position for a, b in permutations(spans, 2) if spans[a].start in spans[b] for position in (a, b)}


def flattened(method: Method, arguments: Sequence[Any]) -> list[Any]:
    """A dictionary is read by its keys, since their order may not be the example's."""
    if all(map(pytree.tree_is_leaf, arguments)):
        return list(arguments)
    try:
        positional, named = pytree.treespec_loads(method.input_tree).children()
        pairs = zip([*positional.children(), *named.children()], arguments, strict=True)
        return [leaf for spec, argument in pairs for leaf in spec.flatten_up_to(argument)]
    except (ValueError, LookupError, TypeError, NotImplementedError) as error:
        raise PtecError(
            f"The inputs are not nested as the file says those of {method.name} are. Nest them as the example's were, "
            f"or pass its {count_text(len(method.inputs), 'input')} one by one."
        ) from error


def conform(method: Method, inputs: Sequence[Any]) -> list[Any]:
    """The same inputs, with a copy in place of each tensor that is not laid out as the method expects."""
    if len(inputs) != len(method.inputs):
        raise PtecError(f"The method {method.name} takes {count_text(len(method.inputs), 'input')}, not {len(inputs)}.")
    return [_conformed(method, position, given) for position, given in enumerate(inputs)]
