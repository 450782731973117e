"""What each release of the Vulkan runtime takes. It aborts the app on anything else."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ptec.errors import UnsupportedError
from ptec.target import RELEASES

BACKEND = "VulkanBackend"

_FIRST_WITH_INTEGERS = "1.5"
# Places in the vtables of the blob's graph, and of one call in it.
_CHAIN, _INPUTS, _OUTPUTS = 6, 10, 12
_NAME = 6


def _has(release: str, since: str) -> bool:
    return RELEASES.index(release) >= RELEASES.index(since)


@cache
def operators(release: str) -> frozenset[str]:
    names, since = set(), RELEASES[0]
    for line in Path(__file__).with_name("vulkan_operators.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            since = line.strip("[]")
        elif not line.startswith("#") and _has(release, since):
            names.add(line)
    return frozenset(names)


def passes_integers(release: str) -> bool:
    """Whether a delegate's arguments and results may be integers, as well as tensors."""
    return _has(release, _FIRST_WITH_INTEGERS)


class Outline(NamedTuple):
    operators: set[str]
    inputs: int
    outputs: int


def outline(blob: bytes) -> Outline:
    from executorch.backends.vulkan.serialization.vulkan_graph_serialize import extract_vk_flatbuffer
    from flatbuffers.table import Table  # type: ignore[import-untyped]

    data = extract_vk_flatbuffer(blob)
    graph = Table(data, int.from_bytes(data[:4], "little"))

    def length(field: int) -> int:
        return int(graph.VectorLen(graph.Offset(field))) if graph.Offset(field) else 0

    places = (graph.Vector(graph.Offset(_CHAIN)) + 4 * at for at in range(length(_CHAIN)))
    calls = (Table(data, graph.Indirect(place)) for place in places)
    names = {call.String(call.Pos + call.Offset(_NAME)).decode() for call in calls}
    return Outline(names, length(_INPUTS), length(_OUTPUTS))


def require_runnable(lowered: Any, release: str) -> None:
    """Stock fuses and removes operators after partitioning, so only the blob shows what the runtime will be asked."""
    found, signature = outline(lowered.processed_bytes), lowered.original_module.graph_signature
    advice = "Keep that part of the model from Vulkan with the partitioner's operator_blocklist."
    if lacking := sorted(found.operators - operators(release)):
        raise UnsupportedError(f"The Vulkan runtime of ExecuTorch {release} has no {', '.join(lacking)}. {advice}")
    passed = len(signature.user_inputs), len(signature.user_outputs)
    if (found.inputs, found.outputs) != passed:
        raise UnsupportedError(
            f"Stock made a Vulkan delegate with {found.inputs} inputs and {found.outputs} outputs for a call with "
            f"{passed[0]} and {passed[1]}. It holds {', '.join(sorted(found.operators))}. {advice}"
        )
