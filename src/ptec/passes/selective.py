"""What to do when a selective build lacks the kernels that would give eager's very result."""

import warnings

from ptec.errors import PtecWarning
from ptec.ir import Node
from ptec.target import Target


def can_be_exact(target: Target, node: Node, *kernels: str) -> bool:
    """Whether the target has these ATen kernels. If not, the user is warned that the node stays as it is."""
    missing = [f"aten::{name}" for name in kernels if not target.kernel(f"aten::{name}")]
    if missing:
        warnings.warn(
            f"The {node.op} {node.origin} may differ from eager in its last bits, or on infinities and NaN, and this "
            f"model can show that. Add {', '.join(missing)} to the target's operators.",
            PtecWarning,
            stacklevel=2,
        )
    return not missing
