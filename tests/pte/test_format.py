"""Writing and reading `.pte` and `.ptd` files, against the real runtime where it has a say."""

import dataclasses
import io
import json
import os
import random
import struct
import subprocess
import sys
from collections import Counter

import pytest

from ptec import flatbuffer, report
from ptec.analysis.verify import verify
from ptec.dtypes import DType
from ptec.errors import BadFileError, PtecError, UnsupportedError
from ptec.pte import external, reader, schema, writer
from ptec.pte.model import Allocation, Data, Executable, JumpFalse, Method, Tensor
from tests.pte.samples import accumulator, call, constant, data, encode, everything, floats


def contents(value):
    """Nested plain values, with each `Data` as its bytes."""
    if isinstance(value, Data):
        return bytes(value.read())
    if dataclasses.is_dataclass(value):
        return type(value), {name: contents(item) for name, item in vars(value).items() if name != "stored"}
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    return [contents(item) for item in value] if isinstance(value, list) else (type(value), value)


def test_a_file_reads_back_as_it_was_written():
    encoded = encode(everything())
    loaded = reader.from_bytes(encoded)
    assert contents(loaded) == contents(everything())
    assert encode(loaded) == encoded == encode(everything()) == bytes(loaded.stored.read())
    assert writer.file_size(everything()) == len(encoded)


def test_the_runtime_verifies_and_runs_a_file():
    import torch
    from executorch.runtime import Runtime, Verification

    executable = accumulator()
    executable.methods.append(Method("nothing", [constant(), "text", 2.5], [], [0, 1, 2]))
    program = Runtime.get().load_program(encode(executable), verification=Verification.InternalConsistency)
    forward = program.load_method("forward")
    assert [forward.execute([torch.ones(4)])[0].tolist() for _ in range(2)] == [[3, 5, 7, 9], [5, 8, 11, 14]]
    empty, *scalars = program.load_method("nothing").execute([])
    assert (empty.shape, scalars) == ((0,), ["text", 2.5])
    checked = Runtime.get().load_program(encode(everything()), verification=Verification.InternalConsistency)
    assert checked.method_names == {"forward", "answer"}


def test_equal_data_is_read_once_stored_once_aligned_and_padded():
    reads, marker = [], b"0123456789abcdef"
    shared = Data(16, "shared", lambda: reads.append(1) or marker)
    executable = everything()
    forward = executable.methods[0]
    forward.values[13].data = forward.values[14].data = forward.delegates[1].blob = shared
    executable.named_data = {"weight": shared, "last": data(b"\xee" * 128)}
    writer.file_size(executable)
    assert not reads
    encoded = encode(executable)
    assert (len(reads), encoded.count(marker), encoded.index(marker) % 64) == (1, 1, 0)
    assert encoded.index(b"\xee" * 128) + 128 + 16 <= len(encoded)
    assert contents(reader.from_bytes(encoded)) == contents(executable)


def test_a_file_may_be_larger_than_4_gb(tmp_path):
    class Sparse(io.FileIO):
        def write(self, chunk):
            return self.seek(len(chunk), 1) if len(chunk) > 2**20 else super().write(chunk)

    zeros = bytes(2**30)  # Never touched, so never resident.
    huge = [Tensor(DType.uint8, (2**30,), data=Data(2**30, str(index), lambda: zeros)) for index in range(5)]
    executable = Executable([Method("forward", [*huge, constant(7, 8)])], {"key": floats(9)})
    with Sparse(tmp_path / "huge.pte", "wb") as file:
        writer.write(executable, file)
    loaded = reader.read(tmp_path / "huge.pte")
    assert loaded.stored.size == writer.file_size(executable) > 5 * 2**30
    assert loaded.methods[0].values[-1].data.read() == floats(7, 8).read()
    assert loaded.named_data["key"].read() == floats(9).read()
    (tmp_path / "huge.pte").unlink()


@pytest.mark.parametrize("value", [2**63, Tensor(DType.uint8, (2**31,))])
def test_numbers_that_the_format_cannot_hold_are_refused(value):
    with pytest.raises(UnsupportedError, match="bits"):
        encode(Executable([Method("forward", [value])]))


def test_a_file_that_changes_after_loading_is_noticed(tmp_path):
    path = tmp_path / "model.pte"
    path.write_bytes(encode(accumulator()))
    loaded = reader.read(path)
    path.write_bytes(b"")
    with pytest.raises(BadFileError, match="changed since it was loaded"):
        encode(loaded)


