"""Changes to an input that may turn a test of its values. The mildest come first, since rounding upsets them least."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ptec.frontend.graphs import all_nodes

Change = Callable[[Tensor], Tensor]

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_TESTS_OF_SPECIAL_VALUES = {"isnan", "isinf", "isfinite", "isposinf", "isneginf"}
_MOST_THRESHOLDS = 8


def _with_one(value: float, at: int, x: Tensor) -> Tensor:
    changed = x.flatten().clone()
    changed[at] = value
    return changed.reshape(x.shape)


class Variations:
    def __init__(self, program: ExportedProgram) -> None:
        self._generator = torch.Generator().manual_seed(0)
        named = [(getattr(n.target, "__name__", "").partition(".")[0], n) for n in all_nodes(program.graph_module)]
        operands = [x for name, node in named if name in _COMPARISONS for x in node.args]
        numbers = dict.fromkeys(x for x in operands if isinstance(x, int | float) and 0 < abs(x) < math.inf)
        self._thresholds = list(numbers)[:_MOST_THRESHOLDS]
        self._tests_special_values = any(name in _TESTS_OF_SPECIAL_VALUES for name, _ in named)

    def _noise(self, x: Tensor) -> Tensor:
        return torch.randn(x.shape, generator=self._generator).to(x.dtype)

    def _drawn(self, x: Tensor) -> Tensor:
        return torch.randint(max(int(x.max()), 1) + 1, x.shape, generator=self._generator).to(x.dtype)

    def _of_floats(self) -> list[Change]:
        def reach(x: Tensor) -> Tensor:
            return x.abs().nan_to_num(0, 0, 0).max() + 1

        changes: list[Change] = [torch.neg, self._noise, lambda x: x + reach(x), lambda x: x - reach(x)]
        changes += [partial(torch.mul, other=scale) for scale in (3, 0.3, 10, 0.03)]
        changes += [partial(torch.add, other=shift * share) for shift in self._thresholds for share in (1, 2)]
        changes += [partial(torch.mul, other=scale) for scale in (100, 1e-4, 1e4)]
        changes += [partial(_with_one, value, 0) for value in (0, *self._thresholds)]
        special = (math.nan, math.inf, -math.inf) if self._tests_special_values else ()
        return [*changes, torch.zeros_like, torch.ones_like, *(partial(_with_one, value, 0) for value in special)]

    def _of_integers(self) -> list[Change]:
        thresholds = [round(value) for value in self._thresholds]
        changes: list[Change] = [self._drawn, *(partial(torch.add, other=step) for step in (1, -1, 2, -2, 3))]
        changes += [partial(_with_one, value, at) for value in (0, *thresholds) for at in (0, -1)]
        changes += [partial(torch.add, other=shift) for shift in thresholds]
        changes += [partial(torch.full_like, fill_value=value) for value in (0, 1, *thresholds, -1)]
        return changes + [partial(torch.mul, other=scale) for scale in (2, 10, -1)]

    def changes(self, x: object) -> list[Change]:
        if not isinstance(x, Tensor) or not x.numel() or x.is_complex():
            return []
        if x.dtype is torch.bool:
            return [torch.logical_not, torch.ones_like, torch.zeros_like, self._drawn]
        return self._of_floats() if x.is_floating_point() else self._of_integers()
