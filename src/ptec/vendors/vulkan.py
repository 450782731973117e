"""Repairs to stock's Vulkan backend. Each does nothing unless that backend has been imported."""

import functools
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SERIALIZER = "executorch.backends.vulkan.serialization.vulkan_graph_serialize"
_PATTERNS = "executorch.backends.vulkan.patterns.pattern_registry"
_STRING_OR_INFINITY = re.compile(r'("(?:\\.|[^"\\])*")|(-?)Infinity')


class _FlatcJson:
    """The json module, but for infinities, which flatc reads only as +inf and -inf."""

    def __getattr__(self, name: str) -> Any:
        return getattr(json, name)

    def dumps(self, *args: Any, **kwargs: Any) -> str:
        return _STRING_OR_INFINITY.sub(lambda m: m[1] or f"{m[2] or '+'}inf", json.dumps(*args, **kwargs))


def reuse_patterns() -> None:
    """Stock exports its patterns for fusion anew for each partition, which takes seconds: its own cache is bypassed."""
    patterns = sys.modules[_PATTERNS].fusable_patterns if _PATTERNS in sys.modules else {}
    for pattern in patterns.values():
        if pattern.get_graphs_fn and not hasattr(pattern.get_graphs_fn, "cache_info"):
            pattern.get_graphs_fn = functools.cache(pattern.get_graphs_fn)


@contextmanager
def writing_infinities() -> Iterator[None]:
    """The backend hands its graph to flatc as JSON, which on 1.4 fails for any model with an attention mask."""
    names = vars(sys.modules[_SERIALIZER]) if _SERIALIZER in sys.modules else {}
    original, names["json"] = names.get("json"), _FlatcJson()
    try:
        yield
    finally:
        names["json"] = original
