"""`ptec run --profile`. Not every ExecuTorch wheel has the profiler, so the tables are also tested without it."""

import re

import torch

from ptec import flatbuffer
from ptec.cli import profiling
from ptec.notes import Origin
from ptec.pte.model import DelegateCall
from ptec.runtime import profile
from ptec.runtime.profile import Timing
from ptec.runtime.session import Session
from tests.cli.support import MLP, ptec, script  # noqa: F401

# ruff: noqa: F811 (a fixture is named again by each test that uses it)


def test_time_by_module_or_a_clear_refusal(ptec):
    source = script(MLP)
    ptec("compile", source, "-o", "m.pte")
    ended = ptec("run", "m.pte", "--profile", "--source", source, ok=False)
    session = Session("m.pte", profile=True)
    session.call("forward", [torch.ones(2, 4)])
    if profile._dump(session):
        kernels, modules = ended.out.split("Time by module")
        assert "XnnpackBackend: Fully Connected" in kernels
        assert {"0", "2"} <= set(re.findall(r"%  (.*)", modules))
    else:
        ended.assert_fails_with("without its profiler", "executorch==1.6.0")


def test_origins_carry_over_to_a_file_made_with_other_options(ptec):
    source = script(MLP)
    ptec("compile", source, "-o", "m.pte", "--no-guards", "--bound", "input:0=5")
    session = Session("m.pte")
    method = session.method()
    (delegate,) = (index for index, call in enumerate(method.instructions) if isinstance(call, DelegateCall))
    origins = profiling.recompiled_origins(session, method, source)
    assert [product.module for product in origins[delegate].products] == ["0", "2"]


def test_a_delegates_time_is_split_between_its_modules():
    delegate = Origin("net.a", products=(Origin("net.a"), Origin("net.b")))
    steps = [("Transpose", 1), ("Convolution (NHWC)", 10), ("Add", 2), ("Fully Connected", 30)]
    timings = [Timing(0, 50, steps), Timing(0, 200), Timing(1, 5), Timing(1, 6), Timing(2, 7)]
    times = profiling.by_module(timings, {0: delegate, 1: Origin("head")})
    assert times == {"net.a": 20, "net.b": 30, "net": 200, "head": 11, "(not found in the source)": 7}


def test_the_median_call_is_read_from_a_dump():
    def run(time):
        events = [
            {"step": "Add (ND) #1", "instruction": 3, "start": 10, "end": 12},
            {"name": "DELEGATE_CALL", "instruction": 3, "start": 10, "end": 10 + time},
            {"name": "Method::execute", "instruction": -1, "start": 0, "end": 999},
        ]
        return {"name": "Execute", "events": [{"timed": event} for event in events]}

    runs = [{"name": "default"}, *map(run, (900, 30, 10, 20))]
    dump = bytes(4) + flatbuffer.serialize(profile._DUMP, {"runs": runs}, b"ED00")
    assert profile.typical_call(dump) == [Timing(3, 20, [("Add (ND)", 2)])]
