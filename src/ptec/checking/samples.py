"""Values for inputs of new shapes. Only the model knows what is valid, so several guesses are offered to it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

Shapes = dict[str, tuple[int, ...]]


def example_inputs(program: ExportedProgram) -> list[Any] | None:
    if not program.example_inputs:
        return None
    args, kwargs = program.example_inputs
    order = program.call_spec.in_spec.child(1).context
    leaves = pytree.tree_leaves((args, {name: kwargs[name] for name in order}))
    has_data = not any(isinstance(x, torch.Tensor) and x.untyped_storage().device.type == "meta" for x in leaves)
    return leaves if has_data else None


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.dtype is torch.bool)


def _counts_up(example: torch.Tensor) -> bool:
    """Positions, such as those of a cache, must stay distinct."""
    return _is_integer(example) and example.ndim > 0 and example.shape[-1] > 1 and bool((example.diff() == 1).all())


def _is_continuous(example: torch.Tensor) -> bool:
    """Unlike a mask, or whole numbers that are held as floats."""
    if not example.is_floating_point() or not example.isfinite().all():
        return False
    return bool(example.frac().any() and example.min() < example.max())


class Sampler:
    def __init__(self, fakes: dict[str, Any], example: Sequence[Any] | None) -> None:
        self._generator = torch.Generator().manual_seed(0)
        values = example or fakes.values()
        self._examples = {name: self._with_data(x, bool(example)) for name, x in zip(fakes, values, strict=True)}

    def _with_data(self, value: Any, is_real: bool) -> Any:
        if not isinstance(value, torch.Tensor) or (is_real and value.numel()):
            return value.detach() if isinstance(value, torch.Tensor) else value
        return torch.tensor([1, 1] if value.is_floating_point() else [1, 0]).to(value.dtype)

    def _resampled(self, example: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if _counts_up(example) and shape:
            return (torch.arange(shape[-1]) + example.min()).to(example.dtype).expand(shape).contiguous()
        if _is_continuous(example):
            # Repeated values would be ties, which a sort may break either way. So draw from between the example's.
            values: torch.Tensor = example.unique().double()
            index = torch.randint(len(values) - 1, shape, generator=self._generator)
            share = torch.rand(shape, generator=self._generator, dtype=torch.float64)
            return values[index].lerp(values[index + 1], share).to(example.dtype)
        drawn = example.flatten()[torch.randint(example.numel(), shape, generator=self._generator)].clone()
        # The longest of a batch's lengths must be there, and a mask must leave something.
        if not example.is_floating_point() and drawn.numel():
            drawn.view(-1)[0] = example.max()
        return drawn

    def _varied(self, example: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
        """An example of all zeros or ones tests little."""
        if example.is_floating_point() and example.min() == example.max():
            return torch.randn(drawn.shape, generator=self._generator).to(drawn.dtype)
        return drawn

    def guesses(self, shapes: Shapes) -> Iterator[list[Any]]:
        """The likeliest first."""
        examples = {name: x for name, x in self._examples.items() if name in shapes}
        drawn = {name: self._resampled(x, shapes[name]) for name, x in examples.items()}
        varied = {name: self._varied(x, drawn[name]) for name, x in examples.items()}
        integers = {name: x for name, x in drawn.items() if _is_integer(x) and x.numel()}
        changes: list[dict[str, torch.Tensor]] = [{}]
        resized = {pair for name, x in examples.items() for pair in zip(x.shape, shapes[name], strict=False)}
        for old, new in sorted(((old, new) for old, new in resized if old != new), reverse=True):
            changes.append({name: _rescaled(x, old, new) for name, x in integers.items() if x.max() <= old})
        changes += [{name: torch.zeros_like(x)} for name, x in integers.items()]
        floats = [varied, drawn] if any(varied[name] is not drawn[name] for name in drawn) else [drawn]
        for base in floats:
            for change in [{}, *filter(None, changes)]:
                yield list((self._examples | base | change).values())


def _rescaled(integers: torch.Tensor, old: int, new: int) -> torch.Tensor:
    """Lengths along an axis, or indices into it, once its size has changed."""
    are_lengths = integers.max() == old
    return (integers.long() * new // old).clamp(min=int(are_lengths and integers.min() > 0)).to(integers.dtype)
