"""Thresholds so low that small graphs take the paths that are meant for large tensors."""

from contextlib import ExitStack, contextmanager
from unittest import mock

_SMALL = {
    "ptec.backends.attention": {"_CACHED_BYTES": 256, "_BLOCKED_BYTES": 128, "_LEAST_QUERIES": 2},
    "ptec.backends.blocks": {"_WIDE_BYTES": 64, "_BLOCK_BYTES": 64, "_ROW_STEP": 2},
    "ptec.passes.summation": {"_LONGEST": 16, "_RUN": 4},
    "ptec.passes.writes": {"_WORTHWHILE_BYTES": 1},
}


@contextmanager
def small_tiles():
    with ExitStack() as patches:
        for module, constants in _SMALL.items():
            patches.enter_context(mock.patch.multiple(module, **constants))
        yield
