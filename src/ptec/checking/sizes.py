"""The shapes at which a method is tried."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ptec import shapes
from ptec.errors import UnsupportedError
from ptec.frontend import Bounds
from ptec.frontend.graphs import input_nodes
from ptec.frontend.importer.assumptions import guard_assumptions
from ptec.frontend.importer.dims import declare_dims
from ptec.frontend.symbolic import Symbols
from ptec.ir import Input, Value
from ptec.pte.model import Method, Tensor
from ptec.shapes import Expr

Sizes = dict[Expr, int]

_SEARCH = 3000
_SCATTERED = 64


def placeholders(program: ExportedProgram) -> dict[str, Any]:
    """For each input of the caller's, a fake tensor or a literal."""
    return {
        spec.arg.name: getattr(spec.arg, "value", node.meta.get("val"))
        for spec, node in input_nodes(program)
        if spec.kind is InputKind.USER_INPUT
    }


def file_bounds(program: ExportedProgram, method: Method, given: Bounds) -> Bounds:
    """The file records each input's largest shape, so only the smallest sizes have to be given again."""
    bounds: dict[str, dict[int, Any]] = {}
    for (name, fake), index in zip(placeholders(program).items(), method.inputs, strict=False):
        declared = method.values[index]
        if isinstance(fake, torch.Tensor) and isinstance(declared, Tensor):
            axes = enumerate(zip(fake.shape, declared.sizes, strict=False))
            bounds[name] = {axis: most for axis, (size, most) in axes if not isinstance(size, int) and declared.dynamic}
        if name in given:
            bounds[name] = {**bounds.get(name, {}), **given[name]}
    return bounds


class _Conditions(list[shapes.Condition]):
    def guard(self, condition: shapes.Condition, _message: str) -> None:
        self.append(condition)


class SizeSpace:
    """The sizes that a method accepts: a range for each symbol, and what export assumed besides."""

    def __init__(self, program: ExportedProgram, bounds: Bounds) -> None:
        self.fakes = placeholders(program)
        tensors = {name: fake for name, fake in self.fakes.items() if isinstance(fake, torch.Tensor)}
        symbols = Symbols(program.range_constraints)
        declare_dims(tensors, symbols, bounds)
        self.ranges = {s: (int(min(max(s.lo, 1), s.hi)), int(s.hi)) for s in symbols.known.values()}
        self._shapes = {name: symbols.type_of(fake).shape for name, fake in tensors.items()}
        inputs = [Input(n, Value(symbols.type_of(x)) if n in tensors else x) for n, x in self.fakes.items()]
        self._conditions = _Conditions()
        guard_assumptions(self._conditions, program, inputs)  # type: ignore[arg-type]

    def shapes_at(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {name: shapes.evaluate(shape, sizes) for name, shape in self._shapes.items()}

    def covers(self, inputs: list[Any]) -> bool:
        """Bounds that were given after exporting may leave the example out."""
        given = dict(zip(self.fakes, inputs, strict=True))
        pairs = (pair for name, shape in self._shapes.items() for pair in zip(given[name].shape, shape, strict=True))
        return all(shapes.lower(dim) <= size <= shapes.upper(dim) for size, dim in pairs)

    def _allows(self, sizes: Sizes) -> bool:
        try:
            return all(shapes.evaluate(condition, sizes) for condition in self._conditions)
        except (ZeroDivisionError, UnsupportedError):
            return False

    def targets(self) -> list[tuple[str, Sizes]]:
        """Growing and then shrinking shows what a call leaves behind. Unequal middles show swapped sizes."""
        ranges = self.ranges.items()
        middle = {s: max(lo, (lo + hi + 1) // 2 - index) for index, (s, (lo, hi)) in enumerate(ranges)}
        smallest, largest = ({s: ends[end] for s, ends in ranges} for end in (0, 1))
        return [("smallest", smallest), ("largest", largest), ("middle", middle)]

    def scattered(self) -> Iterator[Sizes]:
        """Allowed sizes from all over their ranges. Half are small, where tests of a size mostly turn."""
        generator, seen = random.Random(0), set()
        for attempt in range(_SCATTERED if self.ranges else 0):
            ends = {s: (lo, hi if attempt % 2 else min(hi, lo + 8)) for s, (lo, hi) in self.ranges.items()}
            sizes = next(self.near({s: generator.randint(*pair) for s, pair in ends.items()}), None)
            if sizes is None:
                return
            if (key := tuple(sizes.values())) not in seen:
                seen.add(key)
                yield sizes

    def near(self, target: Sizes) -> Iterator[Sizes]:
        """Allowed sizes, from `target` itself to ones ever further from it."""
        generator, seen = random.Random(0), set()
        for attempt in range(_SEARCH if target else 1):
            sizes = {}
            for symbol, (lo, hi) in self.ranges.items():
                reach = attempt and max(1, attempt // 16, (hi - lo) * (2 * attempt - _SEARCH) // _SEARCH)
                sizes[symbol] = generator.randint(max(lo, target[symbol] - reach), min(hi, target[symbol] + reach))
            if (key := tuple(sizes.values())) not in seen:
                seen.add(key)
                if self._allows(sizes):
                    yield sizes
