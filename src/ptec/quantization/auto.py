"""`quantize="auto"`: measuring what each form would cost each layer, choosing, and rounding layer by layer."""

from collections.abc import Callable, Sequence

import torch

from ptec import ops
from ptec.ir import Function
from ptec.quantization import estimates, inputs, matrices, sensitivity
from ptec.quantization.allocation import allocate
from ptec.quantization.links import linked
from ptec.quantization.matrices import Group, Matrix
from ptec.quantization.mixing import Mixing
from ptec.quantization.plan import Entry, Plan
from ptec.quantization.rounding import Coded
from ptec.quantization.sequential import Rounder
from ptec.quantization.tape import Calls, Methods, Tape
from ptec.recipes import Format

_UNASKED_SPARE = 0.07  # Without a budget, the share of bytes that goes to the layers that need it most.
_LEAST_GAIN_OF_GROUPS = 1 / 4  # Of the whole loss. XNNPACK takes up to 3 times as long with groups.
_MOST_INPUT_ELEMENTS = 1 << 26


def _has_table(group: Group) -> bool:
    return any(matrix.is_table for matrix in group)


class Auto:
    """On functions that are prepared. It leaves them as they are."""

    def __init__(self, functions: Sequence[Function], show: Callable[[str], None]) -> None:
        self._functions, self._show = functions, show
        self._groups = matrices.grouped(functions)
        self._matrices = [matrix for group in self._groups for matrix in group]
        self._bases: dict[Group, estimates.Basis] = {}
        self._options: estimates.Options = {}

    def smallest(self) -> Plan:
        """A plan as large as the smallest that calibration can give. Its codes mean nothing."""
        plan, random = {}, torch.Generator().manual_seed(0)
        for group in self._groups:
            mixing = None if group[0].is_filter else Mixing(torch.rand(group[0].width, generator=random) + 1)
            for matrix in group:
                format = matrix.formats[0]
                codes = torch.randint(-8, 8, matrix.weight.type.bounds, generator=random, dtype=torch.int8)
                scales = torch.rand(matrix.rows, 1, generator=random) + 1
                plan[matrix.key] = Entry.of(matrix, format, Coded(codes, scales, format.bits), mixing)
        return plan

    def measure(self, samples: Sequence[Calls], scores: str | None) -> None:
        """`scores` is what the first output of a sample's last method scores, if it holds logits."""
        self._methods = Methods(self._functions, {calls[-1].method for calls in samples if scores == "tokens"})
        samples = [linked(self._methods, calls) for calls in samples]
        most = max(_MOST_INPUT_ELEMENTS, sum(matrix.rows * matrix.width for matrix in self._matrices) // 8)
        self._sensitivity, self._samples = sensitivity.measure(
            self._methods, self._groups, samples, scores is not None, most, self._show
        )
        tapes = [Tape(self._methods, calls, {}) for calls in self._samples]
        # A table may be tied to the last layer, whose inputs are there only once the others have run.
        for count, group in enumerate(sorted(self._groups, key=_has_table), 1):
            self._show(f"Weighing the choices: layer {count} of {len(self._groups)}")
            found = self._sensitivity[group]
            if group[0].is_filter:
                self._options[group[0]] = estimates.of_filter(group[0], found)
            else:
                self._bases[group], options = estimates.of_group(
                    group, inputs.gather(self._methods, tapes, group), found
                )
                self._options |= options
        self._options |= estimates.of_unseen(self._options)

    def choose(self, spare: int | None) -> dict[Matrix, Format | None]:
        """`spare` is in bytes beyond the smallest plan. Without it, heads get 8 bits, and the rest a little over 4."""
        options, heads = self._options, set(filter(matrices.is_head, self._matrices))
        if spare is None:
            options = {matrix: choices[-2 if matrix in heads else 0 : -1] for matrix, choices in options.items()}
            spare = int(_UNASKED_SPARE * sum(options[matrix][0].size for matrix in options.keys() - heads))
        # A head mostly sees one row, and a lookup multiplies nothing.
        busy = {matrix for matrix in options if matrix not in heads and any(x.op is ops.LINEAR for x in matrix.uses)}
        ungrouped = {matrix: [x for x in options[matrix] if not (x.format and x.format.group)] for matrix in busy}
        best, fast = allocate(options, spare), allocate(options | ungrouped, spare)
        least, more = (sum(option.loss for option in chosen.values()) for chosen in (best, fast))
        chosen = best if least < (1 - _LEAST_GAIN_OF_GROUPS) * more else fast
        return {matrix: option.format for matrix, option in chosen.items()}

    def rounded(self, formats: dict[Matrix, Format | None]) -> Plan:
        rounder = Rounder(self._methods, self._samples)
        for count, group in enumerate(sorted(self._groups, key=_has_table, reverse=True), 1):
            self._show(f"Rounding: layer {count} of {len(self._groups)}")
            chosen = {matrix: format for matrix in group if (format := formats[matrix])}
            if chosen and group[0].is_filter:
                rounder.round_filter(group[0], chosen[group[0]])
            elif chosen:
                rounder.round_group(group, chosen, self._bases[group], self._sensitivity[group])
        return {matrix.key: Entry.of(matrix, None) for matrix in self._matrices} | rounder.plan
