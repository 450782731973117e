"""`vmap` and autocast, which export records as switches that change what the operators between them mean."""

import warnings
from contextlib import suppress

from torch import fx
from torch.export import ExportedProgram

from ptec.frontend.capture.patches.bodies import local_assumptions
from ptec.frontend.capture.patches.recurrent import whole_recurrent_layers
from ptec.frontend.capture.patches.tracing import quiet
from ptec.frontend.graphs import all_nodes


def _is_switch(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return name == "_vmap_increment_nesting" or (name == "wrap_with_autocast" and bool(node.args[2]))


def applied(program: ExportedProgram) -> ExportedProgram:
    """The program in plain operators. Only tracing it again gives those, so that is done only if it has a switch."""
    if any(map(_is_switch, all_nodes(program.graph_module))):
        # If PyTorch fails, in whatever way, the import refuses the switch and names its line.
        with (
            suppress(Exception),
            whole_recurrent_layers(),
            local_assumptions(is_strict=True),
            quiet(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            plain: ExportedProgram = program.run_decompositions({})
            plain._guards_code = program._guards_code
            plain._range_constraints = plain.range_constraints | program.range_constraints
            return plain
    return program
