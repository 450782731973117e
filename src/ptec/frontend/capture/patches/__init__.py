"""Every change that is made to PyTorch while it exports. All are entered under the lock of `exclusive`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ptec.frontend.capture.patches.constraints import proving_constraints, settled_conditions
from ptec.frontend.capture.patches.covariance import traced_covariance
from ptec.frontend.capture.patches.guard_lines import noting_guard_lines
from ptec.frontend.capture.patches.least_squares import least_squares_shapes
from ptec.frontend.capture.patches.numpy_calls import numpy_as_torch
from ptec.frontend.capture.patches.packed import packed_sequences
from ptec.frontend.capture.patches.pools import dynamic_pools
from ptec.frontend.capture.patches.recurrent import whole_recurrent_layers
from ptec.frontend.capture.patches.size_values import sizes_as_values
from ptec.frontend.capture.patches.strides import free_strides
from ptec.frontend.capture.patches.tracing import quiet, whole_stacks

_FOR_EVERY_MODEL = (
    whole_recurrent_layers,
    packed_sequences,
    sizes_as_values,
    dynamic_pools,
    traced_covariance,
    numpy_as_torch,
    least_squares_shapes,
    proving_constraints,
    settled_conditions,
    noting_guard_lines,
    free_strides,
    whole_stacks,
    quiet,
)


@contextmanager
def patched() -> Iterator[None]:
    """Around all attempts at one model."""
    with ExitStack() as stack:
        for patch in _FOR_EVERY_MODEL:
            stack.enter_context(patch())
        yield
