"""Turning down the loud channels between convolutions, so that one grid suits all channels.

It needs a closed set of tensors: convolutions make them, layers read them, and every operation in between gives
`g * y` for `g * x`, channel by channel, for any positive g. The gains then go into the weights at both ends.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ptec import ops
from ptec.ir import Function, Node, Value
from ptec.ops import Builder
from ptec.ops.attributes import Clamp, Conv, LeakyRelu, Pad, Pool, Reduce, Shaped
from ptec.quantization import interpreter
from ptec.quantization.coverage import is_layer

_SHARE_MOVED = 0.6  # The rest of a channel's excess stays, since the weights that read it are rounded too.


def _keeps_gains(node: Node) -> bool:
    match node.attrs:
        case Clamp(lo, hi):
            return lo in (0, None) and hi in (0, None)
        case LeakyRelu():
            return True
        case Pool(channels_last=channels_last):
            return not channels_last
        case Pad(pads, value):
            return value == 0 and pads[1] == (0, 0)
        case Reduce(axes):
            return node.op is ops.MEAN and 1 not in axes
        case Shaped(shape):
            return node.op is ops.RESHAPE and shape[:2] == node.inputs[0].shape[:2]
    return node.op in (ops.ADD, ops.SUB) and node.inputs[0].shape == node.inputs[1].shape


def _has_channels_first(node: Node) -> bool:
    """For a layer whose weights are its own."""
    conv = node.matching(ops.CONV)
    fits = not conv.attrs.channels_last if conv else node.op is ops.LINEAR and node.output.rank == 2
    return fits and node.inputs[1].only_user is node and is_layer(node)


class Stream:
    """Tensors whose channels must all be scaled alike."""

    def __init__(self, first: Value) -> None:
        self.values: dict[Value, None] = {}
        self.makers: list[Node] = []
        self.readers: list[Node] = []
        self.is_closed = True
        self.peaks: Tensor | None = None
        pending = [first]
        while pending:
            if (value := pending.pop()) not in self.values:
                self.values[value] = None
                pending += self._neighbours(value)

    def _neighbours(self, value: Value) -> list[Value]:
        found: list[Value] = []
        if value.node and _has_channels_first(value.node):
            self.makers.append(value.node)
        elif value.node and _keeps_gains(value.node):
            found += value.node.inputs
        else:
            self.is_closed = False
            return []
        for user in value.users:
            if _has_channels_first(user):
                self.readers.append(user)
            elif _keeps_gains(user):
                found.append(user.output)
            else:
                self.is_closed = False
        return found

    def _watch(self, node: Node, *operands: Tensor, **attrs: Any) -> Tensor:
        if operands[0].numel():
            peaks = operands[0].transpose(0, 1).flatten(1).abs().amax(1)
            self.peaks = peaks if self.peaks is None else peaks.maximum(self.peaks)
        result: Tensor = interpreter.meaning(node)(*operands, **attrs)
        return result

    def equalize(self, b: Builder) -> None:
        """A quiet channel is left as it is, since it may only be quiet in the samples."""
        if self.peaks is None or not self.peaks.isfinite().all() or not self.peaks.any():
            return
        usual = self.peaks[self.peaks > 0].median()
        gains = (usual / self.peaks.clamp(min=usual)) ** _SHARE_MOVED
        for node in self.makers:
            x, *constants = node.inputs
            node.set_inputs([x, *(b.derive(part.type, partial(_by_output, gains), part) for part in constants)])
        for node in self.readers:
            x, weight, *bias = node.inputs
            node.set_inputs([x, b.derive(weight.type, partial(_by_input, 1 / gains), weight), *bias])


def _by_output(gains: Tensor, tensor: Tensor) -> Tensor:
    return tensor * gains.reshape(-1, *[1] * (tensor.ndim - 1))


def _by_input(gains: Tensor, weight: Tensor) -> Tensor:
    groups = gains.reshape(-1, 1, weight.shape[1], 1)
    return (weight.reshape(len(groups), -1, weight.shape[1], weight[0, 0].numel()) * groups).reshape(weight.shape)


def streams(function: Function) -> list[Stream]:
    found, seen = [], set[Value]()
    for node in function.body:
        if isinstance(node.attrs, Conv) and node.output not in seen and _has_channels_first(node):
            found.append(stream := Stream(node.output))
            seen.update(stream.values)
    return [stream for stream in found if stream.is_closed and stream.readers]


def watchers(found: Sequence[Stream]) -> interpreter.Overrides:
    """Running samples with these gives each stream its peaks."""
    return {node: partial(stream._watch, node) for stream in found for node in stream.readers}
