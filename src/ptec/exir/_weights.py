"""Which weights leave the `.pte`, and for which `.ptd` files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ptec.exir._options import refuse
from ptec.frontend.graphs import input_nodes
from ptec.pte import external
from ptec.pte.model import Executable
from ptec.vendors.edge import lowered_modules

_DEFAULT_FILE = "_default_external_constant"


def _files_asked(program: ExportedProgram, external_constants: Any) -> Iterator[str | None]:
    """For each weight, its file. None is the `.pte`."""
    for spec, node in input_nodes(program):
        if spec.kind is InputKind.USER_INPUT or not node.users or "lifted_tensor" in node.name:
            continue
        if tag := node.meta.get("custom", {}).get("delegate_constant_tag"):
            yield tag
        elif callable(external_constants):
            yield external_constants(node)
        elif external_constants or spec.kind is InputKind.PARAMETER:
            yield _DEFAULT_FILE if external_constants else None


def weights_file(programs: Sequence[ExportedProgram], external_constants: Any) -> str | None:
    """The one file for the weights that no other vendor's backend has taken."""
    files = {file for program in programs for file in _files_asked(program, external_constants)}
    if len(files) > 1:
        refuse(
            "external_constants or delegate_constant_tag, with weights in several files "
            f"({', '.join(sorted(file or 'the .pte' for file in files))})",
            "it merges weights as it optimizes, so all must go to one",
        )
    return files.pop() if files else None


def _vendors_files(programs: Sequence[ExportedProgram]) -> dict[str, str | None]:
    """For each key of the other vendors' named data, the file that its backend chose."""
    stores = (module.named_data_store_output for program in programs for module in lowered_modules(program))
    files = (item for store in stores if store for item in [(None, store.pte_data), *store.external_data.items()])
    return {key: file for file, keys in files for key in keys}


def set_apart(
    executable: Executable, programs: Sequence[ExportedProgram], file: str | None
) -> tuple[Executable, dict[str, external.Weights]]:
    """The program without its external weights, and those by the name of their file."""
    chosen = _vendors_files(programs)
    executable, weights = external.split(executable) if file else (executable, {})
    weights |= {key: external.Weight(data) for key, data in executable.named_data.items()}
    files: dict[str | None, external.Weights] = defaultdict(dict)
    for key, weight in weights.items():
        files[chosen.get(key, file)][key] = weight
    kept = {key: weight.data for key, weight in files[None].items()}
    return replace(executable, named_data=kept), {name: own for name, own in files.items() if name}
