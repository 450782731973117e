"""One thread at a time.

Tracing replaces parts of PyTorch, of Python's builtins and of the logging and warning machinery, for the whole process.
Two threads would see each other's replacements, and put them back in the wrong order.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    """Held by whatever traces, patches global state or warns. It may be nested, and also works as a decorator."""
    with _LOCK:
        yield
