"""From PyTorch to the IR: exporting a module, loading a `.pt2`, and importing the exported graph."""

from ptec.frontend.capture import export, load_exported, warn_if_traced_in_training
from ptec.frontend.dims import Bounds
from ptec.frontend.program import import_program

__all__ = ["Bounds", "export", "import_program", "load_exported", "warn_if_traced_in_training"]
