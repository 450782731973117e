"""A repair to stock's Vulkan backend, without which no model with an attention mask can be lowered on 1.4."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SERIALIZER = "executorch.backends.vulkan.serialization.vulkan_graph_serialize"
_STRING_OR_INFINITY = re.compile(r'("(?:\\.|[^"\\])*")|(-?)Infinity')


class _FlatcJson:
    """The json module, but for infinities, which flatc reads only as +inf and -inf."""

    def __getattr__(self, name: str) -> Any:
        return getattr(json, name)

    def dumps(self, *args: Any, **kwargs: Any) -> str:
        return _STRING_OR_INFINITY.sub(lambda m: m[1] or f"{m[2] or '+'}inf", json.dumps(*args, **kwargs))


@contextmanager
def writing_infinities() -> Iterator[None]:
    """The backend hands its graph to flatc as JSON. Does nothing unless that backend has been imported."""
    names = vars(sys.modules[_SERIALIZER]) if _SERIALIZER in sys.modules else {}
    original, names["json"] = names.get("json"), _FlatcJson()
    try:
        yield
    finally:
        names["json"] = original
