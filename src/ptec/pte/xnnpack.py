"""The flatbuffer that the runtime's XNNPACK delegate reads."""

from ptec.flatbuffer import Table, Union

NO_ID = 0xFFFFFFFF
IS_INPUT, IS_OUTPUT = 1, 2
TRANSPOSE_B, ALIGN_CORNERS, KEEP_DIMS = 0x1, 0x8, 0x40
MAX_RANK = 6


def _numbers(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "u32")


_ENDS = _numbers("input output flags")
_PADDING = _numbers("top right bottom left")
_GEOMETRY = _PADDING | _numbers("height width stride_height stride_width dilation_height dilation_width")
_LAYER = _numbers("input filter bias output flags")
_UNARY = Table(**_ENDS)
_BINARY = Table(**_numbers("input other output flags"))
_CONV = Table(**_GEOMETRY, **_numbers("group_inputs group_outputs groups extra_height extra_width"), **_LAYER)
_POOL = Table(**_GEOMETRY, **_ENDS)
_CONCAT = Table(**_numbers("axis input0 input1 input2 input3 output flags input4"))
_UNUSED = Table()

# In the order of the schema's union, whose tags count from 1.
_NODES = {
    "Add": _BINARY,
    "FullyConnected": Table(**_LAYER),
    "Softmax": _UNARY,
    "Sigmoid": _UNARY,
    "StaticTranspose": Table(rank="u32", order=["u32"], **_ENDS),
    "Clamp": _UNARY,
    "Conv2d": _CONV,
    "Div": _BINARY,
    "StaticResizeBilinear2D": Table(height="u32", width="u32", **_ENDS),
    "StaticConstantPad": Table(before=["u32"], after=["u32"], value="f32", **_ENDS),
    "AvgPooling2d": _POOL,
    "Minimum": _BINARY,
    "DepthwiseConv2d": _CONV,
    "MaxPooling2d": _POOL,
    "Multiply": _BINARY,
    "Subtract": _BINARY,
    "Floor": _UNARY,
    "Convert": _UNARY,
    "GlobalAvgPooling2d": _UNARY,
    "StaticReshape": Table(rank="u32", shape=["u32"], **_ENDS),
    "ArgMaxPooling2d": _UNUSED,
    "SquareRoot": _UNARY,
    "Ceiling": _UNARY,
    "Hardswish": _UNARY,
    "LeakyReLU": Table(slope="f32", **_ENDS),
    "Maximum": _BINARY,
    "Negate": _UNARY,
    "Square": _UNARY,
    "ELU": Table(alpha="f32", **_ENDS),
    "Abs": _UNARY,
    "PReLU": _BINARY,
    "Concatenate2": _CONCAT,
    "Concatenate3": _CONCAT,
    "Concatenate4": _CONCAT,
    "StaticSlice": Table(rank="u32", offsets=["u32"], sizes=["u32"], **_ENDS),
    "ScaledDotProductAttention": _UNUSED,
    "BatchMatrixMultiply": _BINARY,
    "Concatenate5": _CONCAT,
    "ConvTranspose2d": _CONV,
    "ReciprocalSquareRoot": _UNARY,
    **dict.fromkeys(("Log", "Gelu", "Tanh", "Exp", "Sin", "Copy", "Cos"), _UNARY),
}
NODE_TAGS = {name: tag for tag, name in enumerate(_NODES, 1)}

DATATYPES = {
    name: number
    for number, name in enumerate(
        ("fp32", "fp16", "qint8", "quint8", "qint32", "qcint8", "qcint32", "qcint4", "qdint8", "qbint4"), 1
    )
}
_TENSOR = Table(datatype="i16", rank="u32", dims=["u32"], **_numbers("constant external_id flags id"))
PLAIN, QUANTIZED = 1, 2
PER_CHANNEL, PER_TENSOR, PER_TOKEN, PER_GROUP = 1, 2, 3, 4
_QUANTIZATION = Union(
    Table(scales=["f32"], axis="i32", scale_constant="u32", scale_count="u32"),
    Table(scale="f32", zero_point="i32"),
    Table(nonbatch_rank="i32"),
    Table(scales=["f32"], axis="i32", group_size="i32", deprecated=None, scale_constant="u32", scale_count="u32"),
)

GRAPH = Table(
    version="string",
    nodes=[Table(node=Union(*_NODES.values()), debug_handle="u32", clamp=Table(lo="f32", hi="f32"))],
    values=[Table(value=Union(_TENSOR, Table(tensor=_TENSOR, quantization=_QUANTIZATION)))],
    external_count="u32",
    input_ids=["u32"],
    output_ids=["u32"],
    constant_buffer=None,
    buffer_sizes=None,
    constants=[Table(offset="u64", size="u64", key="string")],
)
