"""The tree that the nodes of one flat traced graph are sorted into."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy
from torch import fx


@dataclass(eq=False)
class Block:
    """A block that is an item of another runs in line. One that is no item of any is dropped."""

    items: list[Item] = field(default_factory=list)
    parameters: list[fx.Node] = field(default_factory=list)
    results: list[fx.Node] = field(default_factory=list)

    def in_line(self) -> Iterator[Item]:
        for item in self.items:
            if isinstance(item, Block):
                yield from item.in_line()
            else:
                yield item

    def blocks(self) -> Iterator[Block]:
        yield self
        for item in self.items:
            for inner in item.bodies if isinstance(item, Construct) else [item] if isinstance(item, Block) else ():
                yield from inner.blocks()

    def walk(self) -> Iterator[Item]:
        for item in self.in_line():
            yield item
            for body in item.bodies if isinstance(item, Construct) else ():
                yield from body.walk()


@dataclass(eq=False)
class Check:
    condition: fx.Node | sympy.Basic
    message: str
    meta: dict[str, Any]
    is_needed: bool = True  # If not, it always holds, and only tells the importer a bound.


@dataclass(eq=False)
class Link:
    """In eager, `holder` is a list of the `sources` themselves. In the graph it is a copy."""

    holder: fx.Node
    sources: list[fx.Node]
    line: str


@dataclass(eq=False)
class Construct:
    """`control` is a branch's condition, or the most turns of a loop."""

    control: Any
    bodies: list[Block]
    outputs: list[fx.Node]
    meta: dict[str, Any]
    line: str


@dataclass(eq=False)
class Branch(Construct):
    test: str = ""  # "whole" for a statement's test, "part" for one within an expression, and empty for our own.


@dataclass(eq=False)
class Loop(Construct):
    """The first carried value says whether to go on, and the second counts the turns."""

    first: list[fx.Node] = field(default_factory=list)
    varying: list[list[int]] = field(default_factory=list)  # For each carried value, the axes whose size changes.
    is_counted: bool = False  # It makes all of its turns.


Item: TypeAlias = fx.Node | Block | Check | Link | Construct
