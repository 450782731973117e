"""One call of a model, as its layers with state see it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ptec.hf.state.storage import Cache

CURRENT: ContextVar["Step | None"] = ContextVar("step", default=None)
_OUT_OF_TURN = "start_pos must be 0 or where the last call ended, since recurrent state cannot go back or skip ahead"


def bounded(size: Tensor, most: int) -> Any:
    number = size.item()
    torch._check(number >= 1)
    torch._check(number <= most)
    return number


class Step:
    """On `length` tokens from the position `start`."""

    def __init__(self, cache: Cache, start: Tensor, length: int) -> None:
        self.cache, self.start, self.end = cache, start, start + length
        self.positions = torch.arange(length) + start
        self.shared: dict[Any, Any] = {}  # What one layer has worked out, and another may use.
        self._uses: Counter[str] = Counter()
        torch._check(start.item() >= 0)
        self.filled = bounded(self.end, cache.max_length)

    def next_name(self, kind: str) -> str:
        """Layers are told apart by their order, so one that runs twice has two states."""
        self._uses[kind] += 1
        return f"{kind}_{self._uses[kind] - 1}"

    def resumed(self, state: Tensor) -> Tensor:
        """A state that sums up the text so far. It holds at one position only, so a call from another is refused."""
        if self.next_name("resumed") == "resumed_0":
            reached = self.cache.buffer("reached", 1, dtype="int64")
            torch._assert_async(((self.start == 0) | (self.start == reached)).all(), _OUT_OF_TURN)
            reached.copy_(self.end)
        result: Tensor = torch.ops.ptec.resume(state, self.start)
        return result

    def mixed(self, result: Tensor, axis: int) -> Tensor:
        """Each layer with state passes its result through here, and says which axis has the tokens."""
        return result

    @contextmanager
    def running(self) -> Iterator[None]:
        """Not every model hands its keyword arguments down to its layers, so they find the step here."""
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)


class Probe(Step):
    """Cuts each known path from the first token to the others, and marks that token with NaN to show any other path."""

    def mixed(self, result: Tensor, axis: int) -> Tensor:
        marked = torch.ones_like(result)
        if result.shape[axis] > 1:  # A layer may give only the last token's result.
            marked.select(axis, 0).fill_(torch.nan)
        return marked
