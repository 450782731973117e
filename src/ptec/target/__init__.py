"""What each release of the ExecuTorch runtime can run: its kernels and their limits."""

from ptec.target.build import Target
from ptec.target.call import TensorLike
from ptec.target.kernel import Kernel, Parameter
from ptec.target.table import RELEASES, find

__all__ = ["RELEASES", "Kernel", "Parameter", "Target", "TensorLike", "find"]
