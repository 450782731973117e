"""Keeping Python's collector from searching all of torch's objects, again and again, while a graph is rewritten."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """One full search takes as long as lowering a mid-sized model. Erased nodes are small, and can wait."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
