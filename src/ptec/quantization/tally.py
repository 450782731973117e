"""Telling the user when quantizing has left most of the weights in float."""

import warnings

from ptec.dtypes import FLOATS
from ptec.errors import PtecWarning
from ptec.ir import Function
from ptec.ops import Weight
from ptec.ops.quantized import DECODE
from ptec.pte.text import size_text
from ptec.recipes import Recipe

_LEAST_BYTES = 1 << 16


class Tally:
    """A listener of the passes."""

    def __init__(self) -> None:
        self._floats: dict[Weight, int] = {}
        self._codes: dict[Weight, int] = {}

    def __call__(self, done: str, function: Function) -> None:
        for node in function.body.walk() if done == "simplify" else ():
            if (decode := node.matching(DECODE)) and (codes := node.inputs[0]).is_constant:
                self._codes[codes.weight] = codes.type.max_bytes * decode.attrs.bits // 8
                continue
            for x in node.inputs:
                if x.is_constant and x.weight.is_learned and x.dtype in FLOATS:
                    self._floats[x.weight] = x.type.max_bytes

    def warn(self, recipe: Recipe) -> None:
        floats, codes = sum(self._floats.values()), sum(self._codes.values())
        is_told = not codes and not recipe.calibrates  # The pass has said that it changed nothing.
        if is_told or floats <= max(codes, _LEAST_BYTES):
            return
        advice = {
            "auto": "The budget may have room for them. The report lists the layers that were considered.",
            "static": "Samples must reach a convolution, outside any loop or branch, for it to be quantized.",
        }.get(recipe.name, 'For convolutions, use quantize="static" with samples.')
        share = f"{floats / (floats + codes):.0%} of the weights' bytes in float ({size_text(floats)})"
        warnings.warn(f'quantize="{recipe.name}" leaves {share}. {advice}', PtecWarning, stacklevel=3)