def test_inline_data_and_several_chains_are_read():
    tensor = {"scalar_type": 6, "sizes": [1], "dim_order": [0], "data_buffer_idx": 1}
    chain = {"instructions": [{"instr_args": (4, {"condition": 1, "destination": 1})}]}
    plan = {
        "name": "forward",
        "values": [{"val": (5, tensor)}, {"val": (3, {})}],
        "chains": [chain, chain],
        "delegates": [{"id": "Other", "processed": {"location": schema.INLINE}}],
    }
    program = {
        "execution_plan": [plan],
        "constant_buffer": [{}, {"storage": floats(3).read()}],
        "backend_delegate_data": [{"data": b"blob"}],
    }
    (method,) = reader.from_bytes(flatbuffer.serialize(schema.PROGRAM, program, b"ET12")).methods
    assert contents(method.values) == contents([constant(3), False])
    assert method.instructions == [JumpFalse(1, 1), JumpFalse(1, 2)]
    assert method.delegates[0].blob.read() == b"blob"


@pytest.mark.parametrize("field", ["offset", "size"])
def test_a_segment_outside_the_file_is_refused(field):
    encoded = encode(Executable([Method("forward", [constant(1)])], {"key": data(b"x" * 77)}))
    damaged = struct.pack("<QQ", *{"offset": 128, "size": 77, field: 2**60}.values())
    with pytest.raises(BadFileError, match="outside the file"):
        reader.from_bytes(encoded.replace(struct.pack("<QQ", 128, 77), damaged))


def test_a_constant_larger_than_its_segment_is_refused():
    with pytest.raises(BadFileError, match="past the end of its segment"):
        reader.from_bytes(encode(Executable([Method("forward", [Tensor(DType.float32, (10**6,), data=floats(1))])])))


def test_weights_move_to_a_ptd_file(tmp_path):
    import torch
    from executorch.extension.pybindings.portable_lib import _load_for_executorch

    whole = accumulator()
    square = Tensor(DType.float32, (2, 2), data=floats(1, 2, 3, 4))
    out = Tensor(DType.float32, (2, 2), allocation=Allocation(1, 0))
    values = [constant(), constant(9), out, square, constant(7, 7)]
    instructions = [call("mul.out", 3, 4, 2)]
    whole.methods.append(Method("constants", values, [], [0, 1, 2], instructions, arenas=[32]))
    assert floats(7, 7).read() in encode(whole)
    program, weights = external.split(whole)
    (tmp_path / "a.pte").write_bytes(encode(program))
    with open(tmp_path / "a.ptd", "wb") as file:
        external.write(weights, file)
    assert floats(7, 7).read() not in encode(program)
    assert (tmp_path / "a.ptd").read_bytes().count(floats(1, 2, 3, 4).read()) == 1
    assert whole.methods[0].values[1].data
    assert report.describe(reader.read(tmp_path / "a.pte"))["external_weights"] == 3
    module = _load_for_executorch(str(tmp_path / "a.pte"), str(tmp_path / "a.ptd"))
    assert module.forward([torch.ones(4)])[0].tolist() == [3, 5, 7, 9]
    assert [tensor.tolist() for tensor in module.run_method("constants", [])] == [[], [9], [[7, 14], [21, 28]]]


def mutate(original, rng):
    damaged = bytearray(original)
    for _ in range(rng.choice((1, 1, 2, 8))):
        place = rng.randrange(len(damaged) - 4)
        word = rng.choice((0, 1, 2, 5, 17, 2**31 - 1, 2**31, 2**32 - 1, rng.randrange(64), rng.getrandbits(32)))
        match rng.randrange(8):
            case 0 | 1:
                damaged[place] ^= 1 << rng.randrange(8)
            case 2:
                damaged[place : place + 4] = original[rng.randrange(len(original) - 4) :][:4]
            case _:
                struct.pack_into("<I", damaged, place - place % 4, word)
    return bytes(damaged[: rng.randrange(len(damaged))] if rng.random() < 0.03 else damaged)


def outcome(damaged):
    try:
        executable = reader.from_bytes(damaged)
        findings = verify(executable)
        json.dumps(report.describe(executable), allow_nan=False)
        (report.text(executable) + report.summary(executable) + report.html(executable)).encode()
    except PtecError as error:
        assert "\n" not in str(error)
        return "refused"
    return "faulty" if findings else "sound"


def test_each_mutated_file_gives_a_result_or_an_error():
    count = int(os.environ.get("PTEC_FUZZ", "3000"))
    rng, original = random.Random(0), encode(everything())
    outcomes = Counter(outcome(mutate(original, rng)) for _ in range(count))
    assert min(outcomes[kind] for kind in ("refused", "faulty", "sound")) > count / 100


def test_reading_imports_nothing_heavy():
    imports = "import sys, ptec.report, ptec.pte.reader, ptec.analysis.verify"
    code = imports + "; print({'torch', 'numpy', 'numba'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
