"""From lowered IR to the runtime's instructions, with a place in memory for every tensor."""

from ptec.emit.options import EmitOptions
from ptec.emit.program import emit

__all__ = ["EmitOptions", "emit"]
