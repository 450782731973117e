"""From PyTorch to the IR: exporting a module, loading a `.pt2`, and importing the exported graph."""

from ptec.frontend import program
from ptec.frontend.capture.exporting import export
from ptec.frontend.capture.saved import load_exported
from ptec.frontend.capture.training import warn_if_traced_in_training
from ptec.frontend.exclusive import exclusive
from ptec.frontend.importer.dims import Bounds

import_program = exclusive()(program.import_program)

__all__ = ["Bounds", "exclusive", "export", "import_program", "load_exported", "warn_if_traced_in_training"]
