"""The tables and headers of `.pte` and `.ptd` files, after ExecuTorch's `program.fbs` and `flat_tensor.fbs`."""

import struct

from ptec.flatbuffer import Table, Union
from ptec.pte import model

PTE_IDENTIFIER = b"ET12"
PTE_HEADER_MAGIC = b"eh00"
PTE_HEADER = struct.Struct("<4sIQQQ")  # Magic, own length, flatbuffer's end, segments' start, segments' size.
PTD_IDENTIFIER = b"FT01"
PTD_HEADER_MAGIC = b"FH01"
PTD_HEADER = struct.Struct("<4sIQQQQ")  # Magic, own length, flatbuffer's start and size, segments' start and size.
HEADER_OFFSET = 8

MAX_RANK = 16
STATIC, DYNAMIC_BOUND, DYNAMIC_UNBOUND = 0, 1, 2
IN_FILE, EXTERNAL = 0, 1  # Where a tensor's data is.
INLINE, SEGMENT = 0, 1  # Where a delegate's data is.

TENSOR = Table(
    scalar_type="i8",
    storage_offset="i32",
    sizes=["i32"],
    dim_order=["i8"],  # Unsigned in the schema, but read here as numbers rather than as a blob.
    requires_grad=None,
    data_buffer_idx="u32",
    allocation_info=Table(memory_id="u32", memory_offset_low="u32", memory_offset_high="u32"),
    layout=None,
    shape_dynamism="i8",
    extra_tensor_info=Table(mutable_data_segments_idx=None, fully_qualified_name="string", location="i8"),
)

# The members of the two unions, in the order of their tags. Instructions' fields are named as in the model.
VALUES: dict[type, Table] = {
    type(None): Table(),
    int: Table(value="i64"),
    bool: Table(value="bool"),
    float: Table(value="f64"),
    model.Tensor: TENSOR,
    str: Table(value="string"),
    model.IntList: Table(items=["i64"]),
    model.DoubleList: Table(items=["f64"]),
    model.BoolList: Table(items=["bool"]),
    model.TensorList: Table(items=["i32"]),
    model.OptionalTensorList: Table(items=["i32"]),
}
INSTRUCTIONS: dict[type, Table] = {
    model.KernelCall: Table(operator="i32", args=["i32"]),
    model.DelegateCall: Table(delegate="i32", args=["i32"]),
    model.MoveCall: Table(source="i32", target="i32"),
    model.JumpFalse: Table(condition="i32", destination="i32"),
    model.FreeCall: Table(value="i32"),
}

_CHAIN = Table(inputs=["i32"], outputs=["i32"], instructions=[Table(instr_args=Union(*INSTRUCTIONS.values()))])
_DELEGATE = Table(
    id="string",
    processed=Table(location="i8", index="u32"),
    compile_specs=[Table(key="string", value=["u8"])],
)
_PLAN = Table(
    name="string",
    container_meta_type=Table(encoded_inp_str="string", encoded_out_str="string"),
    values=[Table(val=Union(*VALUES.values()))],
    inputs=["i32"],
    outputs=["i32"],
    chains=[_CHAIN],
    operators=[Table(name="string", overload="string")],
    delegates=[_DELEGATE],
    non_const_buffer_sizes=["i64"],
)
_SEGMENT = Table(offset="u64", size="u64")
_SUBSEGMENTS = Table(segment_index="u32", offsets=["u64"])

PROGRAM = Table(
    version="u32",
    execution_plan=[_PLAN],
    constant_buffer=[Table(storage=["u8"])],
    backend_delegate_data=[Table(data=["u8"])],
    segments=[_SEGMENT],
    constant_segment=_SUBSEGMENTS,
    mutable_data_segments=[_SUBSEGMENTS],
    named_data=[Table(key="string", segment_index="u32")],
)

FLAT_TENSOR = Table(
    version="u32",
    segments=[_SEGMENT],
    named_data=[
        Table(key="string", segment_index="u32", tensor_layout=Table(scalar_type="i8", sizes=["i32"], dim_order=["i8"]))
    ],
)
