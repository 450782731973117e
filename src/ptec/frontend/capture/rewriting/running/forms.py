"""Python values as a fixed form and its leaves, which are the tensors and numbers that a graph can carry."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from types import MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ptec.frontend.capture.rewriting.graph.recording import NUMBER_TYPES
from ptec.frontend.capture.rewriting.running.heap import Place, contents, holders_of, is_same
from ptec.frontend.capture.rewriting.running.trace import active

_KINDS = {bool: bool, int: int, float: float, torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
_COMPARABLE = (Enum, MethodType, range, torch.dtype, torch.device, np.generic)

Condition: TypeAlias = bool | torch.SymBool


class Choice(NamedTuple):
    """A value whose form depends on the path, as None or a tensor. The model never sees one: its reader branches."""

    conditions: tuple[Condition, ...]
    values: tuple[Any, ...]


def options(value: Any) -> list[tuple[Condition, Any]]:
    return list(zip(*value, strict=True)) if isinstance(value, Choice) else [(True, value)]


def choice(pairs: list[tuple[Condition, Any]]) -> Any:
    """Of conditions of which just one holds."""
    merged: dict[int, tuple[Condition, Any]] = {}
    for condition, value in pairs:
        if condition is not False:
            merged[id(value)] = either(merged.get(id(value), (False,))[0], condition), value
    [(_, first), *others] = merged.values()
    return Choice(*zip(*merged.values(), strict=True)) if others else first


def chosen(value: Any) -> Any:
    """What a Choice holds on this path."""
    if not isinstance(value, Choice):
        return value
    *first, (_, last) = options(value)
    return next((option for condition, option in first if active().decide(condition)), last)


def either(a: Condition, b: Condition) -> Condition:
    if isinstance(a, bool):
        return a or b
    return (b or a) if isinstance(b, bool) else a | b


def both(a: Condition, b: Condition) -> Condition:
    if isinstance(a, bool):
        return a and b
    return (b and a) if isinstance(b, bool) else a & b


def kind_of(value: Any) -> type | None:
    return _KINDS.get(type(value))


def boxed(leaf: Any) -> torch.Tensor:
    kind = kind_of(leaf)
    return torch.scalar_tensor(leaf, dtype=NUMBER_TYPES[kind]) if kind else leaf


@dataclass(frozen=True)
class Leaf:
    dtype: torch.dtype
    rank: int | None  # None for a number.

    def built(self, leaves: Iterator[Any]) -> Any:
        return next(leaves)


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or type(self.value) is not type(other.value):
            return False
        is_comparable = isinstance(self.value, (*_COMPARABLE, Leaf, Constant, Items))
        return bool(self.value == other.value) if is_comparable else is_same(self.value, other.value)

    def built(self, leaves: Iterator[Any]) -> Any:
        return self.value


@dataclass(frozen=True)
class Items:
    kind: type
    parts: tuple["Form", ...]

    def built(self, leaves: Iterator[Any]) -> Any:
        items = [part.built(leaves) for part in self.parts]
        return getattr(self.kind, "_make", self.kind)(items)


@dataclass(frozen=True)
class Record:
    """A mutable object that was made on the path. `keys` has those of each of its holders."""

    kind: type
    keys: tuple[tuple[Any, ...], ...]
    parts: tuple["Form", ...]
    model: Any = field(compare=False)

    def built(self, leaves: Iterator[Any]) -> Any:
        made, parts = copy.copy(self.model), iter(self.parts)
        for holder, keys in zip(holders_of(made), self.keys, strict=True):
            for key in keys:
                Place(holder, key).put(next(parts).built(leaves))
        return made


Form: TypeAlias = Leaf | Constant | Items | Record


class Splitter:
    """Takes the values of one path apart. What `is_older` holds for keeps its identity."""

    def __init__(self, is_older: Callable[[Any], bool], keeps_apart: bool = False) -> None:
        self._is_older, self._keeps_apart = is_older, keeps_apart
        self._seen: set[int] = set()

    def split(self, value: Any) -> tuple[Form, list[Any]]:
        leaves: list[Any] = []
        return self._form(value, leaves), leaves

    def _form(self, value: Any, leaves: list[Any]) -> Form:
        if isinstance(value, torch.Tensor) and not (self._keeps_apart and self._is_older(value)):
            leaves.append(value)
            return Leaf(value.dtype, value.ndim)
        if (kind := kind_of(value)) and not (self._keeps_apart and type(value) is kind):
            leaves.append(value)
            return Leaf(NUMBER_TYPES[kind], None)
        if isinstance(value, tuple):
            return Items(type(value), tuple(self._form(item, leaves) for item in value))
        holders = [] if self._is_older(value) or callable(value) else holders_of(value)
        return self._record(value, holders, leaves) if holders else Constant(value)

    def _record(self, value: Any, holders: list[Any], leaves: list[Any]) -> Record:
        if id(value) in self._seen:
            active().refuse(
                f"a {type(value).__name__} that is made under a condition or in a loop is kept in two places. "
                "Keep it in one, or make it beforehand."
            )
        self._seen.add(id(value))
        found = list(map(contents, holders))
        parts = tuple(self._form(inner, leaves) for values in found for inner in values.values())
        return Record(list if isinstance(value, list) else type(value), tuple(map(tuple, found)), parts, value)
