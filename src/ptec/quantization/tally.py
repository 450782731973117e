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
_ADVICE = {
    "auto": "It skips small layers and grouped or transposed convolutions, and keeps what a budget has room for.",
    "static": "It covers layers with float parameters, but not convolutions in loops, branches or unsampled methods.",
}
_ADVICE_WITHOUT_SAMPLES = (
    "It covers linear, recurrent and embedding layers with float parameters. Convolutions need calibration: use "
    'quantize="static" with samples.'
)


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
        if not codes:
            outcome = "changed nothing"
        elif floats > max(codes, _LEAST_BYTES):
            outcome = f"leaves {floats / (floats + codes):.0%} of the weights' bytes in float ({size_text(floats)})"
        else:
            return
        advice = _ADVICE.get(recipe.name, _ADVICE_WITHOUT_SAMPLES)
        warnings.warn(f'quantize="{recipe.name}" {outcome}. {advice}', PtecWarning, stacklevel=4)
