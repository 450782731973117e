"""PyTorch's functions that take or give a Python list, for lists of varying length."""

from collections.abc import Callable
from typing import Any

import torch

from ptec.frontend.capture.rewriting.graph.recording import NUMBER_TYPES
from ptec.frontend.capture.rewriting.running.forms import Constant, Form, Items, Leaf, boxed, kind_of
from ptec.frontend.capture.rewriting.running.lists import Varied, of_parts, of_rows, parts_of, refuse_varying_length
from ptec.frontend.capture.rewriting.running.runs import Run
from ptec.frontend.capture.rewriting.running.sequences import is_symbolic, is_varying, pieces
from ptec.frontend.capture.rewriting.running.trace import active
from ptec.frontend.symbolic import SYMBOLIC

_TYPED = {
    torch.Tensor: torch.float32,
    torch.FloatTensor: torch.float32,
    torch.LongTensor: torch.int64,
    torch.IntTensor: torch.int32,
}


def _tensors_in(items: Varied) -> list[Any]:
    """Its parts. Eager refuses to join no tensors."""
    if any(isinstance(part, Run) and getattr(part.form, "rank", None) is None for part in items.parts):
        raise TypeError("expected a list of tensors")
    torch._check(items.length > 0)
    return items.parts


def _rank(part: Any) -> int:
    return len(part.shapes()[0]) if isinstance(part, Run) else int(part.ndim)


def stack(tensors: Any, dim: int = 0, **options: Any) -> torch.Tensor:
    if not isinstance(tensors, Varied):
        return torch.stack(tensors, dim, **options)
    rows = [part.stacked() if isinstance(part, Run) else part.unsqueeze(0) for part in _tensors_in(tensors)]
    return torch.cat(rows).movedim(0, options.get("axis", dim)).contiguous()


def cat(tensors: Any, dim: int = 0, **options: Any) -> torch.Tensor:
    if not isinstance(tensors, Varied):
        return torch.cat(tensors, options.pop("axis", dim), **options)
    axis = options.get("axis", dim) % _rank(tensors.parts[-1])
    return torch.cat([part.joined(axis) if isinstance(part, Run) else part for part in _tensors_in(tensors)], axis)


def vstack(tensors: Any) -> torch.Tensor:
    if not isinstance(tensors, Varied):
        return torch.vstack(tensors)
    rank = _rank(tensors.parts[-1])
    return cat(tensors) if rank > 1 else stack(tensors).reshape(tensors.length, *[1] * (1 - rank), *[-1] * rank)


def hstack(tensors: Any) -> torch.Tensor:
    if not isinstance(tensors, Varied):
        return torch.hstack(tensors)
    rank = _rank(tensors.parts[-1])
    return cat(tensors, min(rank - 1, 1)) if rank else stack(tensors)


def _nested(form: Form, columns: Any) -> torch.Tensor:
    if isinstance(form, Leaf):
        column = next(columns)
        return column.flatten() if form.rank else column  # type: ignore[no-any-return]
    if not isinstance(form, Items):
        refuse_varying_length()
    return torch.stack([_nested(part, columns) for part in form.parts], 1)


def _leaves(data: Any) -> list[Any]:
    """Each number and tensor, or for a Run the form of each."""
    if isinstance(data, Run):
        return [data.form] if isinstance(data.form, Leaf) else [Leaf(c.dtype, None) for c in data.columns]
    return [leaf for part in parts_of(data) for leaf in _leaves(part)] if isinstance(data, list | tuple) else [data]


def _inferred(leaf: Any) -> torch.dtype:
    is_tensor = isinstance(leaf, torch.Tensor) or (isinstance(leaf, Leaf) and leaf.rank is not None)
    dtype: torch.dtype = leaf.dtype if isinstance(leaf, torch.Tensor | Leaf) else NUMBER_TYPES[kind_of(leaf) or float]
    return torch.get_default_dtype() if dtype is torch.float64 and not is_tensor else dtype


def _built(data: Any, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(data, list | tuple):
        return boxed(data).reshape(()).to(dtype)
    rows = [
        _nested(part.form, iter(part.columns)).to(dtype) if isinstance(part, Run) else _built(part, dtype)[None]
        for part in parts_of(data)
    ]
    return torch.cat(rows)


def making_tensors(original: Callable[..., torch.Tensor], fixed: Any = None) -> Callable[..., torch.Tensor]:
    """For `torch.tensor` and its kin."""

    def make(*arguments: Any, dtype: Any = None, **options: Any) -> torch.Tensor:
        data = arguments[0] if len(arguments) == 1 else None
        leaves = _leaves(data) if isinstance(data, list | tuple) or (isinstance(data, SYMBOLIC) and not fixed) else []
        if not any(isinstance(leaf, (Leaf, torch.Tensor, *SYMBOLIC)) for leaf in leaves):
            return original(*arguments, **options, **({"dtype": dtype} if dtype else {}))
        inferred = _inferred(leaves[0])
        for leaf in leaves:
            inferred = torch.promote_types(inferred, _inferred(leaf))
        may_be_empty = isinstance(data, Varied) and active().recorder.sizes.least(data.length) < 1
        if may_be_empty and not (dtype or fixed) and inferred is not torch.get_default_dtype():
            active().warn(
                f"torch.tensor of an empty list gives floats, but the file always gives {inferred}. "
                "Pass dtype= to say which is meant."
            )
        return _built(data, dtype or fixed or inferred).clone()

    return make


def tolist(tensor: torch.Tensor) -> Any:
    if not is_varying(tensor):
        return tensor.tolist()
    if any(map(is_symbolic, tensor.shape[1:])):
        refuse_varying_length()
    kind = float if tensor.is_floating_point() else bool if tensor.dtype is torch.bool else int
    form: Form = Leaf(NUMBER_TYPES[kind], None)
    for size in reversed(tensor.shape[1:]):
        form = Items(tuple, (form,) * size)
    numbers = tensor.to(NUMBER_TYPES[kind], copy=True)
    columns = numbers.flatten(1).unbind(1) if tensor.ndim > 1 else (numbers,)
    return of_parts([Run(form, columns, Constant(None))])


def unbind(tensor: torch.Tensor, dim: int = 0) -> Any:
    return of_rows(tensor.movedim(dim, 0)) if is_symbolic(tensor.shape[dim]) else tensor.unbind(dim)


def split(tensor: torch.Tensor, split_size: Any = None, dim: int = 0, split_size_or_sections: Any = None) -> Any:
    return pieces(tensor, split_size_or_sections if split_size is None else split_size, dim)


def allclose(a: torch.Tensor, b: torch.Tensor, *args: Any, **options: Any) -> Any:
    return torch.isclose(a, b, *args, **options).all().item()


def equal(a: torch.Tensor, b: torch.Tensor) -> Any:
    if a.ndim != b.ndim or not all(active().decide(m == n) for m, n in zip(a.shape, b.shape, strict=True)):
        return False
    return (a == b).all().item()


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.stack: stack,
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), cat),
    torch.vstack: vstack,
    torch.hstack: hstack,
    torch.unbind: unbind,
    torch.split: split,
    torch.allclose: allclose,
    torch.equal: equal,
    **{make: making_tensors(make) for make in (torch.tensor, torch.as_tensor)},
    **{kind: making_tensors(kind, dtype) for kind, dtype in _TYPED.items()},
}
METHODS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (tolist, unbind, split, allclose, equal)}
