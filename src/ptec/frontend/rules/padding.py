"""Padding that reflects, replicates or wraps the input around, and padding sequences to one length."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from ptec import shapes
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.ir import Value
from ptec.shapes import Dim, less, less_equal, maximum


def _sources(b: Importer, mode: str, length: Dim, start: Dim, count: Dim) -> Value:
    """The elements that stand at `count` positions from `start` on, which may lie outside the input."""
    places, last = b.arange(count, start), length - 1
    if mode == "reflect":
        return b.sub(last, b.elementwise("abs", b.sub(last, b.elementwise("abs", places))))
    if mode == "replicate":
        return b.elementwise("minimum", b.clamp(places, 0, None), last)
    return b.elementwise("remainder", places, length)


def _margin(b: Importer, x: Value, axis: int, mode: str, amount: int, is_before: bool) -> list[Value]:
    """A narrow margin is made of slices, which XNNPACK can take in whatever layout the image has."""
    length = x.shape[axis]
    if mode == "circular":
        return [b.slice(x, axis, length - amount if is_before else 0, amount)]
    if amount > b.target.profile.most_padding_slices:
        return [b.take(x, axis, _sources(b, mode, length, -amount if is_before else length, amount))]
    depths = range(1, amount + 1) if mode == "reflect" else [0] * amount
    places = depths[::-1] if is_before else [length - 1 - depth for depth in depths]
    return [b.slice(x, axis, place, 1) for place in places]


def _cropped(b: Importer, x: Value, axis: int, before: Dim, after: Dim) -> Value:
    start = maximum(-before, 0)
    length = x.shape[axis] - start - maximum(-after, 0)
    b.guard(less(0, length), "negative padding removes all there is")
    return b.slice(x, axis, start, length)


def _pad_axis(b: Importer, x: Value, axis: int, mode: str, before: Dim, after: Dim) -> Value:
    if mode == "circular":  # Only this mode crops before it pads.
        x = _cropped(b, x, axis, before, after)
        before, after = maximum(before, 0), maximum(after, 0)
    length = x.shape[axis]
    if mode != "replicate":
        most = length - 1 if mode == "reflect" else length
        b.guard(less_equal(maximum(before, after), most), f"the input is too short for its {mode} padding")
    if isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0:
        return b.concat([*_margin(b, x, axis, mode, before, True), x, *_margin(b, x, axis, mode, after, False)], axis)
    b.guard(shapes.less(0, length + before + after), "negative padding removes all there is")
    return b.take(x, axis, _sources(b, mode, length, -before, length + before + after))


def pad_from_input(mode: str, b: Importer, x: Value, amounts: Sequence[Dim]) -> Value:
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        x = _pad_axis(b, x, x.rank - back, mode, before, after)
    return x


@rule("pad", exact=True)
def pad(b: Importer, x: Value, amounts: Sequence[Dim], mode: str, _value: Any) -> Any:
    return NotImplemented if mode == "constant" else pad_from_input(mode, b, x, amounts)


@rule("pad_sequence", exact=True)
def pad_sequences(b: Importer, sequences: Sequence[Value], batch_first: bool, value: float, side: str) -> Value:
    longest = reduce(maximum, (x.shape[0] for x in sequences))
    padded = []
    for x in sequences:
        filler = b.full((maximum(longest - x.shape[0], 0), *x.shape[1:]), value, x.dtype)
        padded.append(b.respell(b.concat([x, filler] if side == "right" else [filler, x], 0), (longest, *x.shape[1:])))
    return b.stack(padded, 0 if batch_first else 1)


rule(*(f"reflection_pad{count}d" for count in (1, 2, 3)), exact=True)(partial(pad_from_input, "reflect"))
rule(*(f"replication_pad{count}d" for count in (1, 2, 3)), exact=True)(partial(pad_from_input, "replicate"))
rule("_pad_circular", exact=True)(partial(pad_from_input, "circular"))
