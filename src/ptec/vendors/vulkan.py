"""Repairs to stock's Vulkan backend. Each does nothing unless that backend has been imported."""

import functools
import json
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch

from ptec.vendors import vulkan_runtime

_SERIALIZER = "executorch.backends.vulkan.serialization.vulkan_graph_serialize"
_PATTERNS = "executorch.backends.vulkan.patterns.pattern_registry"
_STRING_OR_INFINITY = re.compile(r'("(?:\\.|[^"\\])*")|(-?)Infinity')


class _FlatcJson:
    """The json module, but for infinities, which flatc reads only as +inf and -inf."""

    def __getattr__(self, name: str) -> Any:
        return getattr(json, name)

    def dumps(self, *args: Any, **kwargs: Any) -> str:
        return _STRING_OR_INFINITY.sub(lambda m: m[1] or f"{m[2] or '+'}inf", json.dumps(*args, **kwargs))


def _patterns() -> dict[str, Any]:
    return sys.modules[_PATTERNS].fusable_patterns if _PATTERNS in sys.modules else {}


def _is_missing(fusion: str, release: str) -> bool:
    """Stock names a fusion after the operator that it makes, if that is a single one."""
    makes_its_namesake = hasattr(torch.ops.et_vk, fusion)
    return makes_its_namesake and f"et_vk.{fusion}.default" not in vulkan_runtime.operators(release)


def fusing_for(release: str) -> AbstractContextManager[Any]:
    """Stock fuses for the runtime of its own release, and the app's may be older."""
    patterns = _patterns()
    runnable = {name: pattern for name, pattern in patterns.items() if not _is_missing(name, release)}
    return mock.patch.dict(patterns, runnable, clear=True)


def reuse_patterns() -> None:
    """Stock exports its patterns for fusion anew for each partition, which takes seconds: its own cache is bypassed."""
    for pattern in _patterns().values():
        if pattern.get_graphs_fn and not hasattr(pattern.get_graphs_fn, "cache_info"):
            pattern.get_graphs_fn = functools.cache(pattern.get_graphs_fn)


def writing_infinities() -> AbstractContextManager[Any]:
    """The backend hands its graph to flatc as JSON, which on 1.4 fails for any model with an attention mask."""
    if _SERIALIZER not in sys.modules:
        return nullcontext()
    return mock.patch.object(sys.modules[_SERIALIZER], "json", _FlatcJson(), create=True)
