"""The verifier catches each kind of planted fault, and passes what aliases on purpose."""

import random
from dataclasses import replace

import pytest

from ptec.analysis.verify import MAX_FINDINGS, verify
from ptec.dtypes import DType
from ptec.pte import reader
from ptec.pte.model import (
    Allocation,
    Delegate,
    DelegateCall,
    Executable,
    FreeCall,
    IntList,
    JumpFalse,
    KernelCall,
    Method,
    MoveCall,
    Tensor,
    TensorList,
)
from ptec.target import Target
from tests.pte.samples import call, chain, constant, data, encode, everything, planned, relu, xnnpack_blob


def test_a_sound_program_has_no_findings():
    assert verify(everything()) == verify(reader.from_bytes(encode(everything()))) == verify(chain(10_000)) == []


@pytest.mark.parametrize(
    ("part", "index", "planted", "kind", "words"),
    [
        ("inputs", 0, 99, "index", "an input is value 99"),
        ("outputs", 0, -1, "index", "an output is value -1"),
        ("values", 8, IntList((99,)), "index", "item of list 8"),
        ("values", 8, IntList((5,)), "argument", "only integers"),
        ("values", 11, TensorList((0, 3)), "index", "not an earlier tensor"),
        ("values", 11, TensorList((0, 13)), "index", "not an earlier tensor"),
        ("values", 1, planned(16, arena=3), "tensor", "arena 3"),
        ("values", 1, planned(4, arena=2), "tensor", "ends at byte 20"),
        ("values", 1, planned(66), "tensor", "misaligned"),
        ("values", 1, planned(16, dim_order=(1,)), "tensor", "dim order"),
        ("values", 1, planned(16, dynamic=True, unbounded=True), "tensor", "no bound"),
        ("values", 1, constant(1, 2, 3, 4), "delegate", "which is a constant"),
        ("values", 1, Tensor(DType.float32, (4,)), "delegate", "has no memory"),
        ("values", 1, planned(0), "overwrite", "over value 0"),
        ("instructions", 0, MoveCall(3, 99), "index", "value 99"),
        ("instructions", 1, DelegateCall(2, (0, 1)), "index", "delegate 2"),
        ("instructions", 1, DelegateCall(0, (0,)), "delegate", "takes 2 arguments"),
        ("instructions", 1, DelegateCall(0, (3, 1)), "delegate", "only tensors"),
        ("instructions", 2, call("cat.out", 11, 2), "argument", "takes 4 arguments, but is given 3"),
        ("instructions", 2, call("cat.out", 11, 5, 2), "argument", "int dim, but value 5 is of type float"),
        ("instructions", 2, call("cat.out", 11, 4, 2), "argument", "of type bool"),
        ("instructions", 2, call("cat.out", 7, 3, 2), "argument", "is None"),
        ("instructions", 2, call("made_up.out", 11, 2), "kernel", "must register"),
        ("instructions", 4, JumpFalse(18, 9), "jump", "jumps to 9"),
        ("instructions", 4, JumpFalse(0, 1), "jump", "neither a bool"),
        ("instructions", 7, FreeCall(3), "argument", "frees value 3"),
        ("delegates", 0, Delegate("XnnpackBackend", data(b"garbage!")), "delegate", "corrupted"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_fault_is_found(part, index, planted, kind, words):
    executable = everything()
    getattr(executable.methods[0], part)[index] = planted
    findings = verify(reader.from_bytes(encode(executable)))
    assert any(finding.kind == kind and words in str(finding) for finding in findings), findings


def test_two_methods_may_not_share_a_name():
    assert [finding.kind for finding in verify(Executable([Method("a"), Method("a")]))] == ["method"]


def test_kernels_are_held_against_the_target():
    (finding,) = verify(everything(), Target(operators=["aten::add.out"]))
    assert "aten::cat.out is not in ExecuTorch 1.4 (selective build)" in str(finding)
    custom = program([planned(0), planned(16)], [KernelCall("mine::op.out", (0, 1, 1))], [1])
    assert verify(custom, Target(operators=["mine::op.out"])) == []


def program(values, instructions, outputs, delegates=()):
    return Executable([Method("forward", values, [0], outputs, instructions, list(delegates), [256, 64])])


def overwrites(*parts):
    """The instructions that are found to overwrite something."""
    findings = verify(program(*parts))
    assert {finding.kind for finding in findings} <= {"overwrite"}, findings
    return sorted({finding.instruction for finding in findings})


MASK = Tensor(DType.bool, (1,), allocation=Allocation(2, 0))


def test_memory_is_free_only_after_its_last_read():
    values = [planned(0), planned(16), planned(32), planned(24)]
    assert overwrites(values, [relu(0, 1), relu(0, 3), relu(1, 2)], [2]) == [1]
    assert overwrites(values, [relu(0, 1), relu(1, 2), relu(0, 3)], [3]) == []
    assert overwrites(values, [relu(0, 1), relu(0, 3)], [1]) == [1]


def test_only_some_kernels_run_in_place_and_only_exactly():
    values = [planned(0), planned(0), planned(4)]
    assert overwrites(values, [relu(0, 1)], [1]) == []
    assert overwrites(values, [relu(0, 1)], [0, 1]) == [0]
    assert overwrites(values, [relu(0, 2)], [2]) == [0]
    assert overwrites(values, [call("mm.out", 0, 0, 1)], [1]) == [0]
    assert overwrites(values, [DelegateCall(0, (1, 0))], [1], [Delegate("XnnpackBackend", xnnpack_blob([2, 1]))]) == [0]


def test_slices_and_concatenations_alias_on_purpose():
    values = [planned(0), planned(16), planned(32), planned(16, size=8), planned(24), planned(64), IntList(()), None]
    instructions = [call("empty.out", 6, 7, 3), relu(0, 1), relu(0, 2), relu(3, 3), relu(4, 5), relu(1, 5)]
    assert overwrites(values, instructions, [3, 5]) == []


def test_a_view_keeps_its_source_alive():
    values = [planned(0), planned(16), IntList(()), Tensor(DType.float32, (2, 2)), planned(16)]
    view = KernelCall("executorch_prim::et_view.default", (1, 2, 3))
    assert overwrites(values, [relu(0, 1), view, relu(0, 4)], [3]) == [2]


def test_a_loop_needs_its_invariants_again():
    values = [planned(0), planned(16), planned(0), MASK]
    assert overwrites(values, [relu(0, 1), relu(1, 2)], [2]) == []
    assert overwrites(values, [relu(0, 1), relu(1, 2), JumpFalse(3, 0)], [2]) == [1]


def test_branches_may_share_memory():
    values = [planned(0), planned(16), planned(16), planned(0), MASK, False, Tensor(DType.float32, (4,))]
    first = [JumpFalse(4, 3), MoveCall(0, 6), JumpFalse(5, 6)]  # Gives the input, which the second overwrites.
    second = [relu(0, 1), relu(1, 3), MoveCall(3, 6)]
    assert overwrites(values, [*first, *second, relu(6, 2)], [2]) == []
    assert overwrites(values, [*first, *second, relu(6, 2), relu(2, 3)], [6]) == [7]


@pytest.mark.parametrize("failure", [call("gelu.out", 0, 3, 0), JumpFalse(3, 2)])
def test_nothing_runs_after_a_failed_guard(failure):
    values = [planned(0), planned(0), MASK, "The input is too long."]
    assert overwrites(values, [JumpFalse(2, 3), relu(0, 1), failure], [0]) == []


def test_state_lives_from_call_to_call():
    values = [planned(0), planned(16), planned(32), False, planned(16)]
    update = [call("mul.out", 0, 1, 2), KernelCall("aten::copy_", (1, 2, 3, 1))]
    assert overwrites(values, update, [2]) == []
    assert overwrites(values, [*update, relu(2, 4)], [4]) == [2]
    assert overwrites(values, [relu(0, 4), *update], [2]) == [0]


def test_rows_written_in_a_loop_last_through_it():
    values = [planned(0), planned(16, size=8), 0, MASK, planned(64)]
    loop = [relu(0, 4), KernelCall("executorch_prim::et_copy_index.tensor", (1, 0, 2)), JumpFalse(3, 0)]
    assert overwrites(values, loop, [1]) == []
    assert overwrites([*values[:4], planned(16)], loop, [1]) == [0]


def test_a_view_that_an_inner_loop_carries_is_filled_anew_by_the_outer_one():
    values = [planned(0), planned(16), planned(16), planned(32), MASK, None]
    inner = [relu(2, 3), call("clone.out", 3, 5, 2), JumpFalse(4, 1)]
    assert overwrites(values, [relu(0, 1), *inner, JumpFalse(4, 0)], [3]) == []


def reads_overwritten(method):
    """Follow every path, keeping which tensors have been written and which of those are spoilt."""
    start = {index: value.allocation.offset for index, value in enumerate(method.values[:-1])}
    pending, seen = [(0, frozenset({0}), frozenset())], set()
    while pending:
        position, written, spoilt = state = pending.pop()
        if state in seen:
            continue
        seen.add(state)
        if position == len(method.instructions):
            if spoilt & {*method.outputs}:
                return True
        elif isinstance(step := method.instructions[position], JumpFalse):
            pending += [(following, written, spoilt) for following in (position + 1, step.destination)]
        else:
            source, out, _ = step.args
            if source in spoilt:
                return True
            under = {index for index in written if start[index] == start[out]}
            pending.append((position + 1, written | {out}, (spoilt | under) - {out}))
    return False


def test_the_sweep_agrees_with_following_every_path():
    rng, verdicts = random.Random(0), []
    for _ in range(1500):
        values = [*(planned(16 * rng.randrange(5)) for _ in range(6)), MASK]
        instructions = [
            JumpFalse(6, rng.randrange(9)) if rng.random() < 0.25 else relu(*rng.sample(range(6), 2)) for _ in range(8)
        ]
        executable = program(values, instructions, [rng.randrange(6)])
        verdicts.append(reads_overwritten(executable.methods[0]))
        assert bool(verify(executable)) == verdicts[-1], executable
    assert 300 < sum(verdicts) < 1200


def test_findings_are_limited_and_stay_on_one_line():
    findings = verify(Executable([replace(Method("a\n\x1b[2J"), inputs=[5] * 10_000)]))
    assert len(findings) == MAX_FINDINGS
    assert str(findings[0]).isprintable()
