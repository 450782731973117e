"""Switching on XNNPACK's weight cache in the Python wheel, which binds no backend options, and misleading it."""

import ctypes
import sys
from contextlib import contextmanager
from functools import cache
from unittest import mock

from executorch.extension.pybindings import portable_lib

# executorch::runtime::set_option(const char* backend, Span<BackendOption> options)
_SET_OPTION = "_ZN10executorch7runtime10set_optionEPKcNS0_4SpanINS0_13BackendOptionEEE"


class _BoolOption(ctypes.Structure):
    """A BackendOption. The zeros after the value include the index of the variant, in which bool comes first."""

    _fields_ = (("key", ctypes.c_char * 64), ("value", ctypes.c_bool), ("rest", ctypes.c_char * 259))


@cache
def _set_option():
    extension = sys.modules[portable_lib._load_program.__module__]  # Its name depends on the release.
    function = ctypes.CDLL(extension.__file__)[_SET_OPTION]
    function.argtypes = ctypes.c_char_p, ctypes.POINTER(_BoolOption), ctypes.c_size_t
    return function


def _switch(on):
    assert _set_option()(b"XnnpackBackend", _BoolOption(b"weight_cache_enabled", on), 1) == 0


@contextmanager
def weight_cache():
    """The methods that are loaded meanwhile use the cache for as long as they live."""
    _switch(True)
    try:
        yield
    finally:
        _switch(False)


def sharing_bytes():
    """Makes the writers store equal bytes once, whatever their names."""
    return mock.patch("ptec.pte.weight_cache.separated", dict)
