"""Sorting traced nodes into blocks, and keeping what tracing learns within a block from leaving it."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, track_tensor_tree
from torch.utils._sympy.numbers import int_oo

from ptec.frontend.capture.patches.facts import Scope, is_habit
from ptec.frontend.capture.rewriting.graph.blocks import Block, Check, Item
from ptec.frontend.capture.rewriting.graph.sizes import Point, Sizes, conjuncts
from ptec.frontend.capture.rewriting.stops import Refusal

_PLACE = re.compile(r"(.*?):(\d+)(?: \((.*)\))?")
NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Varying(NamedTuple):
    """A size that is not the same on every path."""

    least: int
    typical: int
    most: float = math.inf


class _Assumption(NamedTuple):
    scope: Scope
    condition: sympy.Basic
    checks: Block  # Where the facts go that were learnt under it.
    meta: dict[str, Any]
    example: Point  # As it was before.


def held(*values: Any) -> None:
    """The target of a node that only names other nodes."""


def given() -> None:
    """The target of a node for a tensor that a branch or loop gives, or that a loop's body takes."""


def _layout(tensor: torch.Tensor) -> str:
    return f"{tensor.shape}{tensor.stride()}"


class Recorder:
    def __init__(self, line: Callable[[], str]) -> None:
        self._line = line
        mode: Any = get_proxy_mode()
        self.tracer, self.fake_mode = mode.tracer, detect_fake_mode()
        assert self.fake_mode
        self.env: Any = self.fake_mode.shape_env
        self.sizes = Sizes(self.env)
        self.root = self.block = Block()
        self._sorted: fx.Node = self.tracer.graph._root  # Hooks may have run already.
        self._assumptions: list[_Assumption] = []

    @property
    def last_node(self) -> fx.Node:
        return self.tracer.graph._root.prev  # type: ignore[no-any-return]

    def nodes_after(self, node: fx.Node) -> Iterator[fx.Node]:
        while node is not self.last_node:
            node = node.next
            yield node

    def _sort(self) -> None:
        self.block.items += self.nodes_after(self._sorted)
        self._sorted = self.last_node

    def add(self, item: Item) -> None:
        self._sort()
        self.block.items.append(item)

    def hold(self, *values: Any) -> fx.Node:
        """A node whose arguments are the nodes of `values`, and whose meta says where the model is."""
        proxies = tuple(map(self.tracer.unwrap_proxy, values))
        node: fx.Node = self.tracer.create_proxy("call_function", held, proxies, {}).node
        if place := _PLACE.fullmatch(self._line()):  # Between two statements, no frame is at the line.
            node.meta["stack_trace"] = 'File "{}", line {}, in forward\n    {}'.format(*place.groups(""))
        return node

    def nodes_of(self, values: Sequence[Any]) -> list[Any]:
        return list(self.hold(*values).args)

    def symbols(self) -> set[sympy.Symbol]:
        return set(self.env.var_to_range)

    def _new_size(self, size: Varying) -> torch.SymInt:
        made: torch.SymInt = self.env.create_unbacked_symint()
        self.bound(made, size.least, size.most)
        self.env.size_like.add(made.node.expr)
        self.sizes.typical[made.node.expr] = sympy.Integer(size.typical)
        return made

    def bound(self, number: torch.SymInt, least: int, most: float = math.inf) -> None:
        """For a fact that holds by construction, and so needs no check."""
        self.env.constrain_symbol_range(number.node.expr, least, int_oo if math.isinf(most) else int(most))

    def new_tensor(self, dtype: torch.dtype, sizes: Sequence[Any]) -> torch.Tensor:
        """One that no operator makes. `last_node` then stands for it."""
        with disable_proxy_modes_tracing():
            tensor = torch.empty([self._new_size(n) if isinstance(n, Varying) else n for n in sizes], dtype=dtype)
        proxy = self.tracer.create_proxy("call_function", given, (), {})
        track_tensor_tree(tensor, proxy, constant=None, tracer=self.tracer)
        return tensor

    @property
    def assumed(self) -> list[sympy.Basic]:
        return [assumption.condition for assumption in self._assumptions]

    def example_where(self, condition: sympy.Basic) -> Point | None:
        return self.sizes.example_where(condition, self.assumed)

    def assume(self, condition: sympy.Basic = sympy.true) -> None:
        """Until the block ends. What tracing learns from then on of older sizes is checked here, and then forgotten."""
        condition = self.env.replace(condition)
        example, meta = dict(self.env.backed_var_to_val), self.hold().meta
        self.add(checks := Block())
        wanted = self.example_where(condition)
        scope = Scope(self.env)
        self._assumptions.append(_Assumption(scope, condition, checks, meta, example))
        if wanted is not None:
            self.sizes.use_example(wanted)
            for part in conjuncts(condition):
                self._grant(part)
        scope.take_records()

    def _grant(self, fact: sympy.Basic) -> None:
        if self.env._maybe_evaluate_static(fact.xreplace(self.env.backed_var_to_val)) is sympy.false:
            return  # PyTorch would narrow a size to a range that its example is not in.
        plain = self.env._maybe_evaluate_static(fact, unbacked_only=True)
        if plain is None or not self.sizes.is_of_inputs(plain) or self.sizes.typically(plain) is sympy.true:
            self.env.guard_or_defer_runtime_assert(fact, "assumed")

    def guessed(self, condition: sympy.Basic) -> bool | None:
        """The answer for typical sizes, which calls are then checked to share. None if it is not about sizes."""
        if not self.sizes.is_of_sizes(condition):
            return None
        answer = bool(self.sizes.typically(condition))
        fact = condition if answer else sympy.Not(condition)
        if not self.sizes.holds_from_two(fact):
            self.env.guard_or_defer_runtime_assert(fact, "guessed")
        return answer

    def _retract(self, count: int) -> list[Check]:
        """Ends all but the first `count` assumptions, and gives the checks that they leave."""
        made = []
        while len(self._assumptions) > count:
            scope, _, checks, meta, example = self._assumptions.pop()
            facts = [fact for fact in scope.close() if not is_habit(fact, self.env)]
            checks.items += (new := [Check(fact, "", meta) for fact in facts])
            made += new
            self.sizes.use_example(example)
        return made

    def finish(self) -> None:
        """What every call needs of the inputs' sizes is left to export, which holds it against their ranges."""
        self.hold()  # Export drops some dead nodes, and what follows is found from this one.
        self._sort()
        for check in self._retract(0):
            if isinstance(check.condition, sympy.Basic) and self.sizes.is_of_inputs(check.condition):
                self.env.guard_or_defer_runtime_assert(check.condition, check.message)

    def whole(self) -> Block:
        """Once export has ended its graph, with what hooks did after the model returned."""
        self.root.items += [node for node in self.nodes_after(self._sorted) if node.op != "output"]
        return self.root

    def forget_values(self) -> None:
        """PyTorch remembers the symbol that `item` or `nonzero` gave for a tensor, and would give it again."""
        assert self.fake_mode
        self.fake_mode.epoch += 1

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self._sort()
        outer, self.block = self.block, block
        count = len(self._assumptions)
        # An operator that returns its operand becomes the node of that tensor, which may outlive the block.
        tracked = list(self.tracer.tensor_tracker.items())
        try:
            yield
        finally:
            self._sort()
            self.block = outer
            self._retract(count)
            self.forget_values()
            moved = [(tensor, slot) for tensor, slot in tracked if self.tracer.tensor_tracker[tensor] is not slot]
            for tensor, slot in moved:
                self.tracer.tensor_tracker[tensor] = slot
        if any(_layout(tensor) != _layout(slot.proxy.node.meta["val"]) for tensor, slot in moved):
            raise Refusal(
                f"At {self._line()}: a tensor's shape is changed in place, under a condition or in a loop. "
                "Assign the result instead, as in x = x.unsqueeze(0)."
            )
