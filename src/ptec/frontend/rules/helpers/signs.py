"""Singular vectors and eigenvectors are fixed only up to sign, and ours need not have LAPACK's."""

import operator

from torch import fx

from ptec.errors import PtecError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.messages import warn

_FIX = "To fix the signs, multiply each vector by the sign of one of its entries, as in `v * v[..., :1, :].sign()`."


def readers_of(b: Importer, *places: int) -> list[fx.Node]:
    """The nodes that read these results of the call being lowered."""
    users = b.recorded.node.users if b.recorded.node else ()
    picks = [user for user in users if user.target is operator.getitem and user.args[1] in places]
    return [reader for pick in picks for reader in pick.users if "_assert" not in str(reader.target)]


def _is_methods_output(node: fx.Node) -> bool:
    """The body of a branch or of `no_grad` has an output too, but only the program's own graph has this note."""
    module = node.graph.owning_module
    return node.op == "output" and module is not None and "inline_constraints" in module.meta


def mind_signs(b: Importer, vectors: str, *places: int) -> None:
    """Refuses vectors that are returned as they are, which would differ from eager's. Warns of any other use."""
    readers = readers_of(b, *places)
    if any(map(_is_methods_output, readers)):
        # Not an UnsupportedError, after which PyTorch's decomposition would be tried.
        raise PtecError(f"The model returns the {vectors} found {b.origin}, whose signs would not be eager's. {_FIX}")
    if readers:
        warn(
            f"The {vectors} found {b.origin} may have other signs than eager's, and another basis where values "
            f"repeat. A result that does not depend on those, such as `u @ vh`, is the same. {_FIX}"
        )
