"""ptec's own backends."""

from collections.abc import Iterable

from ptec.backends.backend import Backend
from ptec.backends.portable import PORTABLE
from ptec.backends.xnnpack import XNNPACK

BACKENDS = {backend.name: backend for backend in (XNNPACK, PORTABLE)}


def backend_that_calls(delegates: Iterable[str]) -> Backend:
    """The one that made a file with these delegates."""
    called = set(delegates)
    return next((backend for backend in BACKENDS.values() if backend.delegate in called), PORTABLE)
