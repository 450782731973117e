"""`quantize="static"`: 8-bit weights, and activations on 8-bit grids that samples decide."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ptec import ops
from ptec.ir import Function, Node, TensorType, Value
from ptec.notes import LayerNote
from ptec.ops import Builder
from ptec.ops.attributes import Conv
from ptec.ops.quantized import DECODE, DEQUANTIZE, QUANTIZE, ROUND, Grid
from ptec.passes import OPTIMIZE
from ptec.passes.contents import note_special_states
from ptec.quantization import equalizing, interpreter, weights
from ptec.quantization.coverage import Coverage
from ptec.quantization.ranges import Histogram
from ptec.quantization.rounding import nearest
from ptec.quantization.tape import Calls, Methods, Tape
from ptec.recipes import RECIPES, Format
from ptec.target import Target

_BIAS_STEPS = 1 << 29  # XNNPACK holds a bias in 32 bits, in steps of the input's scale times the weight's.
_EQUALIZING_SAMPLES = 32


class _Observer:
    """The numbers that each grid must hold, and the mean of each channel that a layer reads."""

    def __init__(self, coverages: Sequence[Coverage]) -> None:
        sharing = {value: group for coverage in coverages for value, group in coverage.sharing.items()}
        histograms = {group: Histogram() for group in dict.fromkeys(sharing.values())}
        self._histograms = {value: histograms[group] for value, group in sharing.items()}
        self._layers = {layer for coverage in coverages for layer in coverage.layers}
        self._makers = {node for coverage in coverages for node in coverage.makers}
        self.means: dict[Node, list[Tensor]] = {}
        self.overrides = {node: partial(self._watch, node) for node in self._makers | self._layers}

    def _watch(self, node: Node, *operands: Tensor, **attrs: Any) -> Tensor:
        result: Tensor = interpreter.meaning(node)(*operands, **attrs)
        for value, tensor in zip(node.inputs, operands, strict=True):
            if value in self._histograms and value.node not in self._makers:
                self._histograms[value].add(tensor)
        if node in self._makers and node.output in self._histograms:
            self._histograms[node.output].add(result)
        if node in self._layers and operands[0].numel():
            is_first = isinstance(node.attrs, Conv) and not node.attrs.channels_last
            x = operands[0].movedim(1 if is_first else -1, 0)
            self.means.setdefault(node, []).append(x.reshape(len(x), -1).mean(1))
        return result

    def grids(self) -> dict[Value, Grid]:
        chosen = {histogram: histogram.grid() for histogram in set(self._histograms.values())}
        return {value: grid for value, histogram in self._histograms.items() if (grid := chosen[histogram])}


def _shift(change: Tensor, means: Tensor) -> Tensor:
    """What a change of the weights adds to each output channel, on average."""
    sums = change.reshape(*change.shape[:2], -1).sum(2)
    groups = means.reshape(-1, 1, sums.shape[1])
    return (sums.reshape(len(groups), -1, sums.shape[1]) * groups).sum(2).flatten().nan_to_num(0, 0, 0)


def _quantize_weight(b: Builder, layer: Node, grid: Grid | None, means: list[Tensor]) -> LayerNote:
    """`grid` is that of the layer's input."""
    x, stored, *given = layer.inputs
    axis = int(layer.op is ops.CONV_TRANSPOSE)
    weight: Tensor = stored.weight.tensor().movedim(axis, 0)
    bias: Tensor | None = given[0].weight.tensor() if given else None
    floor = None
    if grid and bias is not None:
        floor = bias.abs().reshape(-1, len(weight)).amax(0)[:, None] / (grid.scale * _BIAS_STEPS)
    coded = nearest(weight, Format(8), floor)
    change = coded.decoded() - weight
    if means and not axis:
        bias = (0 if bias is None else bias) - _shift(change, torch.stack(means).mean(0))
    scales = coded.scales.reshape(-1, *[1] * (weight.ndim - 1))
    parts = (weights.learned(b, part.movedim(0, axis).contiguous()) for part in (coded.codes, scales))
    layer.set_inputs([x, b.build(DECODE, *parts, bits=8), *([] if bias is None else [weights.learned(b, bias)])])
    error = float(change.norm() / weight.norm().clamp(min=1e-30))
    return LayerNote(layer.origin, str(Format(8)), coded.codes.nbytes + scales.nbytes, error)


