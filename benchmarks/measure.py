"""Timing calls in turns, and finding the memory that one takes. Linux only."""

import ctypes
import multiprocessing
import re
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_SETTLING_SECONDS = 0.02  # A thread pool spins for a while after its work, which would slow the next engine.


def isolated(job: Callable[..., _Result], *arguments: Any) -> _Result:
    """Runs `job` in a new process, so that nothing is warm or already allocated."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def forked(imports: list[str], job: Callable[..., _Result], *arguments: Any) -> _Result:
    """The same, in a copy of a process that has done those imports and nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(imports)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(job, *arguments).result()


def cpu_seconds() -> float:
    """Of this process and of those it has waited for, such as the flatc that stock runs."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def interleaved(
    calls: Mapping[str, Callable[[], object]],
    threads: int = 1,
    seconds: float = 3,
    pick: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """The milliseconds of each call, taking turns: CPU time on one thread, and wall time on more."""
    clock = time.process_time if threads == 1 else time.perf_counter
    samples: dict[str, list[float]] = {name: [] for name in calls}
    rounds, deadline = 0, clock() + seconds
    while rounds < 6 or clock() < deadline:
        rounds += 1
        for name, call in calls.items():
            time.sleep(_SETTLING_SECONDS * (threads > 1))
            start = clock()
            call()
            samples[name].append(clock() - start)
    return {name: 1e3 * pick(times[1:]) for name, times in samples.items()}


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def added_bytes(call: Callable[[], object]) -> int:
    """How far the call raises the resident set at its peak."""
    ctypes.CDLL(None).malloc_trim(0)  # Or the call reuses freed pages, and they go uncounted.
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    call()
    return _status_bytes("VmHWM") - before


def added_heap_bytes(call: Callable[[], object]) -> int:
    """The same, without the pages of code and of mapped weights that it is the first to touch."""
    mapped = _status_bytes("RssFile")
    return added_bytes(call) - (_status_bytes("RssFile") - mapped)
