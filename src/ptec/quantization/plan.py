"""What `auto` has decided for each weight, and putting that into a function."""

from typing import NamedTuple

import torch
from torch import Tensor

from ptec import ops
from ptec.ir import Function, Node, Value
from ptec.notes import LayerNote
from ptec.ops import Builder
from ptec.ops.quantized import DECODE, ROUND
from ptec.passes.cleanup import merge_duplicates, remove_dead
from ptec.quantization import matrices
from ptec.quantization.mixing import Mixing, hadamard
from ptec.quantization.rounding import Coded
from ptec.quantization.weights import ACTIVATIONS, learned, settle_weights
from ptec.recipes import Format
from ptec.target import Target


class Entry(NamedTuple):
    coded: Coded | None  # None for a weight that stays float.
    mixing: Mixing | None
    form: str
    size: int
    error: float
    wide_rows: int

    @classmethod
    def of(
        cls,
        matrix: matrices.Matrix,
        format: Format | None,
        coded: Coded | None = None,
        mixing: Mixing | None = None,
        error: float = 0,
    ) -> "Entry":
        return cls(
            coded, mixing, str(format or "float32"), matrix.size(format), error, format.wide_rows if format else 0
        )

    def parts(self) -> list[Coded]:
        """As the file holds them."""
        assert self.coded
        if not self.wide_rows:
            return [self.coded]
        wide, rest = self.coded.rows(slice(self.wide_rows)), self.coded.rows(slice(self.wide_rows, None))
        scales = rest.scales.bfloat16() if rest.scales.shape[1] > 1 else rest.scales
        return [Coded(wide.codes, wide.scales[:, :1], 8), rest._replace(scales=scales)]

    def decoded(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """In the model's own basis."""
        assert self.coded
        weights = self.coded.rows(rows).decoded()
        return self.mixing.undone(weights) if self.mixing else weights


Plan = dict[matrices.Key, Entry]


def prepare(function: Function, target: Target) -> None:
    """Shows each weight as a constant, and each input that layers share as one value."""
    settle_weights(function, target)
    merge_duplicates(function)
    remove_dead(function)


class _Application:
    def __init__(self, function: Function, target: Target) -> None:
        self.b = Builder(function, target)
        self._constants: dict[int, Value] = {}
        self._stored: dict[matrices.Key, list[Value]] = {}
        self._mixed: dict[tuple[Value, object], Value] = {}

    def _constant(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._constants:
            self._constants[id(tensor)] = learned(self.b, tensor)
        return self._constants[id(tensor)]

    def _rotated(self, x: Value, mixing: Mixing) -> Value:
        b, block = self.b, mixing.block
        if block == 1:
            return x
        blocks = b.respell(x, (*x.shape[:-1], len(mixing.gains) // block, block))
        return b.respell(b.linear(blocks, self._constant(hadamard(block))), x.shape)

    def _scaled(self, x: Value, gains: Value) -> Value:
        """A norm's own gains take these with them, at no cost."""
        b = self.b
        if (norm := x.made_by(ops.LAYER_NORM)) and len(norm.inputs) == 3 and all(p.weight for p in norm.inputs[1:]):
            return b.copy(norm, norm.inputs[0], *(b.mul(part, gains) for part in norm.inputs[1:]))
        if (scaling := x.made_by(ops.MUL)) and len(own := [p for p in scaling.inputs if p.is_constant]) == 1:
            [source] = (part for part in scaling.inputs if not part.is_constant)
            if own[0].numel == gains.numel == own[0].shape[-1]:
                return b.mul(source, b.mul(own[0], gains))
        return b.mul(x, gains)

    def _input(self, node: Node, mixing: Mixing | None) -> Value:
        b, x = self.b, node.inputs[0]
        if not mixing:
            return b.build(ROUND, x, scheme=ACTIVATIONS, whole=node.op is ops.CONV)
        if (x, node.block) not in self._mixed:
            gains = self._constant(mixing.gains)
            has_other_users = any(user.op is not ops.LINEAR for user in x.users)
            mixed = self._rotated(b.mul(x, gains) if has_other_users else self._scaled(x, gains), mixing)
            self._mixed[x, node.block] = b.build(ROUND, mixed, scheme=ACTIVATIONS, whole=False)
        return self._mixed[x, node.block]

    def _decoded(self, coded: Coded) -> Value:
        scales = coded.scales.reshape(*coded.scales.shape, *[1] * (coded.codes.ndim - 2))
        return self.b.build(DECODE, learned(self.b, coded.codes), learned(self.b, scales), bits=coded.bits)

    def _looked_up(self, parts: list[Value], index: Value) -> Value:
        """Each part checks its own end of the range of indices."""
        b, count = self.b, parts[0].type.bounds[0]
        if len(parts) == 1:
            return b.take(parts[0], 0, index)
        first = b.take(parts[0], 0, b.elementwise("minimum", index, count - 1))
        second = b.take(parts[1], 0, b.sub(b.elementwise("maximum", index, count), count))
        return b.where(b.unsqueeze(b.elementwise("lt", index, count), -1), first, second)

    def _in_parts(self, x: Value, parts: list[Value], bias: Value | None) -> Value:
        b, results, start = self.b, [], 0
        for part in parts:
            count = part.type.bounds[0]
            own = bias and b.slice(b.expand(bias, [sum(p.shape[0] for p in parts)]), 0, start, count)
            results.append(b.linear(x, part, own))
            start += count
        return b.concat(results, -1)

    def quantize(self, node: Node, key: matrices.Key, entry: Entry) -> None:
        b, mixing = self.b, entry.mixing
        b.anchor, b.origin = b.function.body.end.next, node.origin  # Outside any loop.
        if key not in self._stored:
            self._stored[key] = list(map(self._decoded, entry.parts()))
        b.anchor, parts = node, self._stored[key]
        if node.op is ops.TAKE:
            rows = self._looked_up(parts, node.inputs[1])
            rows = b.mul(self._rotated(rows, mixing), self._constant(mixing.gains)) if mixing else rows
            result = b.cast(rows, node.output.dtype, implicit=True)
        elif len(parts) > 1:
            result = self._in_parts(self._input(node, mixing), parts, node.inputs[2] if node.inputs[2:] else None)
        else:
            result = b.copy(node, self._input(node, mixing), parts[0], *node.inputs[2:])
        node.output.replace_with(result)
        node.erase()


def apply(plan: Plan, function: Function, target: Target) -> list[LayerNote]:
    """To a function that is prepared."""
    application = _Application(function, target)
    notes: dict[matrices.Key, LayerNote] = {}
    with torch.no_grad():
        for node, _, key in list(matrices.uses(function)):
            if entry := plan.get(key):
                notes.setdefault(key, LayerNote(node.origin, entry.form, entry.size, entry.error))
                if entry.coded:
                    application.quantize(node, key, entry)
    return list(notes.values())
