"""Chains of reshapes and permutations, as one permutation of the finest axes that they split a tensor into."""

from collections.abc import Sequence
from dataclasses import dataclass

from ptec.shapes import Dim, Expr, Shape, product, same
from ptec.shapes.algebra import terms_of


@dataclass(eq=False)
class _Factor:
    size: Dim


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b, if it is plainly whole."""
    if b == 0:
        return None
    result: Dim = a // b
    plain = not isinstance(result, Expr) or all(f.op == "symbol" for factors in terms_of(result) for f in factors)
    return result if plain and same(result * b, a) else None


class Factors:
    """Where each axis of the source ends up. Axes of size 1 are left out."""

    def __init__(self, shape: Shape) -> None:
        self._axes = [[] if dim == 1 else [_Factor(dim)] for dim in shape]
        self._source = [factor for axis in self._axes for factor in axis]

    def permute(self, order: Sequence[int]) -> None:
        self._axes = [self._axes[axis] for axis in order]

    def reshape(self, shape: Shape) -> bool:
        """False if the new axes cut across the old ones, and then the object is of no more use."""
        pending = [factor for axis in reversed(self._axes) for factor in reversed(axis)]
        self._axes = []
        for dim in shape:
            self._axes.append([])
            wanted = dim
            while wanted != 1:
                if not pending:
                    return False
                factor = pending.pop()
                if (rest := _quotient(wanted, factor.size)) is None:
                    if (inner := _quotient(factor.size, wanted)) is None:
                        return False
                    pending.append(_Factor(inner))
                    self._source.insert(self._source.index(factor) + 1, pending[-1])
                    factor.size, rest = wanted, 1
                self._axes[-1].append(factor)
                wanted = rest
        return not pending

    def plan(self) -> tuple[Shape, tuple[int, ...]]:
        """The fewest axes to give the source, and their order in the result."""
        runs: list[list[int]] = []
        for position in (self._source.index(factor) for axis in self._axes for factor in axis):
            if runs and runs[-1][-1] + 1 == position:
                runs[-1].append(position)
            else:
                runs.append([position])
        in_source = sorted(runs)
        shape = tuple(product(self._source[position].size for position in run) for run in in_source)
        return shape, tuple(map(in_source.index, runs))

    def finest_plan(self) -> tuple[Shape, tuple[int, ...]]:
        """As `plan`, but it joins no axes."""
        order = tuple(self._source.index(factor) for axis in self._axes for factor in axis)
        return tuple(factor.size for factor in self._source), order

    def as_permutation(self) -> tuple[Shape, tuple[int, ...]] | None:
        """A shape for the source that gives the result by permuting alone, if no axis of the result is scattered."""
        places = [[self._source.index(factor) for factor in axis] for axis in self._axes]
        if any(axis != list(range(axis[0], axis[0] + len(axis))) for axis in places if axis):
            return None
        # Axes of size 1 keep their places, and the others take the rest in the source's order.
        solid = iter(sorted((axis for axis in range(len(places)) if places[axis]), key=places.__getitem__))
        in_source = [next(solid) if places[axis] else axis for axis in range(len(places))]
        shape = tuple(product(factor.size for factor in self._axes[axis]) for axis in in_source)
        return shape, tuple(map(in_source.index, range(len(places))))
