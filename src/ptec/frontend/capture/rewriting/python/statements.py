"""A function's statements. Each simple statement and each header is a piece: a function of its own, by number."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

Names = frozenset[str]


class Exit(Enum):
    """How far the statements so far let the function go on."""

    NONE = auto()
    BREAK = auto()
    CONTINUE = auto()
    DONE = auto()  # A `while` has found its test false.


class Live(NamedTuple):
    """The variables that may yet be read, by how a statement ends."""

    after: Names
    on_break: Names
    on_continue: Names
    on_done: Names
    always: Names  # Also after a `return`: those that closures, handlers and `finally` read.


@dataclass(eq=False)
class Statement:
    line: int
    piece: int | None = None
    reads: Names = frozenset()
    binds: Names = frozenset()  # For certain, if the statement ends without an error.
    live: Live = field(init=False)


@dataclass(eq=False)
class Return(Statement):
    pass


@dataclass(eq=False)
class Raise(Statement):
    pass


@dataclass(eq=False)
class Jump(Statement):
    exit: Exit = Exit.BREAK


@dataclass(eq=False)
class If(Statement):
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Loop(Statement):
    """A `for` has a piece that gives the items, and `assign` takes one. The body of a `while` makes its test."""

    assign: int | None = None
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)
    is_over_a_variable: bool = False
    turn: Live = field(init=False)  # At the end of one turn.


@dataclass(eq=False)
class Compound(Statement):
    """A `with`, a `try` or a `match`. Its piece is given a function that runs a block by number."""

    blocks: list[list[Statement]] = field(default_factory=list)
    final: int | None = None  # The block of `finally`.


class Body(NamedTuple):
    filename: str
    statements: list[Statement]
    variables: Names
    captured: Names  # By closures, which any statement may call.
