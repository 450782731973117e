"""From PyTorch to the IR: exporting a module, loading a `.pt2`, and importing the exported graph."""

from ptec.frontend import program
from ptec.frontend.capture import export, load_exported, warn_if_traced_in_training
from ptec.frontend.dims import Bounds
from ptec.frontend.exclusive import exclusive

import_program = exclusive()(program.import_program)

__all__ = ["Bounds", "exclusive", "export", "import_program", "load_exported", "warn_if_traced_in_training"]
