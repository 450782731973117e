"""The time that each instruction takes, from ExecuTorch's profiler."""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ptec import flatbuffer
from ptec.errors import PtecError
from ptec.flatbuffer import Table
from ptec.runtime.log import RunError, quietly
from ptec.runtime.session import Session

_EVENT = Table(
    name="string", chain=None, instruction="i32", id=None, step="string", metadata=None, start="u64", end="u64"
)
_DUMP = Table(version=None, runs=[Table(name="string", input=None, allocators=None, events=[Table(timed=_EVENT)])])
_SIZE_PREFIX = 4
_MOST_CALLS, _ENOUGH_SECONDS = 5, 1.0


@dataclass
class Timing:
    """One execution of an instruction. Times are in nanoseconds."""

    instruction: int
    time: int
    steps: list[tuple[str, int]] = field(default_factory=list)  # What a delegate reports of its own operators.


def _timings(events: list[dict[str, Any]]) -> list[Timing]:
    """An event is recorded as it ends, so a delegate's steps come before its call."""
    timings = []
    steps: dict[int, list[tuple[str, int]]] = defaultdict(list)
    for event in filter(None, (entry["timed"] for entry in events)):
        instruction, elapsed = event["instruction"], event["end"] - event["start"]
        if event["step"]:
            steps[instruction].append((event["step"].rpartition(" #")[0] or event["step"], elapsed))
        elif event["name"] in ("OPERATOR_CALL", "DELEGATE_CALL"):
            timings.append(Timing(instruction, elapsed, steps.pop(instruction, [])))
    return timings


def typical_call(dump: bytes) -> list[Timing]:
    """The call of median length in an ETDump. The first one warms the caches, and counts only if it is alone."""
    runs = flatbuffer.parse(_DUMP, dump[_SIZE_PREFIX:], budget=flatbuffer.Budget(8 * len(dump)))["runs"] or ()
    calls = [_timings(run["events"] or []) for run in runs if run["name"] == "Execute"]
    by_total = {sum(timing.time for timing in call): call for call in calls[1:] or calls}
    return by_total[statistics.median_low(by_total)] if by_total else []


def _dump(session: Session) -> bytes:
    with tempfile.TemporaryDirectory() as folder, quietly("The profile cannot be written"):
        path = Path(folder, "profile.etdp")
        session.loaded.write_etdump_result_to_file(os.fspath(path), None)
        return path.read_bytes() if path.exists() else b""


def measure(session: Session, method: str, inputs: Sequence[Any]) -> list[Timing]:
    """The session must have been made with `profile`, and have made this call once."""
    deadline = time.monotonic() + _ENOUGH_SECONDS
    with suppress(RunError):  # A method with state may not take the same call again.
        for _ in range(_MOST_CALLS):
            session.call(method, inputs)
            if time.monotonic() > deadline:
                break
    if not (dump := _dump(session)):
        raise PtecError(
            "The installed ExecuTorch was built without its profiler. The 1.6.0 wheel has it, and runs the same files: "
            "`pip install torch==2.15.0 executorch==1.6.0`."
        )
    return typical_call(dump)
