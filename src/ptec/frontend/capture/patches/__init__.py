"""Every change that is made to PyTorch while it exports. All are entered under the lock of `exclusive`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ptec.frontend.capture.patches.constraints import proving_constraints
from ptec.frontend.capture.patches.least_squares import least_squares_shapes
from ptec.frontend.capture.patches.packed import packed_sequences
from ptec.frontend.capture.patches.recurrent import whole_recurrent_layers
from ptec.frontend.capture.patches.strides import free_strides
from ptec.frontend.capture.patches.tracing import quiet, whole_stacks

_FOR_EVERY_MODEL = (
    whole_recurrent_layers,
    packed_sequences,
    least_squares_shapes,
    proving_constraints,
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
