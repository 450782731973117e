"""Quantization as plain arithmetic, for whatever no integer kernel takes."""

from collections.abc import Sequence

from ptec import ops
from ptec.dtypes import DType
from ptec.ir import Function, Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Along
from ptec.ops.quantized import (
    CHOOSE_GRID,
    DECODE,
    DEQUANTIZE,
    ENCODE,
    QUANTIZE,
    ROUND,
    ChooseGrid,
    Encode,
    Grid,
    Round,
    Scheme,
    Stored,
    split_into_blocks,
    stored,
)
from ptec.passes import Rules

# Lookups are lowered in a sweep before the rest, so that a table is never decoded whole.
LOOKUPS, RULES = Rules(), Rules()


def _as_floats(b: Builder, codes: Value) -> Value:
    """Not by a cast, which would be folded if the codes are constant."""
    return b.build(DEQUANTIZE, codes, grid=Grid(1.0, 0, codes.dtype))


def _in_blocks(b: Builder, x: Value, parameters: Sequence[Value]) -> list[Value]:
    split, spread = split_into_blocks(x.shape, parameters[0].shape)
    return [b.respell(x, split), *(b.respell(b.cast(part, DType.float32), spread) for part in parameters)]


def _scaled(b: Builder, codes: Value, parameters: Sequence[Value]) -> Value:
    blocks, scales, *zeros = _in_blocks(b, codes, parameters)
    return b.respell(b.mul(b.sub(blocks, zeros[0]) if zeros else blocks, scales), codes.shape)


def _rounded(b: Builder, x: Value, parameters: Sequence[Value], lo: int, hi: int) -> Value:
    blocks, scales, *zeros = _in_blocks(b, x, parameters)
    steps = b.elementwise("round", b.mul(blocks, b.div(1, scales)))
    return b.respell(b.clamp(b.add(steps, zeros[0]) if zeros else steps, lo, hi), x.shape)


def _unpacked(b: Builder, packed: Value) -> Value:
    pairs = b.unsqueeze(_as_floats(b, packed), -1)
    high = b.elementwise("floor", b.mul(pairs, 1 / 16))
    halves = b.concat([b.sub(pairs, b.mul(high, 16)), high], -1)
    return b.sub(b.respell(halves, (packed.shape[0], 2 * packed.shape[1])), 8)


def rows_of(b: Builder, parts: Sequence[Value], index: Value | None) -> list[Value]:
    """The rows of codes, scales and zero points. The lookup in the codes checks the indices."""
    codes, *parameters = parts
    if not index:
        return list(parts)
    return [b.take(codes, 0, index), *(part if part.shape[0] == 1 else b.take(part, 0, index) for part in parameters)]


def looked_up(take: Node[Along]) -> Stored | None:
    """The quantized table that `take` reads rows of."""
    table = stored(take.inputs[0])
    return table if table and take.attrs.axis == 0 and table.scales.shape[0] in (1, table.codes.shape[0]) else None


def _decoded(b: Builder, weight: Stored, index: Value | None = None) -> Value:
    # Packed as for XNNPACK, so that a table and the layer that is tied to it share their bytes.
    codes = weight.packed(b, low_first=True) if weight.is_packed else weight.codes
    codes, *parameters = rows_of(b, [codes, *weight.parts[1:]], index)
    return _scaled(b, _unpacked(b, codes) if weight.is_packed else _as_floats(b, codes), parameters)


@LOOKUPS.on(ops.TAKE)
def look_up(b: Builder, node: Node[Along]) -> Value | None:
    table = looked_up(node)
    return table and _decoded(b, table, node.inputs[1])


@RULES.on(DECODE)
def decode(b: Builder, node: Node) -> Value:
    weight = stored(node.output)
    return _decoded(b, weight) if weight else _scaled(b, _as_floats(b, node.inputs[0]), node.inputs[1:])


@RULES.on(ENCODE)
def encode(b: Builder, node: Node[Encode]) -> Value:
    return b.cast(_rounded(b, node.inputs[0], node.inputs[1:], node.attrs.lo, node.attrs.hi), node.attrs.dtype)


def _chosen(b: Builder, x: Value, axes: Sequence[int], scheme: Scheme) -> list[Value]:
    least, most = b.clamp(b.reduce(ops.AMIN, x, axes), None, 0), b.clamp(b.reduce(ops.AMAX, x, axes), 0, None)
    steps = scheme.hi - scheme.lo
    if scheme.symmetric:
        peak = b.elementwise("maximum", b.elementwise("neg", least), most)
        scales = b.clamp(b.div(peak, steps / 2), scheme.least_scale, None)
        return [scales, b.full(scales.shape, int((scheme.hi + scheme.lo + 1) / 2), DType.float32)]
    scales = b.clamp(b.div(b.sub(most, least), steps), scheme.least_scale, None)
    return [scales, b.clamp(b.sub(scheme.lo, b.elementwise("round", b.div(least, scales))), scheme.lo, scheme.hi)]


@RULES.on(CHOOSE_GRID)
def choose_grid(b: Builder, node: Node[ChooseGrid]) -> list[Value]:
    return _chosen(b, node.inputs[0], node.attrs.axes, node.attrs.scheme)


@RULES.on(ROUND)
def round_to_grid(b: Builder, node: Node[Round]) -> Value:
    [x], scheme = node.inputs, node.attrs.scheme
    parameters = _chosen(b, x, range(x.rank) if node.attrs.whole else [-1], scheme)
    return _scaled(b, _rounded(b, x, parameters, scheme.lo, scheme.hi), parameters)


def is_quantized(function: Function) -> bool:
    return any(node.op in (QUANTIZE, DEQUANTIZE, ENCODE, DECODE, CHOOSE_GRID, ROUND) for node in function.body.walk())
