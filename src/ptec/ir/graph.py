"""Values, nodes, blocks and functions, and the few methods that edit them."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import lru_cache
from typing import Any, Generic, NamedTuple, Protocol

from typing_extensions import TypeVar

from ptec.dtypes import DType
from ptec.notes import Fallback, Origin
from ptec.shapes import Dim, Expr, Scalar, Shape, lower, product, symbols_in, upper

# The axes of a tensor of the runtime, as they lie in memory from the outermost. None is row-major.
DimOrder = tuple[int, ...] | None


@lru_cache(maxsize=1024)
def _bounds(shape: Shape) -> tuple[int, ...]:
    return tuple(max(0, min(upper(dim), sys.maxsize)) for dim in shape)


class TensorType(NamedTuple):
    """Every tensor is dense and row-major. Other layouts are explicit permutations."""

    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    @property
    def bounds(self) -> tuple[int, ...]:
        return _bounds(self.shape)

    @property
    def max_bytes(self) -> int:
        return math.prod(self.bounds) * self.dtype.itemsize


class Trait(Flag):
    NONE = 0
    EFFECT = auto()  # Kept even when nothing uses its results.
    UNIQUE = auto()  # Two such nodes differ even when their operands are the same.
    ELEMENTWISE = auto()  # Its operands broadcast, and each element is computed by itself.
    MOVES = auto()  # It only rearranges the elements of its one operand.
    QUANTIZED = auto()  # It makes or reads codes.


class Attributes(Protocol):
    """A named tuple of hashable values. Each operation declares its own."""

    def __iter__(self) -> Iterator[object]: ...

    def _asdict(self) -> dict[str, Any]: ...


class NoAttributes(NamedTuple):
    pass


Attrs_co = TypeVar("Attrs_co", bound=Attributes, default=Attributes, covariant=True)
Attrs = TypeVar("Attrs", bound=Attributes)


@dataclass(frozen=True, eq=False)
class Op(Generic[Attrs_co]):
    """An operation. `infer` and `evaluate` take a node's operands, then its attributes by keyword."""

    name: str
    attributes: Callable[..., Attrs_co]
    infer: Callable[..., Any] | None = None  # From Values to a TensorType, or a list of them.
    evaluate: Callable[..., Any] | None = None  # From torch tensors to a tensor, or a sequence of them.
    traits: Trait = Trait.NONE
    fault: Callable[[Any], str | None] | None = None  # For the verifier: what is wrong with a node, if anything.

    def __repr__(self) -> str:
        return self.name


class Value:
    """A tensor: the result of a node, a parameter of a block, or a constant, which is visible everywhere."""

    __slots__ = ("node", "type", "users", "weight")

    def __init__(self, type: TensorType, node: Node | None = None, weight: Any = None) -> None:
        self.type = type
        self.node = node
        self.weight = weight  # A constant's `ops.Weight`.
        self.users: dict[Node, None] = {}  # An ordered set, so that every compile runs alike.

    def __repr__(self) -> str:
        return f"<{self.op or self.weight or 'parameter'}: {self.type}>"

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def numel(self) -> Dim:
        count: Dim = product(self.type.shape)
        return count

    @property
    def is_constant(self) -> bool:
        return self.weight is not None

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    def made_by(self, *ops: Op[Attrs]) -> Node[Attrs] | None:
        """The producer, if it is one of `ops`."""
        return self.node.matching(*ops) if self.node else None

    @property
    def only_user(self) -> Node | None:
        return next(iter(self.users)) if len(self.users) == 1 else None

    def replace_with(self, other: Value) -> None:
        for user in list(self.users):
            user.set_inputs([other if value is self else value for value in user.inputs])


