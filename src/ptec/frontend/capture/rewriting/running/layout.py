"""The tensors that carry one value out of a branch or round a loop, whichever path gave it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import sympy
import torch

from ptec.frontend.capture.rewriting.graph.recording import NUMBER_TYPES, Recorder, Varying
from ptec.frontend.capture.rewriting.running.forms import (
    Condition,
    Form,
    Splitter,
    both,
    boxed,
    choice,
    either,
    kind_of,
    options,
)
from ptec.frontend.capture.rewriting.running.heap import is_same
from ptec.frontend.symbolic import SYMBOLIC


class Unread(Enum):
    """What a path gives for a variable that nothing will read on it."""

    VALUE = auto()


def key_of(number: Any) -> Any:
    expr = number.node.expr if isinstance(number, SYMBOLIC) else number
    return int(expr) if isinstance(expr, sympy.Integer) else expr


@dataclass(frozen=True)
class Outside:
    """What there was before a branch or loop began."""

    recorder: Recorder
    symbols: set[sympy.Symbol]
    has_object: Callable[[Any], bool]

    def has(self, leaf: Any) -> bool:
        if isinstance(leaf, torch.Tensor):
            return self.has_object(leaf)
        return not isinstance(leaf, SYMBOLIC) or leaf.node.expr.free_symbols <= self.symbols

    def shares(self, leaves: Sequence[Any]) -> bool:
        """Whether they are all one value, and it is from outside."""
        first = key_of(leaves[0])
        are_same = all(is_same(first, key) or _are_equal_formulas(first, key) for key in map(key_of, leaves))
        return are_same and self.has(leaves[0])

    def size(self, sizes: Sequence[Any], *, are_all: bool = False) -> Any:
        """A loop's `sizes` are not all that it can have."""
        if self.shares(sizes):
            return sizes[0]
        known = self.recorder.sizes
        typical = max(int(known.typically(sympy.sympify(key_of(size)))) for size in sizes)
        least, most = int(max(0, min(1, *map(known.least, sizes)))), max(map(known.most, sizes))
        return Varying(least, max(typical, 2), max(most, least + 1) if are_all else math.inf)


def _are_equal_formulas(a: Any, b: Any) -> bool:
    return isinstance(a, sympy.Basic) and isinstance(b, sympy.Basic) and a == b


class Option(NamedTuple):
    form: Form
    number: int  # A Choice may hold two values of one form.


class Kept(NamedTuple):
    """A leaf that needs no carrying."""

    value: Any

    @property
    def signature(self) -> Any:
        return id(self.value) if isinstance(self.value, torch.Tensor) else repr(key_of(self.value))


class Carried(NamedTuple):
    dtype: torch.dtype
    sizes: list[Any]
    is_number: bool = False
    is_natural: bool = False

    @property
    def signature(self) -> Any:
        return [(size.least,) if isinstance(size, Varying) else key_of(size) for size in self.sizes], self.is_natural

    @property
    def varying(self) -> list[int]:
        return [axis for axis, size in enumerate(self.sizes) if isinstance(size, Varying)]

    def as_large_as(self, tensor: torch.Tensor | None, recorder: Recorder) -> "Carried":
        """For when it is known to hold that tensor."""

        sizes = list(self.sizes)
        for axis in self.varying:
            if tensor is not None and recorder.sizes.least(tensor.shape[axis]) > 0:
                sizes[axis] = sizes[axis]._replace(least=1)
        return self._replace(sizes=sizes)

    def filler(self) -> torch.Tensor:
        """For a path on which there is no such leaf."""
        if not self.sizes:
            return torch.scalar_tensor(0, dtype=self.dtype)
        return torch.zeros([size.least if isinstance(size, Varying) else size for size in self.sizes], dtype=self.dtype)

    def unboxed(self, tensor: torch.Tensor, recorder: Recorder) -> Any:
        leaf: Any = tensor.item() if self.is_number else tensor
        if self.is_natural:
            recorder.bound(leaf, 0)
        return leaf


