"""Keeping PyTorch's questions about strides from limiting sizes.

To lay out its fake tensors, export asks whether a slice is the whole or a size is at least 2, and then demands the
example's answer of every call: `table[:, :n]` cannot reach the table's end. Our tensors have no strides.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest import mock

from torch import Tensor, _refs
from torch._prims_common import is_contiguous_or_false, make_contiguous_strides_for
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ptec.frontend.origins import is_users

# These find out how a tensor is laid out. None chooses a result's sizes, or checks an argument.
_ABOUT_STRIDES = frozenset({
    "_get_output_tensor_from_cache_entry", "are_strides_like_channels_last_or_false",
    "compute_elementwise_output_logical_to_physical_perm", "extract_tensor_metadata", "is_contiguous",
    "is_channels_last_contiguous_2d", "is_channels_last_contiguous_3d", "is_non_overlapping_and_dense_or_false",
    "meta_copy_",
})  # fmt: skip
_DEEPEST = 24


def _asks_about_strides(frame: FrameType | None) -> bool:
    for _ in range(_DEEPEST):
        if frame is None or is_users(frame.f_code.co_filename):
            break
        if frame.f_code.co_name in _ABOUT_STRIDES:
            return True
        frame = frame.f_back
    return False


@contextmanager
def free_strides() -> Iterator[None]:
    is_suppressed = ShapeEnv._suppress_guards_tls
    reshape_by_axes = _refs._reshape_view_helper_core_alg

    def suppresses() -> bool:
        return is_suppressed() or _asks_about_strides(sys._getframe(1))

    def reshape(x: Tensor, shape: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch matches old axes to new ones even where any shape is a view, and asks which sizes divide which."""
        if is_contiguous_or_false(x):
            return x.as_strided(shape, make_contiguous_strides_for(shape))
        return reshape_by_axes(x, shape, *args, **kwargs)

    with (
        mock.patch.object(ShapeEnv, "_suppress_guards_tls", staticmethod(suppresses)),
        mock.patch.object(_refs, "_reshape_view_helper_core_alg", reshape),
    ):
        yield
