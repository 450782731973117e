"""Running an exported graph to see which sides it takes, and giving up on a loop that does not end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from ptec.checking.sides import COND, WHILE, Side, Way, has_count
from ptec.frontend.graphs import all_nodes


class Endless(Exception):
    pass


@dataclass
class Trail:
    """What one call did. A step is one node's work."""

    most_steps: float = math.inf
    trusts_counts: bool = True  # Steps are then limited only in a loop that has no count.
    steps: int = 0
    sides: set[Side] = field(default_factory=set)


class Follower(fx.Interpreter):
    def __init__(self, trail: Trail, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._trail, self.extra_traceback = trail, False

    def run_node(self, n: fx.Node) -> Any:
        self._trail.steps += 1
        if n.target is COND:
            return self._branch(n, *self.fetch_args_kwargs_from_env(n)[0])
        if n.target is WHILE:
            return self._loop(n, *self.fetch_args_kwargs_from_env(n)[0])
        result = super().run_node(n)
        # A body is given to its operator as a function, so that `no_grad`, `map` and `scan` hide no branch.
        is_followed = isinstance(result, fx.GraphModule) and (
            any(user.target in (COND, WHILE) for user in n.users)
            or any(node.target in (COND, WHILE) for node in all_nodes(result))
        )
        return _Body(Follower(self._trail, result)) if is_followed else result

    def _branch(self, node: fx.Node, condition: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
        self._trail.sides.add(Side(node, Way.TRUE if condition else Way.FALSE))
        return (then if condition else otherwise)(*operands)

    def _loop(self, node: fx.Node, test: Any, body: Any, carried: Sequence[Any], operands: Sequence[Any]) -> Any:
        trail, turns = self._trail, 0
        count = int(operands[0]) if has_count(node) else None
        is_trusted = count is not None and trail.trusts_counts
        last_step = trail.steps + trail.most_steps if trail.trusts_counts else trail.most_steps
        while test(*carried, *operands):
            if trail.steps > last_step and not is_trusted:
                raise Endless(f"a loop has not ended after {turns:,} turns")
            trail.sides.add(Side(node, Way.TURN))
            carried, turns = body(*carried, *operands), turns + 1
        if count is not None and turns:
            trail.sides.add(Side(node, Way.EARLY if turns < count else Way.LATE))
        return tuple(carried)


@dataclass
class _Body:
    follower: Follower

    def __call__(self, *operands: Any) -> Any:
        return self.follower.run(*operands, enable_io_processing=False)