def _is_total(condition: Condition) -> bool:
    """Whether algebra may combine it with others. A float may be NaN, and a division rely on the test before it."""
    if isinstance(condition, bool):
        return True
    expr = condition.node.expr
    if not all(symbol.is_integer for symbol in expr.free_symbols):
        return False
    divisions = expr.atoms(sympy.Function)
    return all(len(division.args) != 2 or division.args[1].is_number for division in divisions)


def _formula(condition: torch.SymBool, then: Condition, otherwise: Condition) -> Condition:
    """Keeps what `a and b` says of the sizes, where a carried flag would say nothing."""
    if then is True:
        return either(condition, otherwise)
    if otherwise is True:
        return either(torch.sym_not(condition), then)
    return either(both(condition, then), both(torch.sym_not(condition), otherwise))


class Layout:
    """Of one value. `samples` are what each path gives, and `condition` chooses the first of two, in a branch."""

    def __init__(
        self,
        samples: Sequence[Any],
        splitters: Sequence[Splitter],
        outside: Outside,
        condition: torch.SymBool | None = None,
    ) -> None:
        self._outside, self._condition = outside, condition
        self._samples = list(map(self._split, samples, splitters))
        read = [sample for sample in self._samples if sample]
        self.forms = list(dict.fromkeys(form for sample in read for form in sample))
        self._slots: dict[Option, list[Kept | Carried]] = {}
        for form in self.forms:
            leaves = zip(*(sample[form][1:] for sample in read if form in sample), strict=True)
            flags = [sample[form][0] if form in sample else False for sample in read]
            self._slots[form] = [self._slot(flags), *map(self._slot, leaves)]

    @staticmethod
    def _split(value: Any, splitter: Splitter) -> dict[Option, list[Any]]:
        """For each form that the value may have: when it does, and then its leaves."""
        found: dict[Option, list[Any]] = {}
        for condition, option in () if value is Unread.VALUE else options(value):
            form, leaves = splitter.split(option)
            found[Option(form, sum(earlier.form == form for earlier in found))] = [condition, *leaves]
        return found

    def _slot(self, leaves: Sequence[Any]) -> Kept | Carried:
        outside, first = self._outside, leaves[0]
        if outside.shares(leaves):
            return Kept(first)
        if isinstance(first, torch.Tensor):
            axes = zip(*(x.shape for x in leaves), strict=True)
            return Carried(first.dtype, [outside.size(sizes, are_all=self._condition is not None) for sizes in axes])
        kind = kind_of(first)
        is_formula = kind is bool and len(leaves) == 2 and all(outside.has(x) and _is_total(x) for x in leaves)
        if self._condition is not None and is_formula:
            return Kept(_formula(self._condition, *leaves))
        is_natural = kind is int and min(map(outside.recorder.sizes.least, leaves)) >= 0
        return Carried(NUMBER_TYPES[kind or bool], [], is_number=True, is_natural=is_natural)

    @property
    def signature(self) -> Any:
        return {form: [slot.signature for slot in slots] for form, slots in self._slots.items()}

    @property
    def carried(self) -> list[Carried]:
        return [slot for slots in self._slots.values() for slot in slots if isinstance(slot, Carried)]

    def forms_of(self, sample: int) -> list[Option]:
        return list(self._samples[sample])

    def packed(self, sample: int) -> list[torch.Tensor]:
        """What that path gives for `carried`. A filler's flag is false."""
        tensors = []
        for form, slots in self._slots.items():
            leaves = self._samples[sample].get(form, [None] * len(slots))
            pairs = [(slot, leaf) for slot, leaf in zip(slots, leaves, strict=True) if isinstance(slot, Carried)]
            tensors += [slot.filler() if leaf is None else boxed(leaf) for slot, leaf in pairs]
        return tensors

    def unpacked(self, tensors: Iterator[torch.Tensor], among: Sequence[Option] | None = None) -> Any:
        pairs = []
        for form, slots in self._slots.items():
            recorder = self._outside.recorder
            flag, *leaves = (s.value if isinstance(s, Kept) else s.unboxed(next(tensors), recorder) for s in slots)
            if among is None or form in among:
                pairs.append((flag, form.form.built(iter(leaves))))
        return choice(pairs) if pairs else Unread.VALUE
