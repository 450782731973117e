"""Stock's names for its planning algorithms. Given to `MemoryPlanningPass`, each selects ptec's own planner."""

from collections.abc import Callable
from typing import Any

from ptec.exir import _forwarding

__all__ = ["MemoryPlanningAlgorithmSuite", "greedy", "naive"]

__getattr__ = _stock = _forwarding.attributes_of(__name__)


def greedy(*args: Any, **kwargs: Any) -> Any:
    """Called directly, on stock's tensor specs, it is stock's function."""
    return _stock("greedy")(*args, **kwargs)


def naive(*args: Any, **kwargs: Any) -> Any:
    """Called directly, on stock's tensor specs, it is stock's function."""
    return _stock("naive")(*args, **kwargs)


class MemoryPlanningAlgorithmSuite:
    """Several algorithms, of which the best plan is kept."""

    def __init__(self, algo_list: list[Callable[..., Any]] | None = None) -> None:
        self.algo_list = [greedy] if algo_list is None else algo_list
