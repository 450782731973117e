"""Small hand-assembled programs, for the tests of the file format, the verifier and the reports."""

import hashlib
import io
import struct

from ptec import flatbuffer
from ptec.dtypes import DType
from ptec.flatbuffer import Table, Union
from ptec.pte import writer
from ptec.pte.model import (
    Allocation,
    BoolList,
    Data,
    Delegate,
    DelegateCall,
    DoubleList,
    Executable,
    FreeCall,
    IntList,
    JumpFalse,
    KernelCall,
    Method,
    MoveCall,
    OptionalTensorList,
    Tensor,
    TensorList,
)


def data(contents):
    return Data(len(contents), hashlib.sha256(contents).hexdigest(), lambda: contents)


def floats(*numbers):
    return data(struct.pack(f"<{len(numbers)}f", *numbers))


def planned(offset, size=4, arena=1, **fields):
    return Tensor(DType.float32, (size,), allocation=Allocation(arena, offset), **fields)


def constant(*numbers):
    return Tensor(DType.float32, (len(numbers),), data=floats(*numbers))


def call(operator, *args):
    """A kernel call whose last argument is its out, which the returned value repeats."""
    return KernelCall(f"aten::{operator}", (*args, args[-1]))


def relu(source, out):
    return call("relu.out", source, out)


def encode(executable):
    file = io.BytesIO()
    writer.write(executable, file)
    return file.getvalue()


def accumulator():
    """forward(x): state += x + [1, 2, 3, 4], with the state starting at [1, 2, 3, 4] too."""
    values = [
        planned(0),
        constant(1, 2, 3, 4),
        1,
        planned(16),
        planned(0, arena=2, data=floats(1, 2, 3, 4), name="sum"),
    ]
    instructions = [call("add.out", 0, 1, 2, 3), call("add.out", 4, 3, 2, 4)]
    return Executable([Method("forward", values, [0], [4], instructions, arenas=[32, 16])])


def xnnpack_blob(flags, keys=()):
    """Only the parts of a graph that say how it is called."""
    value = Table(a=None, b=None, c=None, d=None, external_id="u32", flags="u32")
    unused = dict.fromkeys("cdefg")
    graph = Table(
        a=None, b=None, values=[Table(value=Union(value))], **unused, data=[Table(a=None, b=None, key="string")]
    )
    values = [{"value": (1, {"external_id": index, "flags": flag})} for index, flag in enumerate(flags)]
    return data(flatbuffer.serialize(graph, {"values": values, "data": [{"key": key} for key in keys]}, b"XN01"))


def everything():
    """Every kind of value and instruction, in a program that verifies."""
    values = [
        planned(0, dynamic=True),
        planned(16),
        planned(32, size=8),
        1,
        True,
        2.5,
        "naïve",
        None,
        IntList((3,)),
        DoubleList((0.5, -1.0)),
        BoolList((True, False)),
        TensorList((0, 1)),
        OptionalTensorList((-1, 0)),
        constant(1, 2, 3, 4),
        planned(0, arena=2, data=floats(5, 6, 7, 8), name="state"),
        Tensor(DType.int8, (1, 2, 3, 4), dim_order=(0, 2, 3, 1), allocation=Allocation(1, 2**32 + 64)),
        Tensor(DType.float16, (2,), name="outside", external=True),
        0,
        False,
        Tensor(DType.float32, (8,)),
    ]
    instructions = [
        MoveCall(3, 17),
        DelegateCall(0, (0, 1)),
        call("cat.out", 11, 17, 2),
        KernelCall("executorch_prim::lt.Scalar", (17, 3, 18)),
        JumpFalse(18, 1),
        KernelCall("executorch_prim::et_view.default", (2, 8, 19)),
        DelegateCall(1, (19, 13, 14)),
        FreeCall(19),
    ]
    delegates = [
        Delegate("XnnpackBackend", xnnpack_blob([1, 2], ["weight"])),
        Delegate("Other", data(b"blob"), (("option", b"\x00\xff"),)),
    ]
    forward = Method("forward", values, [0], [2, 5], instructions, delegates, [2**32 + 128, 16], "in", "out")
    return Executable([forward, Method("answer", [42], [], [0])], {"weight": floats(1, 2, 3, 4)})


def chain(count):
    """`count` tensors of several sizes, each of which is read again 50 instructions later."""
    values = [planned(1024 * (index % 60), size=16 + index * 37 % 240) for index in range(count)]
    instructions = [call("mul.out", index - 1, max(index - 50, 0), index) for index in range(1, count)]
    return Executable([Method("forward", values, [0], [count - 1], instructions, arenas=[1024 * 60])])