class Node(Generic[Attrs_co]):
    """One use of an operation.

    `binds` lists the symbols that get their value here; for a loop, they hold inside its body only.
    """

    __slots__ = ("attrs", "binds", "block", "inputs", "next", "op", "origin", "outputs", "previous", "regions")

    def __init__(
        self,
        op: Op[Attrs_co],
        inputs: Sequence[Value],
        types: Iterable[TensorType],
        attrs: Attrs_co,
        origin: Origin | None = None,
    ) -> None:
        self.op = op
        self.attrs = attrs
        self.origin = origin or Origin()
        self.outputs = tuple(Value(type, self) for type in types)
        self.regions: tuple[Block, ...] = ()
        self.binds: tuple[Expr, ...] = ()
        self.block: Block | None = None
        self.previous: Node = self
        self.next: Node = self
        self.inputs: tuple[Value, ...] = ()
        self.set_inputs(inputs)

    def matching(self, *ops: Op[Attrs]) -> Node[Attrs] | None:
        """This node with the type of its attributes known, if it is one of `ops`."""
        return self if self.op in ops else None  # type: ignore[return-value]

    @property
    def output(self) -> Value:
        [value] = self.outputs
        return value

    @property
    def has_effect(self) -> bool:
        return Trait.EFFECT in self.op.traits

    def set_inputs(self, inputs: Sequence[Value]) -> None:
        for value in self.inputs:
            value.users.pop(self, None)
        self.inputs = tuple(inputs)
        for value in self.inputs:
            value.users[self] = None

    def move_before(self, anchor: Node) -> None:
        self._unlink()
        self.block, self.previous, self.next = anchor.block, anchor.previous, anchor
        anchor.previous.next = self
        anchor.previous = self

    def _unlink(self) -> None:
        # `next` is left as it is, so that an iterator standing on this node can go on.
        if self.block is not None:
            self.previous.next, self.next.previous = self.next, self.previous
            self.block = None

    def erase(self) -> None:
        for node in self.nested():
            node.set_inputs(())
        self._unlink()

    def nested(self) -> Iterator[Node]:
        """This node and all those in its regions, their ends included."""
        yield self
        for region in self.regions:
            for node in (*region, region.end):
                yield from node.nested()

    def reads(self) -> Sequence[Value]:
        """Its operands, and the outer values that its regions use."""
        if not self.regions:
            return self.inputs
        nodes = list(self.nested())
        inner = {value for node in nodes for value in node.outputs}
        inner.update(value for node in nodes for region in node.regions for value in region.parameters)
        return list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in inner))

    def mentions(self) -> frozenset[Expr]:
        """The symbols whose values it needs from elsewhere."""
        nodes = list(self.nested())
        used = symbols_in((*node.attrs, *(value.shape for value in node.outputs)) for node in nodes)
        return used.difference(*(node.binds for node in nodes))


class Yield(NamedTuple):
    scalars: tuple[Scalar | str | None, ...] = ()  # Those among a method's outputs, whose symbols must stay bound.


YIELD = Op("yield", Yield, traits=Trait.EFFECT)


class Block:
    """A sequence of nodes, ended by one that holds the results. The current node may be erased while iterating."""

    def __init__(self, parameters: Iterable[TensorType] = ()) -> None:
        self.parameters = [Value(type) for type in parameters]
        self.end: Node = Node(YIELD, (), (), Yield())
        self.end.block = self

    def __iter__(self) -> Iterator[Node]:
        node = self.end.next
        while node is not self.end:
            if node.block is self:
                yield node
            node = node.next

    @property
    def results(self) -> tuple[Value, ...]:
        return self.end.inputs

    def walk(self) -> Iterator[Node]:
        """Every node, with those of a region after their owner."""
        for node in self:
            yield node
            for region in node.regions:
                yield from region.walk()

    def blocks(self) -> list[Block]:
        return [self, *(region for node in self.walk() for region in node.regions)]


@dataclass(eq=False)
class State:
    """A tensor that lasts from call to call, and that the methods of a program share by name."""

    name: str
    type: TensorType
    initial: Any  # A Weight.
    is_special: bool = False  # Some method may leave an infinity or a NaN in it.


@dataclass(eq=False)
class Input:
    """An argument of a method: a tensor, or a literal that every call must repeat."""

    name: str
    value: Value | bool | int | float | str | None
    # The value holds the axes in this order, which is how they lie in the caller's memory.
    dim_order: tuple[int, ...] | None = None

    @property
    def shape(self) -> Shape:
        """The shape as the caller sees it."""
        assert isinstance(self.value, Value)
        order = self.dim_order or range(self.value.rank)
        return tuple(self.value.shape[order.index(axis)] for axis in range(self.value.rank))


class Output(NamedTuple):
    """A result of a method: the body's result of that index, or else a scalar or a literal."""

    index: int | None  # type: ignore[assignment]
    literal: Scalar | str | None = None
    dim_order: DimOrder = None  # As for an Input.


@dataclass(eq=False)
class Function:
    """A method. Its body's parameters are the tensor inputs and the states, as they are on entry."""

    name: str
    body: Block = field(default_factory=Block)
    inputs: list[Input] = field(default_factory=list)
    states: dict[Value, State] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    # Parameters that are overwritten on return, each with the index of the result that it takes.
    updates: dict[Value, int] = field(default_factory=dict)
    input_tree: str = ""
    output_tree: str = ""
    nonzero: set[Dim] = field(default_factory=set)  # Sizes whose range has 0, but which a guard keeps from it.
    symbol_count: int = 0
    fallbacks: list[Fallback] = field(default_factory=list)  # What the backend left outside its delegates, and why.

    def may_be_zero(self, size: Dim) -> bool:
        return lower(size) <= 0 and size not in self.nonzero

    def symbol_name(self, stem: str) -> str:
        self.symbol_count += 1
        return f"{stem}#{self.symbol_count}"
