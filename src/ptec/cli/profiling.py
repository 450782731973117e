"""The tables of `ptec run --profile`."""

import re
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import takewhile

from ptec.notes import Origin
from ptec.pte.model import DelegateCall, KernelCall, Method, Tensor
from ptec.pte.text import printable
from ptec.runtime.profile import Timing
from ptec.runtime.session import Session

_ROWS = 15
_PRODUCT = re.compile("Fully Connected|onvolution|Matrix Multiply")
_UNKNOWN = "(not found in the source)"


def _name(method: Method, instruction: int) -> str:
    call = method.instructions[instruction]
    if isinstance(call, DelegateCall):
        return method.delegates[call.delegate].backend
    return call.operator if isinstance(call, KernelCall) else ""


def _signatures(method: Method) -> dict[int, tuple[object, ...]]:
    """What tells tensor instructions apart, whatever the bounds, guards and layout of memory."""
    signatures: dict[int, tuple[object, ...]] = {}
    for index, call in enumerate(method.instructions):
        if isinstance(call, KernelCall | DelegateCall):
            tensors = [value for arg in call.args if isinstance(value := method.values[arg], Tensor)]
            signatures[index] = (_name(method, index), *(len(tensor.sizes) for tensor in tensors))
    return signatures


def origins_in(method: Method, fresh: Method, origins: list[Origin]) -> dict[int, Origin]:
    """A file keeps no origins, so they are carried over from the matching instructions of a fresh compile."""
    ours, theirs = _signatures(method), _signatures(fresh)
    here, there = list(ours), list(theirs)
    matcher = SequenceMatcher(None, list(ours.values()), list(theirs.values()), autojunk=False)
    return {here[a + k]: origins[there[b + k]] for a, b, size in matcher.get_matching_blocks() for k in range(size)}


def recompiled_origins(session: Session, method: Method, source: str) -> dict[int, Origin]:
    from ptec.api.compiler import compile
    from ptec.checking.locating import options_like
    from ptec.cli import sources

    model = sources.load(source)
    program = compile(model.methods, **options_like(session, model, {}))
    for fresh in program._executable.methods:
        if fresh.name == method.name and program._notes:
            return origins_in(method, fresh, program._notes[fresh.name].origins)
    return {}


def _common_parent(modules: list[str]) -> str:
    levels = zip(*(module.split(".") for module in modules), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _shares(timing: Timing, origin: Origin | None) -> Iterator[tuple[str, int]]:
    """In a delegate, a product or convolution stands for itself and for the lighter operators that follow it."""
    if origin is None:
        yield _UNKNOWN, timing.time
        return
    modules = [product.module for product in origin.products] or [origin.module]
    if sum(bool(_PRODUCT.search(name)) for name, _ in timing.steps) != len(origin.products):
        yield _common_parent(modules), timing.time
        return
    seen = 0
    for name, time in timing.steps:
        seen += bool(_PRODUCT.search(name))
        yield modules[max(seen - 1, 0)], time
    yield modules[0], timing.time - sum(time for _, time in timing.steps)


def by_module(timings: list[Timing], origins: dict[int, Origin]) -> Counter[str]:
    times: Counter[str] = Counter()
    for timing in timings:
        for module, time in _shares(timing, origins.get(timing.instruction)):
            times[module or "(the model's own forward)"] += time
    return times


def by_kernel(timings: list[Timing], method: Method) -> Counter[str]:
    times: Counter[str] = Counter()
    for timing in timings:
        name = _name(method, timing.instruction)
        for step, time in timing.steps:
            times[f"{name}: {step}"] += time
        times[f"{name}: overhead" if timing.steps else name] += timing.time - sum(time for _, time in timing.steps)
    return times


def table(title: str, times: Counter[str]) -> str:
    rows, total = times.most_common(_ROWS), times.total()
    if len(times) > _ROWS:
        rows.append((f"({len(times) - _ROWS} others)", total - sum(time for _, time in rows)))
    lines = [f"  {time / 1e6:9.3f} ms  {time / max(total, 1):6.1%}  {printable(name)}" for name, time in rows]
    return "\n".join(["", f"{title}, {total / 1e6:.3f} ms in all:", *lines])