def _put_on_grid(b: Builder, value: Value, grid: Grid, coverage: Coverage) -> None:
    """A value that is made in float stays so for its other users."""
    users = [user for user in value.users if value.node in coverage.makers or user in coverage.makers]
    b.anchor = value.node.next if value.node else b.function.body.end.next
    b.origin = (value.node or users[0]).origin
    codes = b.insert(QUANTIZE, [value], [TensorType(grid.dtype, value.shape)], grid=grid).output
    rounded = b.build(DEQUANTIZE, codes, grid=grid)
    for user in users:
        user.set_inputs([rounded if x is value else x for x in user.inputs])


def _apply(
    b: Builder, coverage: Coverage, observer: _Observer, grids: dict[Value, Grid], rounds: bool
) -> list[LayerNote]:
    notes, static = [], set(coverage.static)
    tables = {node.inputs[0].weight for node in b.function.body.walk() if node.op is ops.TAKE}
    for layer in coverage.layers:
        x, weight, *_ = layer.inputs
        b.anchor, b.origin = layer, layer.origin
        if weight.weight in tables or (layer in static and x not in grids):
            continue
        notes.append(_quantize_weight(b, layer, grids.get(x), observer.means.get(layer, [])))
        if layer not in static and rounds:
            rounded = b.build(ROUND, x, scheme=weights.ACTIVATIONS, whole=layer.op is not ops.LINEAR)
            layer.set_inputs([rounded, *layer.inputs[1:]])
    for value in filter(grids.__contains__, coverage.sharing):
        _put_on_grid(b, value, grids[value], coverage)
    return notes


def _run(
    functions: Sequence[Function],
    samples: Sequence[Calls],
    overrides: interpreter.Overrides,
    show: Callable[[str], None],
    step: str,
) -> None:
    methods = Methods(functions)
    for count, calls in enumerate(samples, 1):
        show(f"{step}: sample {count} of {len(samples)}")
        Tape(methods, calls, overrides).outputs()


def _equalize(
    functions: Sequence[Function], target: Target, samples: Sequence[Calls], show: Callable[[str], None]
) -> None:
    streams = {stream: function for function in functions for stream in equalizing.streams(function)}
    if streams:
        _run(functions, samples, equalizing.watchers(list(streams)), show, "Finding loud channels")
    for stream, function in streams.items():
        stream.equalize(Builder(function, target))


def quantize(
    functions: Sequence[Function], target: Target, samples: Sequence[Calls], rounds: bool, show: Callable[[str], None]
) -> dict[str, list[LayerNote]]:
    """With `rounds`, a layer whose result stays float has its input rounded at run time, for an integer kernel."""
    note_special_states(list(functions))
    for function in functions:
        weights.settle_weights(function, target)
        for step in OPTIMIZE:  # Batch normalization must be in the weights before they are rounded.
            step.run(function, target)
    _equalize(functions, target, samples[:_EQUALIZING_SAMPLES], show)
    coverages = {function: Coverage(function) for function in functions}
    observer = _Observer(list(coverages.values()))
    _run(functions, samples, observer.overrides, show, "Measuring ranges")
    grids, notes = observer.grids(), {}
    for function, coverage in coverages.items():
        notes[function.name] = _apply(Builder(function, target), coverage, observer, grids, rounds)
        weights.quantize(function, target, RECIPES["int8"])  # Tables, and layers in loops and branches.
    return notes
