"""Which nodes XNNPACK can take, and how each is written."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ptec import ops
from ptec.backends.xnnpack import halves, schema
from ptec.backends.xnnpack.blob import Blob
from ptec.backends.xnnpack.plain import grid_of, plain, plain_attrs
from ptec.dtypes import HALVES, DType
from ptec.ir import Node, Op, Value
from ptec.ir.graph import Attrs
from ptec.ops import Weight
from ptec.ops.attributes import (
    Along,
    Clamp,
    Conv,
    Elu,
    Image,
    Matmul,
    Pad,
    Permute,
    Pool,
    Reduce,
    Resize,
    Shaped,
    Slice,
)
from ptec.ops.elementwise import BY_NAME
from ptec.ops.quantized import stored
from ptec.shapes import lower, same, upper

# The name of a node in the schema, and its fields but for the output.
Encoded = tuple[str, dict[str, Any]]
_Encoder = Callable[[Blob, Node[Any]], Encoded]


class _Kind(NamedTuple):
    encode: _Encoder
    refusal: Callable[[Node[Any]], str | None]
    clamps: bool  # It can clamp its own result.
    any_type: bool


_KINDS: dict[Op, _Kind] = {}
_FURTHER_TYPES = {ops.CAST: {DType.float16}, ops.PERMUTE: HALVES}


def encodes(
    *roots: Op[Attrs],
    unless: Callable[[Node[Attrs]], str | None] = lambda _: None,
    clamps: bool = False,
    any_type: bool = False,
) -> Callable[[Callable[[Blob, Node[Attrs]], Encoded]], _Encoder]:
    def register(encode: _Encoder) -> _Encoder:
        _KINDS.update(dict.fromkeys(roots, _Kind(encode, unless, clamps, any_type)))
        return encode

    return register


def shape_refusal(value: Value) -> str | None:
    if value.rank > schema.MAX_RANK:
        return f"XNNPACK takes at most {schema.MAX_RANK} axes"
    return "it works on an empty tensor" if 0 in value.shape else None


def tensor_refusal(node: Node) -> str | None:
    for value in (*node.inputs, *node.outputs):
        if value.dtype is not DType.float32 and value.dtype not in _FURTHER_TYPES.get(node.op, ()):
            return f"XNNPACK does not compute in {value.dtype}"
        if reason := shape_refusal(value):
            return reason
    return None


def refusal(node: Node) -> str | None:
    """Why XNNPACK cannot take the node, or None if it can."""
    if node.op not in _KINDS:
        return "XNNPACK has no such operation"
    kind = _KINDS[node.op]
    return (None if kind.any_type else tensor_refusal(node)) or kind.refusal(node)


def encoded(blob: Blob, node: Node) -> Encoded:
    return _KINDS[node.op].encode(blob, node)


def encode(blob: Blob, nodes: list[Node], outputs: list[Value]) -> None:
    fused = set()
    for node in nodes:
        if node in fused:
            continue
        kind, fields = encoded(blob, node)
        last, user = node, node.output.only_user
        clamp = plain_attrs(user) if user and node.output not in outputs else None
        if user and isinstance(clamp, Clamp) and _KINDS[plain(node)].clamps:
            fused.add(last := user)
            fields["clamp"] = _limits(clamp)
        blob.add(kind, **fields, output=blob.result(last.output, grid_of(last)))


def _limits(clamp: Clamp) -> tuple[float, float]:
    return tuple(torch.tensor(clamp.bounds).float().tolist())


_UNARY = {
    "abs": "Abs", "neg": "Negate", "floor": "Floor", "ceil": "Ceiling", "sqrt": "SquareRoot", "exp": "Exp",
    "rsqrt": "ReciprocalSquareRoot", "log": "Log", "sigmoid": "Sigmoid", "tanh": "Tanh", "gelu": "Gelu",
    "hardswish": "Hardswish", "clamp": "Clamp", "cast": "Convert", "leaky_relu": "LeakyReLU", "elu": "ELU",
}  # fmt: skip
_ARITHMETIC = {"add": "Add", "sub": "Subtract", "mul": "Multiply", "div": "Div"}
_BINARY = _ARITHMETIC | {"minimum": "Minimum", "maximum": "Maximum"}


def _unary_refusal(node: Node) -> str | None:
    if isinstance(node.attrs, Elu) and not 0 < node.attrs.alpha < math.inf:
        return "XNNPACK's ELU needs a positive alpha"
    if isinstance(node.attrs, Clamp) and _limits(node.attrs)[0] >= _limits(node.attrs)[1]:
        return "XNNPACK cannot clamp to a single value"
    return None


@encodes(*map(BY_NAME.__getitem__, _UNARY), unless=_unary_refusal)
def _unary(blob: Blob, node: Node) -> Encoded:
    parameters = node.attrs._asdict() if node.op in (ops.LEAKY_RELU, ops.ELU) else {}
    if isinstance(node.attrs, Clamp):
        parameters = {"clamp": _limits(node.attrs)}
    return _UNARY[node.op.name], {"input": blob.operand(node.inputs[0]), **parameters}


def _binary(blob: Blob, node: Node) -> Encoded:
    x, y = map(blob.operand, node.inputs)
    return _BINARY[node.op.name], {"input": x, "other": y}


for _name in _BINARY:
    encodes(BY_NAME[_name], clamps=_name in _ARITHMETIC)(_binary)


@encodes(ops.SOFTMAX, unless=lambda n: None if n.attrs.axis == n.output.rank - 1 else "it is not along the last axis")
def _softmax(blob: Blob, node: Node) -> Encoded:
    return "Softmax", {"input": blob.operand(node.inputs[0])}


def _mean_refusal(node: Node[Reduce]) -> str | None:
    if any(lower(node.inputs[0].shape[axis]) < 1 for axis in node.attrs.axes):
        return "it may be a mean of nothing"
    return None if is_pooled(node) else "it is over other axes"


def is_pooled(mean: Node[Reduce]) -> bool:
    """Whether the mean is over just the two axes before the last."""
    shape = mean.inputs[0].shape
    pooled = {len(shape) - 3, len(shape) - 2}
    return len(shape) >= 3 and set(mean.attrs.axes) == {axis for axis in pooled if shape[axis] != 1}


@encodes(ops.MEAN, unless=_mean_refusal)
def _mean(blob: Blob, node: Node) -> Encoded:
    return "GlobalAvgPooling2d", {"input": blob.operand(node.inputs[0]), "flags": schema.KEEP_DIMS}


def _reshape_refusal(node: Node[Shaped]) -> str | None:
    return "XNNPACK can infer only one size" if sum(not isinstance(dim, int) for dim in node.attrs.shape) > 1 else None


@encodes(ops.RESHAPE, unless=_reshape_refusal)
def _reshape(blob: Blob, node: Node[Shaped]) -> Encoded:
    shape = [dim if isinstance(dim, int) else 0 for dim in node.attrs.shape]
    return "StaticReshape", {"rank": len(shape), "shape": shape, "input": blob.operand(node.inputs[0])}


@encodes(ops.PERMUTE)
def _permute(blob: Blob, node: Node[Permute]) -> Encoded:
    return "StaticTranspose", {
        "rank": node.output.rank,
        "order": node.attrs.order,
        "input": blob.operand(node.inputs[0]),
    }


def _slice_refusal(node: Node[Slice]) -> str | None:
    start, length = node.attrs.start, node.attrs.length
    if node.attrs.step != 1:
        return "XNNPACK cannot slice with a step"
    if not isinstance(start, int) or not (
        isinstance(length, int) or same(start + length, node.inputs[0].shape[node.attrs.axis])
    ):
        return "its window is known only at run time"
    return None


@encodes(ops.SLICE, unless=_slice_refusal)
def _slice(blob: Blob, node: Node[Slice]) -> Encoded:
    # Sizes are bounds, which XNNPACK clamps to what there is.
    offsets = ops.with_dim((0,) * node.output.rank, node.attrs.axis, node.attrs.start)
    fields = {"rank": node.output.rank, "offsets": offsets, "sizes": node.output.type.bounds}
    return "StaticSlice", fields | {"input": blob.operand(node.inputs[0])}


def _pad_refusal(node: Node[Pad]) -> str | None:
    if not all(isinstance(n, int) for pair in node.attrs.pads for n in pair) or not isinstance(
        node.attrs.value, int | float
    ):
        return "its padding is known only at run time"
    return "it may pad an empty tensor" if lower(node.inputs[0].numel) < 1 and _pads_all_empty(node) else None


def _pads_all_empty(node: Node[Pad]) -> bool:
    return any(
        lower(dim) < 1 and pair != (0, 0) for dim, pair in zip(node.inputs[0].shape, node.attrs.pads, strict=True)
    )


@encodes(ops.PAD, unless=_pad_refusal)
def _pad(blob: Blob, node: Node[Pad]) -> Encoded:
    before, after = zip(*node.attrs.pads, strict=True)
    fields = {"before": before, "after": after, "value": float(torch.tensor(float(lower(node.attrs.value))))}
    return "StaticConstantPad", fields | {"input": blob.operand(node.inputs[0])}


@encodes(ops.CONCAT)
def _concat(blob: Blob, node: Node[Along]) -> Encoded:
    inputs = {f"input{index}": blob.operand(x) for index, x in enumerate(node.inputs)}
    return f"Concatenate{len(inputs)}", {"axis": node.attrs.axis, **inputs}


@encodes(ops.MATMUL)
def _matmul(blob: Blob, node: Node[Matmul]) -> Encoded:
    x, y = map(blob.operand, node.inputs)
    return "BatchMatrixMultiply", {"input": x, "other": y, "flags": schema.TRANSPOSE_B * node.attrs.transpose_b}


def _parameters(blob: Blob, node: Node, kind: str, weight: Value, use: object) -> dict[str, int]:
    x, _, *bias = node.inputs
    if all(part.is_constant for part in (weight, *bias)):
        ids = [blob.packed(part, use) for part in halves.narrowed(kind, weight, *bias)]
    else:
        ids = [blob.operand(part) for part in (weight, *bias)]
    return {"input": blob.operand(x), "filter": ids[0], "bias": ids[1] if bias else schema.NO_ID}


@encodes(ops.LINEAR, clamps=True)
def _linear(blob: Blob, node: Node) -> Encoded:
    return "FullyConnected", _parameters(blob, node, "FullyConnected", node.inputs[1], "linear")


def image_refusal(node: Node[Image]) -> str | None:
    """Why a convolution, pooling or resizing cannot be delegated, whatever its layout."""
    x, *parameters = node.inputs
    if not all(part.is_constant or (part.rank > 1 and stored(part)) for part in parameters):
        return "its weights are known only at run time"
    if not isinstance(x.shape[-1 if node.attrs.channels_last else 1], int):
        return "its number of channels is known only at run time"
    attrs = node.attrs
    if isinstance(attrs, Conv) and any(
        extra >= stride for extra, stride in zip(attrs.extra, attrs.stride, strict=False)
    ):
        return "its output padding is as long as its stride"
    if isinstance(attrs, Pool) and attrs.dilation != (1, 1) and any(map(sum, attrs.pads)):
        return "XNNPACK pads a dilated window with the nearest element"
    return None


def _layout_refusal(node: Node[Image]) -> str | None:
    return image_refusal(node) or (None if node.attrs.channels_last else "its channels are not last")


def _geometry(node: Node[Conv | Pool], window: tuple[Any, ...]) -> dict[str, int]:
    (top, bottom), (left, right) = node.attrs.pads
    names = "height", "width", "stride_height", "stride_width", "dilation_height", "dilation_width"
    sizes = dict(zip(names, (*window, *node.attrs.stride, *node.attrs.dilation), strict=True))
    return {"top": top, "right": right, "bottom": bottom, "left": left, **sizes}


def _arranged(weight: Value, shape: tuple[Any, ...], arrange: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    type = weight.type._replace(shape=shape)
    return Value(type, weight=Weight(type, arrange, [weight.weight]))


def convolution(node: Node[Conv], weight: Value, depthwise: bool = True) -> tuple[str, dict[str, int], Value]:
    """The kind of node, its fields but for the tensors, and its filter."""
    groups = node.attrs.groups
    inputs, outputs, window = upper(node.inputs[0].shape[3]) // groups, node.output.shape[3], weight.shape[2:]
    fields = _geometry(node, window) | {"group_inputs": inputs, "group_outputs": outputs // groups, "groups": groups}
    if node.op is ops.CONV_TRANSPOSE:
        kind = "ConvTranspose2d"
        fields |= dict(zip(("extra_height", "extra_width"), node.attrs.extra, strict=True))
        filter = _arranged(
            weight,
            (outputs, *window, inputs),
            lambda w: torch.unflatten(w, 0, (groups, -1)).permute(0, 2, 3, 4, 1).flatten(0, 1),
        )
    elif depthwise and groups > 1 and inputs == 1:
        kind, filter = "DepthwiseConv2d", _arranged(weight, (1, *window, outputs), lambda w: w.permute(1, 2, 3, 0))
    else:
        kind, filter = "Conv2d", _arranged(weight, (outputs, *window, inputs), lambda w: w.permute(0, 2, 3, 1))
    return kind, fields, filter


@encodes(ops.CONV, ops.CONV_TRANSPOSE, unless=_layout_refusal, clamps=True)
def _conv(blob: Blob, node: Node[Conv]) -> Encoded:
    kind, fields, filter = convolution(node, node.inputs[1])
    return kind, fields | _parameters(blob, node, kind, filter, (kind, fields))


@encodes(ops.MAX_POOL, ops.AVG_POOL, unless=_layout_refusal, clamps=True)
def _pool(blob: Blob, node: Node[Pool]) -> Encoded:
    kind = "MaxPooling2d" if node.op is ops.MAX_POOL else "AvgPooling2d"
    return kind, _geometry(node, node.attrs.window) | {"input": blob.operand(node.inputs[0])}


@encodes(ops.RESIZE_BILINEAR, unless=_layout_refusal)
def _resize(blob: Blob, node: Node[Resize]) -> Encoded:
    fields = {
        "height": node.attrs.size[0],
        "width": node.attrs.size[1],
        "flags": schema.ALIGN_CORNERS * node.attrs.align_corners,
    }
    return "StaticResizeBilinear2D", fields | {"input": blob.operand(node.inputs[0])}
